"""Qwen2, Qwen3 and Qwen3-MoE. They are built as Llama is."""

from dataclasses import replace

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.layers.moe import MoEConfig
from surefoot.layers.norm import NormConfig
from surefoot.models.llama import LlamaConfig, build_llama, read_llama_like
from surefoot.models.registry import Family
from surefoot.ops.moe import Routing


def _read_shared(config: Config, by_layer: bool = True) -> LlamaConfig:
    """With `by_layer`, a window is only for some layers."""
    config = config.with_defaults({"max_position_embeddings": 32768, "use_sliding_window": False})
    config = config.with_nullable("sliding_window", 4096).without("mlp_bias")
    first_sliding = config.integer("max_window_layers", 28, minimum=0)
    if by_layer and ("layer_types" in config or first_sliding >= config.integer("num_hidden_layers", 32)):
        config = config.without("sliding_window")  # No layer slides, or layer_types is refused for one.
    return read_llama_like(config)


def _with_qk_norm(llama: LlamaConfig) -> LlamaConfig:
    return replace(llama, attention=replace(llama.attention, qk_norm=NormConfig(llama.rms_norm_eps)))


def read_qwen2(config: Config) -> LlamaConfig:
    llama = _read_shared(config)
    return replace(llama, attention=replace(llama.attention, qkv_bias=True, o_bias=False))


def read_dense(config: Config) -> LlamaConfig:
    return _with_qk_norm(_read_shared(config.with_defaults({"head_dim": 128})))


def read_moe(config: Config) -> LlamaConfig:
    return replace(_with_qk_norm(_read_shared(config, by_layer=False)), moe=read_qwen3_moe(config))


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
