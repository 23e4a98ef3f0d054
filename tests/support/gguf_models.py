"""Tiny checkpoints converted as llama.cpp converts them, and written by its `gguf` package, which names the tensors."""

import hashlib
import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from support.gguf_bytes import LLAMA
from support.tiny import write_tiny_llama

Type = gguf.GGMLQuantizationType
# Where a block has its scale, the RMS of the weights at a scale of 1, and a second factor that centres them on zero.
BLOCKS = {
    **{Type.Q8_0: (0, 74, None), Type.Q4_0: (0, 4.6, None), Type.Q4_1: (0, 4.6, -7.5), Type.Q5_0: (0, 9, None)},
    **{Type.Q5_1: (0, 9, -15.5), Type.Q3_K: (108, 43, None), Type.Q4_K: (0, 260, 7.5), Type.Q5_K: (0, 530, 15.5)},
    **{Type.Q6_K: (208, 1370, None), Type.IQ4_NL: (0, 68, None), Type.IQ4_XS: (0, 1260, None), Type.MXFP4: None},
}


def random_blocks(kind, shape, name=""):
    """Weights of about 1/16. Every bit is drawn but the scales' exponents, and no processor draws others."""
    size, width = gguf.GGML_QUANT_SIZES[kind]
    drawn = hashlib.shake_128(f"{kind.name}{name}".encode()).digest(int(np.prod(shape)) // size * width)
    blocks = np.frombuffer(drawn, np.uint8).reshape(-1, width).copy()
    if kind == Type.MXFP4:
        blocks[:, 0] = 120 + blocks[:, 0] % 3
    else:
        at, rms, second = BLOCKS[kind]
        scales = (blocks[:, at : at + 1] / 256 + 0.5) / (16 * rms) * np.where(blocks[:, at + 1 : at + 2] % 2, 1, -1)
        fields = np.hstack([scales, scales * second]) if second else scales
        blocks[:, at : at + 2 * fields.shape[1]] = fields.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write(path, architecture, keys, tensors):
    """`keys` are without the architecture. A tensor is floats, or a type and its bytes."""
    writer = gguf.GGUFWriter(path, architecture)
    own = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    for key, value in (own | {key: value for key, value in LLAMA.items() if key.startswith("tokenizer.")}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor.contiguous().numpy())
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


_MIXED = {"token_embd": "Q6_K", "output": "Q5_K"} | {
    f"blk.{layer}.{name}": kind
    for layer, kinds in enumerate(("Q4_K Q4_K Q6_K Q8_0 Q3_K IQ4_XS Q5_0", "Q4_0 F16 BF16 Q4_1 IQ4_NL MXFP4 Q5_1"))
    for name, kind in zip(
        ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), kinds.split(), strict=True
    )
}


def write_mixed(folder, tied=False):
    """A Llama with a matrix in each type, and a twin with the package's floats for them."""
    model = write_tiny_llama(folder / "original", hidden_size=256, intermediate_size=256, tie_word_embeddings=tied)
    architecture, keys, twin = converted(model)
    matrices = {f"{name}.weight": Type[kind] for name, kind in _MIXED.items() if f"{name}.weight" in twin}
    mixed = {name: torch.ones(256) for name in twin if name not in matrices}
    twin |= mixed
    for name, kind in matrices.items():
        drawn = kind if kind in BLOCKS else Type.Q8_0
        data = random_blocks(drawn, twin[name].shape, name)
        mixed[name] = kind, data if kind in BLOCKS else gguf.quantize(gguf.dequantize(data, drawn), kind)
        twin[name] = torch.from_numpy(gguf.dequantize(mixed[name][1], kind))
    return [
        write(folder / name, architecture, keys, each) for name, each in (("mixed.gguf", mixed), ("twin.gguf", twin))
    ]


