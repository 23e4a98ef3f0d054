"""A tiny random Llama checkpoint that both transformers and Surefoot load, and the name of the smallest real one."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

BOS, EOS, TURN, PAD = "<|bos|>", "<|eos|>", "<|turn|>", "<|pad|>"  # ids 0 to 3
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def write_tiny_llama(folder: Path, *, seed=0, dtype=torch.float32, shard_bytes=None, **config_overrides) -> Path:
    """Write the checkpoint into `folder` and return it. The tokenizer has 320 tokens whatever `vocab_size` is."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {**CONFIG, "dtype": str(dtype).removeprefix("torch."), **config_overrides}
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {key: config[key] for key in ("bos_token_id", "eos_token_id")})
    write_tokenizer(folder)
    tensors = {name: tensor.to(dtype) for name, tensor in _random_tensors(config, seed).items()}
    if shard_bytes is None:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    else:
        _write_shards(folder, tensors, shard_bytes)
    return folder


def _random_tensors(config, seed):
    generator = torch.Generator().manual_seed(seed)
    vocab, hidden, width = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_dim, (config["num_key_value_heads"] or heads) * head_dim
    tensors = {}

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def norm(name):
        tensors[f"{name}.weight"] = 1 + 0.1 * noise(hidden)

    def linear(name, outputs, inputs, gain, bias=False):
        tensors[f"{name}.weight"] = noise(outputs, inputs) * gain / inputs**0.5
        if bias:
            tensors[f"{name}.bias"] = 0.1 * noise(outputs)

    # The layers outweigh the embedding, or a tied head would repeat the last token for ever. Attention is sharp, so
    # that the output depends on which token stands where.
    linear("model.embed_tokens", vocab, hidden, 2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        linear(f"{layer}.self_attn.q_proj", queries, hidden, 1.5, config.get("attention_bias"))
        linear(f"{layer}.self_attn.k_proj", keys, hidden, 1.5, config.get("attention_bias"))
        linear(f"{layer}.self_attn.v_proj", keys, hidden, 1.0, config.get("attention_bias"))
        linear(f"{layer}.self_attn.o_proj", hidden, queries, 0.5, config.get("attention_bias"))
        norm(f"{layer}.post_attention_layernorm")
        linear(f"{layer}.mlp.gate_proj", width, hidden, 1.0, config.get("mlp_bias"))
        linear(f"{layer}.mlp.up_proj", width, hidden, 1.0, config.get("mlp_bias"))
        linear(f"{layer}.mlp.down_proj", hidden, width, 2.0, config.get("mlp_bias"))
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", vocab, hidden, 2.0)
    return tensors


def _write_shards(folder, tensors, shard_bytes):
    shards = [{}]
    for name, tensor in tensors.items():
        if shards[-1] and sum(held.nbytes for held in shards[-1].values()) + tensor.nbytes > shard_bytes:
            shards.append({})
        shards[-1][name] = tensor
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    _write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def write_tokenizer(folder):
    """4 special tokens, the 256 bytes and 60 pairs. Plain text is encoded with a leading BOS."""
    space = "\u0120"  # how byte-level vocabularies spell a space
    merges = [(first, second) for first in space + "aeio" for second in "bcdglmnprstw"]
    tokens = [BOS, EOS, TURN, PAD, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens([BOS, EOS, TURN, PAD])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": PAD,
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    _write_json(folder / "tokenizer_config.json", settings)


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")
