"""Qwen2, Qwen3 and Qwen3-MoE. They are built as Llama is."""

from dataclasses import replace

from surefoot.checkpoint.config import Config
from surefoot.layers.config import DecoderConfig, MoEConfig
from surefoot.models import llama
from surefoot.models.registry import Family
from surefoot.ops.moe import Routing


def _read_shared(config: Config, by_layer: bool = True) -> DecoderConfig:
    """With `by_layer`, a window is only for some layers."""
    config = config.with_defaults({"max_position_embeddings": 32768, "use_sliding_window": False})
    config = config.with_nullable("sliding_window", 4096).without("mlp_bias")
    first_sliding = config.integer("max_window_layers", 28, minimum=0)
    if by_layer and ("layer_types" in config or first_sliding >= config.integer("num_hidden_layers", 32)):
        config = config.without("sliding_window")  # No layer slides, or layer_types is refused for one.
    return DecoderConfig.read(config)


def read_qwen2(config: Config) -> DecoderConfig:
    return replace(_read_shared(config), attention_bias=True, output_bias=False)


def read_dense(config: Config) -> DecoderConfig:
    return replace(_read_shared(config.with_defaults({"head_dim": 128})), norms_heads=True)


def read_moe(config: Config) -> DecoderConfig:
    decoder, step = _read_shared(config, by_layer=False), config.integer("decoder_sparse_step", 1)
    dense = config.integers("mlp_only_layers", minimum=0) if config.raw("mlp_only_layers") else []
    layers = set(range(step - 1, decoder.num_layers, step)).difference(dense)
    experts = MoEConfig.read(config, layers, Routing(renormalize=config.flag("norm_topk_prob", False)))
    return replace(decoder, norms_heads=True, experts=experts)


QWEN2 = Family(read_qwen2, llama.build, ("qwen2",))
QWEN3 = Family(read_dense, llama.build, ("qwen3",))
QWEN3_MOE = Family(read_moe, llama.build, ("qwen3_moe",))
