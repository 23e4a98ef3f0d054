"""A checkpoint with the same bytes on every machine, for tests of digests that users have stored. Do not update it."""

import json

import torch
from safetensors.torch import save_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": 31,
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
    "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
    "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate("abcdefghijklmnopqrstuvwxyzĠ.,:?!")}, "merges": []},
}


def write_fixed_model(folder):
    folder.mkdir()
    for name, content in {
        "config.json": CONFIG,
        "generation_config.json": {"top_k": 5},
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"chat_template": "{% for each in messages %}{{ each.content }}:{% endfor %}"},
    }.items():
        (folder / name).write_text(json.dumps(content))
    parts = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    matrices = ["model.embed_tokens", "lm_head", *(f"model.layers.{n}.{part}" for n in (0, 1) for part in parts)]
    norms = [
        "model.norm",
        *(f"model.layers.{n}.{part}_layernorm" for n in (0, 1) for part in ("input", "post_attention")),
    ]
    tensors = {name: ((torch.arange(1024) + n) ** 2 % 61 - 30).view(32, 32) / 64 for n, name in enumerate(matrices)}
    tensors |= {name: torch.ones(32) for name in norms}
    save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def _change_one_weight(folder):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[len(data) // 2] ^= 1  # In a layer's matrix: neither a norm, the embedding nor the head.
    (folder / "model.safetensors").write_bytes(data)


# By the words that name the change.
CHANGES = {
    "other weights": _change_one_weight,
    "another config.json": lambda folder: edit_json(folder / "config.json", rope_theta=500.0),
    "another tokenizer": lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
    "another chat template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}?"),
}
