"""Gemma 3 and Gemma 4. Each of Gemma 4's names is given another of its sizes."""

from functools import partial

from support.families.building import BASE, Tiny, noisy_model, save

GEMMA3, GEMMA3_VISION = "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"
EXPERTS, PER_LAYER = "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"
UNIFIED, UNIFIED_TEXT = "Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedForCausalLM"
KINDS = ["sliding_attention", "full_attention"]

# The root of this hidden size is no bfloat16.
_GEMMA = {name: value for name, value in BASE.items() if name != "hidden_act"} | {"hidden_size": 48, "head_dim": 16}
_GEMMA |= {"sliding_window": 9, "layer_types": KINDS, "intermediate_size": 64}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4}
_GEMMA3 = _GEMMA | {
    "query_pre_attn_scalar": 10,
    "rope_parameters": {KINDS[0]: {"rope_theta": 500.0}, KINDS[1]: _LINEAR},
}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 4.0}
_DENSE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24}
_PER_LAYER = {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 324, "use_double_wide_mlp": True}
_PER_LAYER |= {"num_hidden_layers": 4, "layer_types": KINDS * 2, "num_kv_shared_layers": 2}
FIELDS = {
    GEMMA3: _GEMMA3 | {"final_logit_softcapping": 4.0},
    GEMMA3_VISION: _GEMMA3,
    EXPERTS: _DENSE | _EXPERTS | {"hidden_size_per_layer_input": 0},
    PER_LAYER: _GEMMA4 | _PER_LAYER,
    UNIFIED: _DENSE,
    UNIFIED_TEXT: _DENSE,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWERS = {
    GEMMA3_VISION: {"vision_config": _TOWER | {"image_size": 4, "patch_size": 2}, "mm_tokens_per_image": 4},
    PER_LAYER: {
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
        "audio_config": _TOWER | {"output_proj_dims": 16},
    },
    UNIFIED: {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        "audio_config": {"audio_embed_dim": 16},
    },
}


def _write(architecture, folder, dtype, stacked=False, **overrides):
    fields = FIELDS[architecture] | overrides
    if architecture in _TOWERS:
        fields = {"text_config": fields, "tie_word_embeddings": fields["tie_word_embeddings"], **_TOWERS[architecture]}
    model = noisy_model(architecture, fields)
    for name, tensor in model.state_dict().items():
        if name.endswith("q_norm.weight") and architecture.startswith("Gemma4"):  # Its scores are not scaled.
            tensor *= 0.4
    save(model, folder, dtype, stacked)


TINY = {architecture: Tiny(partial(_write, architecture)) for architecture in FIELDS}
