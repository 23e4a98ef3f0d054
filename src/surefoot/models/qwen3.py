"""Qwen2, Qwen3 and Qwen3-MoE. They are built as Llama is."""

from dataclasses import replace

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.layers.moe import MoEConfig
from surefoot.layers.norm import NormConfig
from surefoot.models.llama import LAYER_TYPES, LlamaConfig, build_llama, read_windowed
from surefoot.models.registry import Family
from surefoot.ops.moe import Routing


def read_sliding(config: Config, num_layers: int) -> list[bool]:
    """Whether each layer has the window. layer_types says, or else those from max_window_layers on have it."""
    enabled = config.flag("use_sliding_window", False) and "sliding_window" in config
    first = config.integer("max_window_layers", 28, minimum=0)
    usual = [LAYER_TYPES[enabled and index >= first] for index in range(num_layers)]
    return [kind == "sliding_attention" for kind in config.layer_kinds("layer_types", LAYER_TYPES, usual)]


def with_qk_norm(llama: LlamaConfig) -> LlamaConfig:
    return replace(llama, attention=replace(llama.attention, qk_norm=NormConfig(llama.rms_norm_eps)))


def _with_defaults(config: Config) -> Config:
    config = config.with_defaults({"max_position_embeddings": 32768}).without("mlp_bias")
    if config.flag("use_sliding_window", False):
        return config.with_nullable("sliding_window", 4096)
    return config.without("sliding_window")


def _read_by_layer(config: Config) -> LlamaConfig:
    config = _with_defaults(config)
    sliding = read_sliding(config, config.integer("num_hidden_layers", 32))
    if any(sliding) and "sliding_window" not in config:
        raise config.error("layer_types", "but use_sliding_window and sliding_window give no window. Fix the file.")
    return read_windowed(config, kinds=[LAYER_TYPES[each] for each in sliding])


def read_qwen2(config: Config) -> LlamaConfig:
    llama = _read_by_layer(config)
    return replace(llama, attention=replace(llama.attention, qkv_bias=True, o_bias=False))


def read_dense(config: Config) -> LlamaConfig:
    return with_qk_norm(_read_by_layer(config.with_defaults({"head_dim": 128})))


def read_moe(config: Config) -> LlamaConfig:
    """In transformers its window is for every layer, whatever max_window_layers or layer_types says."""
    llama = read_windowed(_with_defaults(config).without("max_window_layers", "layer_types"))
    kind = LAYER_TYPES[llama.attention.sliding_window is not None]
    config.layer_kinds("layer_types", [kind], [kind] * llama.num_hidden_layers)
    return replace(with_qk_norm(llama), moe=read_qwen3_moe(config))


def read_qwen3_moe(config: Config) -> MoEConfig:
    step = config.integer("decoder_sparse_step", 1)
    dense = config.integers("mlp_only_layers", minimum=0) if config.raw("mlp_only_layers") else []
    layers = set(range(step - 1, config.integer("num_hidden_layers", 32), step)).difference(dense)
    return MoEConfig.read(config, layers, Routing(renormalize=config.flag("norm_topk_prob", False)))


def qwen2_from_gguf(gguf: Translation) -> None:
    gguf.describe("Qwen2ForCausalLM", "qwen2")
    gguf.cut_qkv()


def from_gguf(gguf: Translation) -> None:
    """Also for Qwen3-VL, whose file has only the text model."""
    if gguf.keys.integer("expert_count", 0, minimum=0):
        gguf.describe("Qwen3MoeForCausalLM", "qwen3_moe")
        experts_from_gguf(gguf)
    else:
        gguf.describe("Qwen3ForCausalLM", "qwen3")
    gguf.cut_qkv()


def experts_from_gguf(gguf: Translation) -> None:
    """No key says that their weights are renormalized: in llama.cpp they always are."""
    gguf.copy_experts()
    gguf.config["norm_topk_prob"] = True


QWEN2 = Family(read_qwen2, build_llama, ("qwen2",))
QWEN3 = Family(read_dense, build_llama, ("qwen3",))
QWEN3_MOE = Family(read_moe, build_llama, ("qwen3_moe",))
