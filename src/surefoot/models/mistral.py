"""Mistral, Mixtral and Ministral 3. Of a multimodal Mistral 3, only the text."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from surefoot import ieee
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.attention import Attention
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.moe import MoEConfig
from surefoot.layers.rope import load_rope, rope_section
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.llama import LlamaConfig, build_llama, describe_llama_like, read_windowed
from surefoot.models.registry import Family
from surefoot.ops.moe import Routing

_WEIGHTS_MAPPER = WeightsMapper(
    (r"^language_model\.", ""),
    (r"^(?:model\.)?(vision_tower|multi_modal_projector)\.", r"model.vision_tower.\1."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)

_DEFAULTS = {"intermediate_size": 14336, "max_position_embeddings": 131072}
_MIXTRAL_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}
_MINISTRAL3_DEFAULTS = {
    **{"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128},
    **{"max_position_embeddings": 262144, "rms_norm_eps": 1e-5},
}
_MINISTRAL3_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}
_IMAGE_FIELDS = ("image_token_index", "projector_hidden_act", "multimodal_projector_bias", "spatial_merge_size")


@dataclass(frozen=True, kw_only=True)
class Ministral3Config(LlamaConfig):
    """A query is multiplied by 1 + beta * ln(1 + its position // period)."""

    query_scaling_beta: float
    query_scaling_period: int


def _read_shared(config: Config) -> LlamaConfig:
    config.refuse("llama_4_scaling")  # vLLM applies it, and transformers does not.
    config = config.with_defaults(_DEFAULTS).with_nullable("num_key_value_heads", 8)
    return read_windowed(config.without("attention_bias", "mlp_bias"))


def read_mistral(config: Config) -> LlamaConfig:
    return _read_shared(config.with_nullable("sliding_window", 4096))


def read_mixtral(config: Config) -> LlamaConfig:
    config = config.with_defaults(_MIXTRAL_DEFAULTS)
    llama = _read_shared(config)
    experts = config.without("moe_intermediate_size", "n_routed_experts")
    experts = experts.with_defaults({"moe_intermediate_size": llama.mlp.intermediate_size})
    if "num_experts" in config:  # The alias wins.
        experts = experts.without("num_local_experts")
    return replace(llama, moe=MoEConfig.read(experts, range(llama.num_hidden_layers), Routing(renormalize=True)))


def read_ministral3(config: Config) -> Ministral3Config:
    config = config.with_defaults(_MINISTRAL3_DEFAULTS | {"rope_parameters": _MINISTRAL3_ROPE})
    rope = rope_section(config).without("max_position_embeddings")
    beta = rope.number("llama_4_scaling_beta", allow_zero=True)
    period = config.integer("original_max_position_embeddings", rope.integer("original_max_position_embeddings"))
    config.require("llama_4_scaling", {"beta": beta, "original_max_position_embeddings": period})
    llama = _read_shared(config.without("llama_4_scaling"))
    return Ministral3Config(**vars(llama), query_scaling_beta=beta, query_scaling_period=period)


def read_mistral3(config: Config) -> LlamaConfig:
    text = config.without(*_IMAGE_FIELDS).section("text_config")
    if not text:
        raise config.error("text_config", "so the text model is not described. Fix the file or download it again.")
    text.require("model_type", "mistral", "ministral", "ministral3")
    llama = read_ministral3(text) if text.raw("model_type") == "ministral3" else read_mistral(text)
    return replace(llama, tie_word_embeddings=config.flag("tie_word_embeddings", True))


class _ScaledQueryAttention(Attention):
    def __init__(self, scope: Scope, config: LlamaConfig, layer: int, rope_table: Tensor, gains: Tensor) -> None:
        """`gains` is [positions, 1]."""
        super().__init__(scope, config.attention_in(layer), config.hidden_size, rope_table)
        self._gains, self._own_gains = gains, scope.scratch("query gains", 1)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        qkv, gains = self.qkv_proj(hidden, step), step.scratch[self._own_gains]
        queries = qkv[:, : self._queries.width]
        step.ops.gather(self._gains, step.batch.positions, gains, step.live)
        step.ops.moe_sum(queries[:, None], gains, None, queries, step.live)  # A weighted sum of one term.
        return self._attend(qkv, step)


def build(scope: Scope, config: LlamaConfig) -> Decoder:
    scope.weights.skip_all("model.vision_tower.")
    if not isinstance(config, Ministral3Config):
        return build_llama(scope, config)
    rope = load_rope(scope, config.rope, config.head_dim)
    periods = np.arange(scope.positions)[:, None] // config.query_scaling_period
    gains = scope.constant(torch.from_numpy(1 + config.query_scaling_beta * ieee.log(1 + periods)))

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        attention = _ScaledQueryAttention(layer / "self_attn", config, index, rope, gains)
        return PreNormLayer(layer, config, attention, GatedMLP(layer / "mlp", config.mlp, config.hidden_size))

    return Decoder(scope, config, build_layer)


def from_gguf(gguf: Translation) -> None:
    """The text model of any Mistral 3. Only a Ministral 3 scales its queries."""
    keys, rope = gguf.keys, gguf.config["rope_parameters"]
    if strength := keys.number("rope.scaling.yarn_log_multiplier", 0.0, allow_zero=True):
        rope |= {"mscale": 1.0, "mscale_all_dim": strength}
    if beta := keys.number("attention.temperature_scale", 0.0, allow_zero=True):
        period = keys.integer("rope.scaling.original_context_length", keys.integer("context_length"))
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
        describe_llama_like(gguf, "Ministral3ForCausalLM", "ministral3")
    else:
        describe_llama_like(gguf, "MistralForCausalLM", "mistral")
    gguf.config["sliding_window"] = None


MISTRAL = Family(read_mistral, build, ("mistral", "ministral"), _WEIGHTS_MAPPER)
MIXTRAL = Family(read_mixtral, build, ("mixtral",), _WEIGHTS_MAPPER)
MINISTRAL3 = Family(read_ministral3, build, ("ministral3",), _WEIGHTS_MAPPER)
MISTRAL3 = Family(read_mistral3, build, ("mistral3",), _WEIGHTS_MAPPER)
