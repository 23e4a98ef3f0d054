"""DeepSeek-V4, as it is released and as transformers saves it."""

import json
import re

import torch
from safetensors.torch import save_file

from support.families.building import BASE, Tiny, noisy_model, save
from support.tiny import write_tokenizer

ARCHITECTURE = "DeepseekV4ForCausalLM"
# The heavy ratio is spelled 128 whatever it is. A group of 24 spans blocks of the KV cache.
FIELDS = {name: value for name, value in BASE.items() if name != "intermediate_size"} | {
    **{"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "compress_rate_hca": 24, "sliding_window": 8},
    **{"num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32},
    **{"o_groups": 2, "o_lora_rank": 16, "index_n_heads": 24, "index_head_dim": 16, "index_topk": 3},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_hash_layers": 1},
    **{"swiglu_limit": 2.0, "rope_theta": 900.0, "compress_rope_theta": 5000.0},
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 128,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
_RELEASED_PIECES = {
    "model.embed_tokens": "embed",
    "lm_head": "head",
    "model.": "",
    "hc_head.hc_": "hc_head_",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "compressor.indexer.scorer.": "indexer.",
    "compressor.indexer.q_b": "indexer.q_b",
    "compressor.indexer": "indexer.compressor",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "self_attn": "attn",
    "mlp": "ffn",
    "e_score_correction_bias": "bias",
    **{f"{name}_proj": f"w{name}" for name in ("q_a", "q_b", "o_a", "o_b", "kv")},
    **{"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
}


def noisy_v4(**overrides):
    model = noisy_model(ARCHITECTURE, FIELDS | overrides)
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(table), model.config.n_routed_experts, generator=torch.Generator().manual_seed(0))
            table.copy_(order.argsort(1)[:, : table.shape[1]])
        elif name.endswith(("scale", "base", "sinks")):
            table.copy_(torch.randn(table.shape, generator=torch.Generator().manual_seed(len(name))))
    return model


def released_tensors(tensors, dtype):
    """From transformers' memory. Releases keep the small tensors that are not weights in float32."""
    released = {}
    for name, tensor in tensors.items():
        pieces = {name: tensor}
        if found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            parts = ["gate", "up"] if found[2] == "gate_up" else ["down"]
            pieces = {
                f"{found[1]}.{expert}.{part}_proj.weight": rows
                for expert, matrices in enumerate(tensor)
                for part, rows in zip(parts, matrices.chunk(len(parts)), strict=True)
            }
        for piece, values in pieces.items():
            for ours, theirs in _RELEASED_PIECES.items():
                piece = piece.replace(ours, theirs)
            released[piece] = values.detach().to(dtype if piece.endswith(".weight") else values.dtype).clone()
    return released


def write(folder, dtype, layout="released", **overrides):
    """`layout` may also be "saved", or "stacked" for the names in transformers' memory."""
    model = noisy_v4(**overrides)
    if layout != "released":
        return save(model, folder, dtype, stacked=layout == "stacked")
    folder.mkdir(parents=True, exist_ok=True)
    save_file(released_tensors(model.state_dict(), dtype), folder / "model.safetensors", {"format": "pt"})
    config = {"architectures": [ARCHITECTURE], "model_type": "deepseek_v4", **FIELDS, **overrides}
    (folder / "config.json").write_text(json.dumps(config))
    return write_tokenizer(folder)


TINY = {ARCHITECTURE: Tiny(write)}
