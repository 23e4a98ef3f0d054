"""Kimi-Linear and Kimi-K3, with the names, shapes and config fields of the released files."""

import json
from functools import partial

import torch
from safetensors.torch import save_file

from support.families.building import BASE, Tiny
from support.plain_kimi import PlainKimi
from support.tiny import write_tokenizer

LINEAR, K3 = "KimiLinearForCausalLM", "KimiK3ForConditionalGeneration"

_DELTA = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 3, "head_dim": 20, "short_conv_kernel_size": 4}
_SHARED = {name: value for name, value in BASE.items() if name != "max_position_embeddings"}
_SHARED |= {"architectures": [LINEAR], "model_type": "kimi_linear", "pad_token_id": 3, "num_key_value_heads": 4}
_SHARED |= {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12, "mla_use_nope": True}
_SHARED |= {"num_experts": 4, "num_experts_per_token": 2, "first_k_dense_replace": 1, "moe_renormalize": True}
_SHARED |= {"moe_router_activation_func": "sigmoid", "num_expert_group": 1, "topk_group": 1, "use_grouped_topk": True}
_LINEAR = _SHARED | {"model_max_length": 512, "head_dim": 72, "linear_attn_config": _DELTA, "q_lora_rank": None}
_LINEAR |= {"moe_intermediate_size": 24, "num_shared_experts": 1, "routed_scaling_factor": 2.446}
_K3 = _SHARED | {"max_position_embeddings": 512, "num_hidden_layers": 3, "attn_res_block_size": 2}
_K3 |= {"linear_attn_config": _DELTA | {"kda_layers": [1, 3], "gate_lower_bound": -5.0, "use_full_rank_gate": True}}
_K3 |= {"q_lora_rank": 40, "mla_use_output_gate": True, "routed_expert_hidden_size": 32, "latent_moe_use_norm": True}
_K3 |= {"moe_intermediate_size": 64, "num_shared_experts": 2, "routed_scaling_factor": 1.0}
_K3 |= {
    "hidden_act": "situ",
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
}  # Low, so that they bind.
FIELDS = {LINEAR: _LINEAR, K3: _K3}


def _mlp_shapes(prefix, hidden, width, names=("gate_proj", "up_proj", "down_proj")):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return {prefix + name: shape for name, shape in zip(names, shapes, strict=True)}


def _delta_shapes(hidden, delta):
    heads, dim = delta["num_heads"], delta["head_dim"]
    width = heads * dim
    shapes = {f"{name}_proj": (width, hidden) for name in "qkv"}
    shapes |= {f"{name}_conv1d": (width, 1, delta["short_conv_kernel_size"]) for name in "qkv"}
    shapes |= {"f_a_proj": (dim, hidden), "f_b_proj": (width, dim), "b_proj": (heads, hidden)}
    shapes |= {"dt_bias": (width,), "o_norm": (dim,), "o_proj": (hidden, width)}
    if delta.get("use_full_rank_gate"):
        return shapes | {"g_proj": (width, hidden), "A_log": (heads + 5,)}
    return shapes | {"g_a_proj": (dim, hidden), "g_b_proj": (width, dim), "A_log": (1, 1, heads, 1)}


def _latent_shapes(hidden, fields):
    heads, rank, query_rank = fields["num_attention_heads"], fields["kv_lora_rank"], fields["q_lora_rank"]
    plain, shared, value = fields["qk_nope_head_dim"], fields["qk_rope_head_dim"], fields["v_head_dim"]
    shapes = {"kv_a_proj_with_mqa": (rank + shared, hidden), "kv_a_layernorm": (rank,)}
    shapes |= {"kv_b_proj": (heads * (plain + value), rank), "o_proj": (hidden, heads * value)}
    shapes["q_b_proj" if query_rank else "q_proj"] = (heads * (plain + shared), query_rank or hidden)
    if query_rank:
        shapes |= {"q_a_proj": (query_rank, hidden), "q_a_layernorm": (query_rank,)}
    return shapes | ({"g_proj": (heads * value, hidden)} if fields.get("mla_use_output_gate") else {})


def _experts_shapes(hidden, fields):
    count, width = fields["num_experts"], fields["moe_intermediate_size"]
    shapes = {"gate": (count, hidden), "gate.e_score_correction_bias": (count,)}
    if latent := fields.get("routed_expert_hidden_size"):
        shapes |= {"routed_expert_down_proj": (latent, hidden), "routed_expert_up_proj": (hidden, latent)}
        shapes |= {"routed_expert_norm": (latent,)} if fields["latent_moe_use_norm"] else {}
    for expert in range(count):
        shapes |= _mlp_shapes(f"experts.{expert}.", latent or hidden, width, ("w1", "w3", "w2"))
    shared = width * fields["num_shared_experts"]
    return shapes | (_mlp_shapes("shared_experts.", hidden, shared) if shared else {})


def _shapes(fields):
    """By module, or by tensor where that is no module's weight."""
    hidden, delta = fields["hidden_size"], fields["linear_attn_config"]

    def under(prefix, shapes):
        return {f"{prefix}.{name}": shape for name, shape in shapes.items()}

    def mix(name):
        shapes = {f"{name}_res_norm": (hidden,), f"{name}_res_proj": (1, hidden)}
        return shapes if fields.get("attn_res_block_size") else {}

    model = {"embed_tokens": (fields["vocab_size"], hidden), "norm": (hidden,), **mix("output_attn")}
    for index in range(fields["num_hidden_layers"]):
        layer = (
            {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)} | mix("self_attention") | mix("mlp")
        )
        recurrent = index + 1 in delta["kda_layers"]
        layer |= under("self_attn", _delta_shapes(hidden, delta) if recurrent else _latent_shapes(hidden, fields))
        if index < fields["first_k_dense_replace"]:
            layer |= _mlp_shapes("mlp.", hidden, fields["intermediate_size"])
        else:
            layer |= under("block_sparse_moe", _experts_shapes(hidden, fields))
        model |= under(f"layers.{index}", layer)
    return under("model", model) | ({} if fields["tie_word_embeddings"] else {"lm_head": model["embed_tokens"]})


def _noisy_tensors(fields):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in _shapes(fields).items():
        noise = torch.randn(shape, generator=generator)
        if name.endswith("A_log"):
            tensors[name] = noise * 0.3
        elif name.endswith("dt_bias"):  # Slow decays, so that old tokens matter.
            tensors[name] = noise - 4
        elif name.endswith("correction_bias"):
            tensors[name] = noise * 0.1
        else:
            tensors[f"{name}.weight"] = 1 + 0.1 * noise if len(shape) == 1 else noise * 1.2 / shape[-1] ** 0.5
    return tensors


def _write(architecture, folder, dtype, **overrides):
    config = FIELDS[architecture] | overrides
    tensors = _noisy_tensors(config)
    if architecture == K3:
        config = {"architectures": [K3], "model_type": "kimi_k3", "text_config": config}
        tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
        tensors |= {
            name: torch.ones(4) for name in ("vision_tower.patch_embed.proj.weight", "mm_projector.proj.0.weight")
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: tensor.to(dtype) for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    write_tokenizer(folder)


TINY = {LINEAR: Tiny(partial(_write, LINEAR)), K3: Tiny(partial(_write, K3), PlainKimi)}
