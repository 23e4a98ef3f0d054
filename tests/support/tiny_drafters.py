"""Tiny random block drafters, in the published formats, for a target that `write_tiny_llama` wrote."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

KINDS = ("dflash", "dflash2", "dspark")
METHODS = {"dflash": "dflash", "dflash2": "dflash", "dspark": "dspark"}

_ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}
_KIND_FIELDS = {
    "dflash": {},
    "dflash2": {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4},
    "dspark": {
        "markov_rank": 8,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
# The drafter's own fields, as opposed to those of its Qwen3 layers, beside the ones that have a default here.
_OPTIONAL_FIELDS = {
    "sample_from_anchor",
    "draft_vocab_size",
    "target_hidden_size",
    "input_embedding_scale",
    "output_multiplier",
    "final_logit_softcapping",
}


def write_tiny_drafter(
    folder: Path,
    target_folder: Path,
    kind,
    *,
    seed=0,
    dtype=torch.float32,
    format="native",
    layers="full",
    window=5,
    causal=None,
    own_embeddings=None,
    **overrides,
) -> Path:
    """Write the drafter into `folder` and return it. Both formats, "native" and "speculators", get the same weights.

    `layers` is "full", "sliding" or "mixed", and `causal=None` leaves causality to the format's default.
    `own_embeddings` stores an embedding and a head unlike the target's, which DSpark does by default.
    `overrides` are config fields in their native spelling, such as `block_size` or `draft_vocab_size`.
    """
    target = json.loads((target_folder / "config.json").read_bytes())
    depth = target["num_hidden_layers"]
    own = {"block_size": 8, "mask_token_id": 3, "target_layer_ids": sorted({0, max(depth - 2, 0)})} | _KIND_FIELDS[kind]
    own |= {name: overrides.pop(name) for name in sorted(overrides.keys() & (own.keys() | _OPTIONAL_FIELDS))}
    qwen3 = _layer_fields(target, layers, window, overrides) | {"dtype": str(dtype).removeprefix("torch.")}
    if format == "speculators":
        config = _speculators_config(kind, qwen3, own, causal, target_folder)
    else:
        assert format == "native"
        config = {"architectures": [_ARCHITECTURES[kind]], "num_target_layers": depth, **qwen3}
        config |= {**own, "num_anchors": 8} if kind == "dspark" else {"dflash_config": own}
        config |= {} if causal is None else {"is_causal": causal}
    own_embeddings = kind == "dspark" if own_embeddings is None else own_embeddings
    tensors = _random_tensors(kind, qwen3 | own, own_embeddings, seed)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    stored = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _layer_fields(target, layers, window, overrides):
    """The heads, the MLP and RoPE are unlike the target's, so that taking one for the other shows."""
    count = overrides.get("num_hidden_layers", 2)
    pattern = {"full": ["full"], "sliding": ["sliding"], "mixed": ["sliding", "full"]}[layers]
    return {
        "model_type": "qwen3",
        "vocab_size": target["vocab_size"],
        "hidden_size": target["hidden_size"],
        "max_position_embeddings": target["max_position_embeddings"],
        "intermediate_size": 96,
        "num_hidden_layers": count,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 50000.0,
        "layer_types": [f"{name}_attention" for name in (pattern * count)[:count]],
        "use_sliding_window": layers != "full",
        "sliding_window": None if layers == "full" else window,
        **overrides,
    }


def _speculators_config(kind, qwen3, own, causal, target_folder):
    fields = {"draft_vocab_size": qwen3["vocab_size"], "sample_from_anchor": kind == "dspark", **own}
    fields["aux_hidden_state_layer_ids"] = [layer + 1 for layer in fields.pop("target_layer_ids")]
    drafts = fields["block_size"] - (not fields["sample_from_anchor"])
    return {
        "architectures": [_ARCHITECTURES[kind].replace("Qwen3DSpark", "DSparkDraft")],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": str(target_folder), "architectures": ["LlamaForCausalLM"]},
        },
        "transformer_layer_config": qwen3,
        "sliding_window_non_causal": causal is False,
        **fields,
    }


def _random_tensors(kind, config, own_embeddings, seed):
    generator = torch.Generator().manual_seed(seed)
    vocab, hidden, width = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    head_dim, draft_vocab = config["head_dim"], config.get("draft_vocab_size", vocab)
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    tensors = {}

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def norm(name, size=hidden, gain=1.0):
        tensors[f"{name}.weight"] = gain * (1 + 0.1 * noise(size))

    def linear(name, outputs, inputs, gain=1.0, bias=False):
        tensors[f"{name}.weight"] = noise(outputs, inputs) * gain / inputs**0.5
        if bias:
            tensors[f"{name}.bias"] = 0.1 * noise(outputs)

    linear("fc", hidden, len(config["target_layer_ids"]) * config.get("target_hidden_size", hidden))
    norm("hidden_norm")
    norm("norm")
    for index in range(config["num_hidden_layers"]):
        layer, bias = f"layers.{index}", config.get("attention_bias")
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        # Attention is sharp, or the mask rows, which differ only by position, would all draft the same token.
        norm(f"{layer}.self_attn.q_norm", head_dim, 1.5)
        norm(f"{layer}.self_attn.k_norm", head_dim, 1.5)
        for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{layer}.self_attn.{name}_proj", outputs, hidden, bias=bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, bias=bias)
        linear(f"{layer}.mlp.gate_proj", width, hidden)
        linear(f"{layer}.mlp.up_proj", width, hidden)
        linear(f"{layer}.mlp.down_proj", hidden, width)
        for conv in ("attention_conv", "mlp_conv") if kind == "dflash2" else ():
            size, groups = config["conv_kernel_size"], hidden // config["conv_group_size"]
            tensors[f"{layer}.{conv}.base_kernel"] = 0.3 * noise(2, size, hidden) + torch.eye(size, 1)
            linear(f"{layer}.{conv}.kernel_projection", 2 * size * groups, hidden, 0.2)
    if kind == "dflash2":
        linear("candidate_selector.hidden_projection", config["selector_rank"], hidden, config["selector_rank"] ** -0.5)
        for book in ("predecessor", "successor"):
            tensors[f"candidate_selector.{book}_codebook"] = noise(vocab, config["selector_rank"])
    if rank := config.get("markov_rank"):
        tensors["markov_head.markov_w1.weight"] = noise(vocab, rank)
        linear("markov_head.markov_w2", draft_vocab, rank)
    if config.get("enable_confidence_head"):
        linear("confidence_head.proj", 1, hidden + (rank if config["confidence_head_with_markov"] else 0), bias=True)
        tensors["confidence_head.proj.bias"] += 1
    if own_embeddings:
        linear("embed_tokens", vocab, hidden, 2.0)
    if own_embeddings or draft_vocab < vocab:
        linear("lm_head", draft_vocab, hidden, 2.0)
    if draft_vocab < vocab:
        kept = torch.randperm(vocab, generator=generator)[:draft_vocab].sort().values
        tensors["d2t"] = kept - torch.arange(draft_vocab)
        tensors["t2d"] = torch.isin(torch.arange(vocab), kept)
    return tensors
