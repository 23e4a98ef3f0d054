"""Inkling. Only its multimodal class saves the released names."""

from functools import partial

from support.families.building import BASE, Tiny, noisy_model, save

TEXT, MULTIMODAL = "InklingForCausalLM", "InklingForConditionalGeneration"

# A dense layer that slides, and a full one with experts. With the real divisor, an error would hide in flat logits.
FIELDS = BASE | {"head_dim": 16, "swa_num_attention_heads": 6, "swa_num_key_value_heads": 2, "swa_head_dim": 8}
FIELDS |= {"local_layer_ids": [0], "sliding_window_size": 9, "d_rel": 3, "rel_extent": 21, "log_scaling_n_floor": 8}
FIELDS |= {"dense_mlp_idx": 1, "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FIELDS |= {"route_scale": 3.0, "logits_mup_width_multiplier": 0.8, "vocab_size": 328, "unpadded_vocab_size": 320}
_TOWERS = {
    "vision_config": {"num_hidden_layers": 2, "patch_size": 4},
    "audio_config": {"n_mel_bins": 4, "mel_vocab_size": 8},
}


def _write(architecture, folder, dtype, stacked=False, **overrides):
    fields = FIELDS | overrides
    model = noisy_model(architecture, fields if architecture == TEXT else {"text_config": fields, **_TOWERS})
    for name, tensor in model.state_dict().items():
        if name.endswith("conv1d.weight"):
            tensor *= 0.4
        elif name.endswith(("q_norm.weight", "rel_logits_proj.proj")):  # Or attention would be nearly even.
            tensor *= 3
    save(model, folder, dtype, stacked)


TINY = {architecture: Tiny(partial(_write, architecture)) for architecture in (TEXT, MULTIMODAL)}