_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mixtral"), "llama"),
    **dict.fromkeys(("granite", "granitemoehybrid"), "granite"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
    **{"ministral3": "mistral3", "qwen3_moe": "qwen3moe", "qwen3_next": "qwen3next", "glm4_moe": "glm4moe"},
    **{"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "gpt_oss": "gpt-oss"},
    **{"gemma3_text": "gemma3", "gemma4_text": "gemma4"},
}
_KEYS = {
    **{"num_hidden_layers": "block_count", "max_position_embeddings": "context_length"},
    **{"hidden_size": "embedding_length", "intermediate_size": "feed_forward_length"},
    **{"num_attention_heads": "attention.head_count", "num_key_value_heads": "attention.head_count_kv"},
    **{"head_dim": "attention.key_length", "rms_norm_eps": "attention.layer_norm_rms_epsilon"},
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    **{"moe_intermediate_size": "expert_feed_forward_length", "n_shared_experts": "expert_shared_count"},
    **dict.fromkeys(
        ("shared_expert_intermediate_size", "shared_intermediate_size"), "expert_shared_feed_forward_length"
    ),
    **{"n_group": "expert_group_count", "topk_group": "expert_group_used_count"},
    **{"first_k_dense_replace": "leading_dense_block_count", "routed_scaling_factor": "expert_weights_scale"},
    **{"q_lora_rank": "attention.q_lora_rank", "kv_lora_rank": "attention.kv_lora_rank"},
    **{"v_head_dim": "attention.value_length_mla", "qk_rope_head_dim": "rope.dimension_count"},
    **{"linear_conv_kernel_dim": "ssm.conv_kernel", "linear_key_head_dim": "ssm.state_size"},
    **{"linear_num_key_heads": "ssm.group_count", "linear_num_value_heads": "ssm.time_step_rank"},
    **{"attention_multiplier": "attention.scale", "embedding_multiplier": "embedding_scale"},
    **{"residual_multiplier": "residual_scale", "logits_scaling": "logit_scale", "mamba_d_conv": "ssm.conv_kernel"},
    **{"sliding_window": "attention.sliding_window", "final_logit_softcapping": "final_logit_softcapping"},
    **{"num_kv_shared_layers": "attention.shared_kv_layers", "no_rope_layers": "attention.rope_pattern"},
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    **{"rope_theta": "rope.freq_base", "factor": "rope.scaling.factor", "truncate": "rope.scaling.yarn_truncate"},
    **{"original_max_position_embeddings": "rope.scaling.original_context_length"},
    **{"mscale_all_dim": "rope.scaling.yarn_log_multiplier", "llama_4_scaling_beta": "attention.temperature_scale"},
}


def converted(folder):
    """The arguments of `write`, in float32."""
    whole = json.loads((folder / "config.json").read_text())
    config = whole.get("text_config", whole)
    rope = config.get("rope_parameters", {})
    config |= rope.get("full_attention", rope)
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {key: config[field] for field, key in _KEYS.items() if config.get(field) is not None}
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    keys.setdefault("rope.dimension_count", int(dim * config.get("partial_rotary_factor", 1)))
    keys["rope.scaling.type"] = config["rope_type"] if config.get("rope_type") in ("linear", "yarn") else None
    tensors = {
        name.replace("language_model.", ""): tensor.float()
        for name, tensor in load_file(folder / "model.safetensors").items()
        if not re.search("visual|vision|audio", name)
    }
    _stack_experts(tensors)
    if architecture in ("llama", "mistral3", "granite", "smollm3"):
        _change(tensors, r"\.[qk]_proj", lambda rows: _swapped(rows, (-1, 2, dim // 2), 1))
    extra = {}
    for pattern, convert in _CONVERTERS.items():
        if re.match(pattern, architecture):
            extra = convert(config, keys, tensors) or {}
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, keys["block_count"])
    named = {names.get_name(name, (".weight", ".bias")) or name: tensor for name, tensor in tensors.items()}
    return architecture, keys, named | extra


def _change(tensors, pattern, change):
    tensors |= {name: change(tensor) for name, tensor in tensors.items() if re.search(pattern, name)}


def _rename(tensors, pattern, replacement):
    for name in list(tensors):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)


def _swapped(rows, sizes, axis):
    return rows.unflatten(0, sizes).transpose(axis, axis + 1).reshape(rows.shape)


def _stack_experts(tensors):
    for first in [name for name in tensors if ".experts.0." in name]:
        count = sum(first.replace(".experts.0.", f".experts.{expert}.") in tensors for expert in range(16))
        each = [tensors.pop(first.replace(".experts.0.", f".experts.{expert}.")) for expert in range(count)]
        tensors[first.replace(".experts.0.", ".experts.")] = torch.stack(each)
    _rename(tensors, r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts")
    _rename(tensors, r"(experts\.\w+_proj|sinks|layer_scalar)$", r"\1.weight")
    _rename(tensors, "(e_score_correction|_proj)_bias", r"\1.bias")


def _phi3(config, keys, _tensors):
    original = config["original_max_position_embeddings"]
    keys["rope.scaling.attn_factor"] = float(1 + np.log(keys["context_length"] / original) / np.log(original)) ** 0.5
    return {f"rope_factors_{kind}.weight": torch.tensor(config[f"{kind}_factor"]) for kind in ("short", "long")}


def _granite(_config, _keys, tensors):
    for name in [name for name in tensors if "input_linear" in name]:
        for projection, rows in zip(("gate", "up"), tensors.pop(name).chunk(2), strict=True):
            tensors[name.replace("shared_mlp.input_linear", f"mlp.{projection}_proj")] = rows
    _rename(tensors, "shared_mlp.output_linear", "mlp.down_proj")


def _deepseek(config, keys, tensors):
    keys["expert_weights_norm"] = config["norm_topk_prob"]
    if "kv_lora_rank" not in config:
        return
    nope, heads = config["qk_nope_head_dim"], config["num_attention_heads"]
    keys |= {"attention.key_length_mla": nope + config["qk_rope_head_dim"], "attention.head_count_kv": 1}
    for name in [name for name in tensors if "kv_b_proj" in name]:
        both = tensors.pop(name).unflatten(0, (heads, -1))
        tensors |= {name.replace("kv_b", "k_b"): both[:, :nope].mT, name.replace("kv_b", "v_b"): both[:, nope:]}


def _hybrid(config, keys, tensors):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_dim, dim, layers = config["linear_key_head_dim"], config["linear_value_head_dim"], keys["block_count"]
    keys["ssm.inner_size"], has_mtp = heads * dim, "mtp.fc.weight" in tensors
    keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config["layer_types"]]
    keys |= {"block_count": layers + has_mtp, "nextn_predict_layers": int(has_mtp)}
    mtp = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
    _rename(tensors, r"^mtp\.layers\.0", f"model.layers.{layers}")
    _rename(tensors, r"^mtp\.(\w+)", lambda match: f"blk.{layers}.nextn.{mtp[match[1]]}")
    _change(tensors, r"(?<!linear_attn\.)norm\.weight", lambda weight: weight + 1)
    _change(tensors, "A_log", lambda rates: -rates.exp())
    _change(tensors, "conv1d|shared_expert_gate", torch.squeeze)
    _rename(tensors, "dt_bias", "dt_proj.bias")
    if config["model_type"] == "qwen3_next":
        for name in [name for name in tensors if "qkvz" in name]:
            widths = [key_dim, key_dim, *[heads // key_heads * dim] * 2]
            *qkv, z = (part.flatten(0, 1) for part in tensors.pop(name).unflatten(0, (key_heads, -1)).split(widths, 1))
            tensors |= {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
        return

    def tiled(rows, first=0):
        return torch.cat([rows[:first], _swapped(rows[first:], (key_heads, heads // key_heads, -1), 0)])

    _change(tensors, r"in_proj_qkv\.|conv1d", lambda rows: tiled(rows, 2 * key_heads * key_dim))
    _change(tensors, r"in_proj_[zab]\.|A_log|dt_proj", tiled)
    _change(tensors, "out_proj", lambda rows: tiled(rows.T).T)


def _gpt_oss(_config, keys, tensors):
    keys["expert_feed_forward_length"] = keys["feed_forward_length"]
    for name in [name for name in tensors if "gate_up" in name]:
        both = tensors.pop(name)
        tensors |= {name.replace("gate_up", "gate"): both[..., ::2], name.replace("gate_up", "up"): both[..., 1::2]}
    _change(tensors, r"experts.*weight", lambda stack: stack.mT)


def _gemma(config, keys, tensors):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    keys["attention.sliding_window_pattern"] = slides
    keys["rope.freq_base_swa"] = config["rope_parameters"]["sliding_attention"]["rope_theta"]
    _rename(tensors, r"model\.layers\.(\d+)\.post_attention_layernorm", r"blk.\1.post_attention_norm")
    if config["model_type"] == "gemma3_text":
        return _change(tensors, r"norm\.weight", lambda weight: weight + 1)
    full = config | config["per_layer_config"]["1"]
    keys |= dict.fromkeys(("attention.key_length", "rope.dimension_count"), full["head_dim"])
    keys["attention.key_length_swa"] = config["head_dim"]
    keys["attention.head_count_kv"] = [(config if each else full)["num_key_value_heads"] for each in slides]
    keys["feed_forward_length"] = [len(tensors[f"model.layers.{n}.mlp.up_proj.weight"]) for n in range(len(slides))]
    _rename(tensors, r"model\.layers\.(\d+)\.router\.scale", r"blk.\1.ffn_gate_inp.scale")
    _rename(tensors, r"model\.layers\.(\d+)\.router\.per_expert_scale", r"blk.\1.ffn_down_exps.scale")
    pairs = torch.arange(full["head_dim"] // 2)
    return {"rope_freqs.weight": torch.where(pairs < len(pairs) * config["partial_rotary_factor"], 1.0, 1e30)}


_CONVERTERS = {"phi3": _phi3, "granite": _granite, "deepseek2|glm4moe": _deepseek, "qwen35|qwen3next": _hybrid}
_CONVERTERS |= {"gpt-oss": _gpt_oss, "gemma": _gemma}
