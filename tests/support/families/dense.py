"""Mistral's families, Phi-3, SmolLM3 and Qwen3-VL. Each window and period is far shorter than the tests' prompts."""

import json
import re
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from support.families.building import BASE, Tiny, noisy_model, save
from support.families.voxtral import write_tiny_tekken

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


OWN_SIZES = {
    "dim": 64,
    "n_layers": 2,
    "head_dim": 16,
    "hidden_dim": 128,
    "n_heads": 4,
    "n_kv_heads": 2,
    "vocab_size": 320,
}
OWN_SIZES |= {"norm_eps": 1e-5, "rope_theta": 10000.0, "max_position_embeddings": 512}
OWN_PARAMS = {
    MINISTRAL: {"sliding_window": [None, 7]},
    MIXTRAL: {"rope_theta": 1e6, "hidden_dim": 40, "moe": {"num_experts": 4, "num_experts_per_tok": 2}},
    MINISTRAL3: {
        "rope_theta": 500.0,
        "yarn": {"factor": 32, "original_max_position_embeddings": 16, "alpha": 1, "beta": 32, "apply_scale": False},
        "llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 16},
        "vision_encoder": {"hidden_size": 16},
    },
}
_OWN_NAMES = {
    **{"model.embed_tokens": "tok_embeddings", "lm_head": "output", r"^model\.": ""},
    **{r"self_attn\.(.)_proj": r"attention.w\1", "mlp|block_sparse_moe": "feed_forward"},
    **{"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"},
    **{"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
}


def write_consolidated(folder, model, architecture):
    """`model`, a tiny one of this architecture, as Mistral releases it."""
    tensors = {"vision_encoder.ln_pre.weight": torch.ones(16)}
    for name, tensor in load_file(model / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = torch.stack(tensor.view(-1, 16, 64).chunk(2, dim=1), dim=2).view(-1, 64)
        for pattern, own in _OWN_NAMES.items():
            name = re.sub(pattern, own, name)
        tensors[name] = tensor
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(OWN_SIZES | OWN_PARAMS[architecture]))
    write_tiny_tekken(folder)
    return folder


def transpose_experts(folder):
    """As Qwen3-VL's releases have them."""
    tensors = load_file(file := folder / "model.safetensors")
    turned = {name: each.transpose(1, 2).contiguous() for name, each in tensors.items() if ".experts." in name}
    save_file(tensors | turned, file, {"format": "pt"})
    return folder


TINY = {architecture: Tiny(partial(_write, architecture)) for architecture in FIELDS}
