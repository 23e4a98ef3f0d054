"""Mistral's families, Phi-3, SmolLM3 and Qwen3-VL. Each window and period is far shorter than the tests' prompts."""

from functools import partial

from safetensors.torch import load_file, save_file

from support.families.building import BASE, Tiny, noisy_model, save

MISTRAL, MIXTRAL, MINISTRAL, MINISTRAL3, PHI3, SMOLLM3 = (
    f"{name}ForCausalLM" for name in ("Mistral", "Mixtral", "Ministral", "Ministral3", "Phi3", "SmolLM3")
)
MISTRAL3, QWEN3_VL, QWEN3_VL_MOE = (f"{name}ForConditionalGeneration" for name in ("Mistral3", "Qwen3VL", "Qwen3VLMoe"))

_SCALED_QUERIES = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 16}
_SCALED_QUERIES |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1, 1.1, 1.2, 1.5, 1.7, 2], "long_factor": [1.1, 2, 3, 5, 7, 9]}
_MROPE = {"head_dim": 24, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 3, 3]}}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_PIXTRAL |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_QWEN_VISION |= {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": [0]}

FIELDS = {
    MISTRAL: {"head_dim": 24, "sliding_window": 7},
    MINISTRAL: {"head_dim": 16, "sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]},
    MIXTRAL: {"num_local_experts": 4, "intermediate_size": 40},
    MINISTRAL3: {"head_dim": 16, "rope_parameters": _SCALED_QUERIES},
    MISTRAL3: {"model_type": "ministral3", "head_dim": 16, "rope_parameters": _SCALED_QUERIES},
    PHI3: {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8, "sliding_window": 9},
    SMOLLM3: {"no_rope_layer_interval": 2},
    QWEN3_VL: _MROPE,
    QWEN3_VL_MOE: _MROPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
}
_VISION = {MISTRAL3: _PIXTRAL, QWEN3_VL: _QWEN_VISION, QWEN3_VL_MOE: _QWEN_VISION}


def _write(architecture, folder, dtype, stacked=False, **overrides):
    fields = BASE | {"pad_token_id": None} | FIELDS[architecture] | overrides
    if vision := _VISION.get(architecture):
        fields = {"text_config": fields, "vision_config": vision, "tie_word_embeddings": fields["tie_word_embeddings"]}
    save(noisy_model(architecture, fields), folder, dtype, stacked)


def transpose_experts(folder):
    """As Qwen3-VL's releases have them."""
    tensors = load_file(file := folder / "model.safetensors")
    turned = {name: each.transpose(1, 2).contiguous() for name, each in tensors.items() if ".experts." in name}
    save_file(tensors | turned, file, {"format": "pt"})
    return folder


TINY = {architecture: Tiny(partial(_write, architecture)) for architecture in FIELDS}
