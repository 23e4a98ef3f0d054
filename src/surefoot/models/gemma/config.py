"""Gemma's config.json. Its releases leave many fields out, so the defaults matter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from surefoot.checkpoint.config import Config
from surefoot.layers.attention import AttentionConfig
from surefoot.layers.mlp import MLPConfig
from surefoot.layers.moe import MoEConfig
from surefoot.layers.norm import NormConfig
from surefoot.layers.rope import ProportionalScaling, RopeConfig, read_rope_scaling, read_rope_theta
from surefoot.models.decoder import DecoderConfig
from surefoot.ops.activation import GELU_TANH
from surefoot.ops.moe import Routing

_KINDS = _SLIDING, _FULL = "sliding_attention", "full_attention"
_THETAS = {_SLIDING: 1e4, _FULL: 1e6}
_DEFAULTS = {"hidden_size": 2304, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_DEFAULTS |= {"intermediate_size": 9216, "max_position_embeddings": 131072}
_GEMMA3_DEFAULTS = _DEFAULTS | {"vocab_size": 262208, "num_hidden_layers": 26}
_GEMMA4_DEFAULTS = _DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
_GEMMA4_ROPE = {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_OF_TOWERS = (
    "audio_config",
    "mm_tokens_per_image",
    *(f"{name}_token_index" for name in ("boi", "eoi", "image", "eoa")),
)


@dataclass(frozen=True)
class LayerConfig:
    attention: AttentionConfig
    rope: RopeConfig
    mlp: MLPConfig
    k_eq_v: bool = False  # Whether k_proj makes the values too.
    kv_source: int | None = None  # The earlier layer whose KV cache it reads, if it has none of its own.


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(DecoderConfig):
    layers: tuple[LayerConfig, ...]
    moe: MoEConfig | None = None  # Beside each MLP.
    hidden_size_per_layer_input: int = 0
    vocab_size_per_layer_input: int = 0


def read_gemma3(config: Config) -> GemmaConfig:
    text = config.text_model().with_defaults(_GEMMA3_DEFAULTS).with_nullable("sliding_window", 4096)
    text.refuse("attn_logit_softcapping")  # vLLM applies it, and transformers does not.
    if "text_config" in config:
        text.refuse("final_logit_softcapping")  # Likewise.
    decoder = replace(_read_decoder(config, text), norm_offset=1.0)
    scale = 1 / math.sqrt(text.number("query_pre_attn_scalar", 256))
    ropes, layers = _read_gemma3_ropes(text), []
    for kind in _read_kinds(text.without("_sliding_window_pattern"), text.integer("sliding_window_pattern", 6)):
        attention = _read_attention(text, decoder, kind, scale)
        layers.append(LayerConfig(attention, _read_rope(text, ropes[kind], attention.head_dim), _read_mlp(text)))
    return GemmaConfig(**vars(decoder), layers=tuple(layers))


def read_gemma4_unified(config: Config) -> GemmaConfig:
    """It has neither experts nor per-layer inputs."""
    defaults = _GEMMA4_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}
    return _read_dense_gemma4(config, config.text_model().with_defaults(defaults))


def read_gemma4(config: Config) -> GemmaConfig:
    text = config.text_model().with_defaults(_GEMMA4_DEFAULTS | {"vocab_size_per_layer_input": 262144})
    gemma = _read_dense_gemma4(config, text)
    if text.without("num_experts", "top_k_experts", "moe_intermediate_size").flag("enable_moe_block", False):
        moe = MoEConfig.read(text, range(gemma.num_hidden_layers), Routing(renormalize=True), "top_k_experts")
        gemma = replace(gemma, moe=replace(moe, activation=GELU_TANH))
    if width := text.without("vocab_size_per_layer_input").integer("hidden_size_per_layer_input", 256, minimum=0):
        rows = text.integer("vocab_size_per_layer_input", minimum=gemma.vocab_size)
        gemma = replace(gemma, hidden_size_per_layer_input=width, vocab_size_per_layer_input=rows)
    return gemma


def _read_dense_gemma4(config: Config, text: Config) -> GemmaConfig:
    text.require("use_bidirectional_attention", "vision", False)
    decoder = _read_decoder(config, text)
    return GemmaConfig(**vars(decoder), layers=_read_gemma4_layers(text, decoder))


def _read_decoder(config: Config, text: Config) -> DecoderConfig:
    """Its max_position_embeddings has the scaling of RoPE in it already."""
    text.require("hidden_activation", "gelu_pytorch_tanh")
    return replace(
        DecoderConfig.read(text.without("sliding_window", "layer_types", "tie_word_embeddings"), rope=None),
        tie_word_embeddings=config.without(*_OF_TOWERS).flag("tie_word_embeddings", True),
        final_logit_softcapping=text.number("final_logit_softcapping") if "final_logit_softcapping" in text else None,
    )


def _read_kinds(text: Config, period: int) -> list[str]:
    usual = [_KINDS[(index + 1) % period == 0] for index in range(text.integer("num_hidden_layers"))]
    return text.layer_kinds("layer_types", _KINDS, usual)


def _read_attention(text: Config, decoder: DecoderConfig, kind: str, scale: float) -> AttentionConfig:
    return replace(
        AttentionConfig.read(text, decoder.num_attention_heads, text.integer("head_dim")),
        scale=scale,
        qk_norm=NormConfig(decoder.rms_norm_eps, decoder.norm_offset),
        sliding_window=text.integer("sliding_window") if kind == _SLIDING else None,
    )


def _read_mlp(text: Config, times: int = 1) -> MLPConfig:
    return MLPConfig(times * text.integer("intermediate_size"), activation=GELU_TANH)


def _rope_sections(text: Config, thetas: Mapping[str, float]) -> dict[str, Config]:
    text.require("partial_rotary_factor", 1)
    parameters = text.section("rope_parameters")
    if parameters.fields.keys() - _KINDS:
        raise text.error("rope_parameters", f"but it must have only {' and '.join(_KINDS)}. Fix the file.")
    return {kind: parameters.section(kind).with_defaults({"rope_theta": thetas[kind]}) for kind in _KINDS}


def _read_gemma3_ropes(text: Config) -> dict[str, Config]:
    """Its releases have the older spellings, in which rope_scaling is for the full layers alone."""
    fields = {_SLIDING: "rope_local_base_freq", _FULL: "rope_theta"}
    ropes = _rope_sections(text, {kind: text.number(fields[kind], _THETAS[kind]) for kind in _KINDS})
    if scaling := text.section("rope_scaling"):
        ropes[_FULL] = scaling.with_defaults(full := ropes[_FULL].fields)
        text.section("rope_parameters").section(_FULL).without(*full)
    return ropes


def _read_rope(text: Config, section: Config, head_dim: int) -> RopeConfig:
    theta = read_rope_theta(section)
    if section.raw("rope_type") == "proportional":
        scaling = ProportionalScaling(section.number("factor", 1.0), head_dim)
        rope = RopeConfig(theta, scaling, section.number("partial_rotary_factor", 1.0))
    else:
        section.require("partial_rotary_factor", 1)
        rope = RopeConfig(theta, read_rope_scaling(text, section, text.integer("max_position_embeddings")))
    rope.require_fit(section, head_dim)
    return rope


def _read_gemma4_layers(text: Config, decoder: DecoderConfig) -> tuple[LayerConfig, ...]:
    kinds = [*_read_kinds(text, 6)[:-1], _FULL]  # transformers overrules the file on the last.
    text.refuse("rope_scaling")
    thetas = {kind: text.number("rope_theta", _THETAS[kind]) for kind in _KINDS}
    usual = {kind: {"rope_theta": _THETAS[kind], **_GEMMA4_ROPE.get(kind, {})} for kind in _KINDS}
    ropes = _rope_sections(text.with_defaults({"rope_parameters": usual}), thetas)
    k_eq_v, double_wide = text.flag("attention_k_eq_v", False), text.flag("use_double_wide_mlp", False)
    first_shared = len(kinds) - text.integer("num_kv_shared_layers", 0, minimum=0)
    sources = {kind: index for index, kind in enumerate(kinds) if index < first_shared}
    if sources.keys() != set(kinds):
        raise text.error("num_kv_shared_layers", "which leaves a kind of layer without keys. Use another model.")
    layers = []
    for index, (kind, own) in enumerate(zip(kinds, _read_head_sizes(text, kinds, k_eq_v), strict=True)):
        attention, is_shared = _read_attention(own, decoder, kind, scale=1.0), index >= first_shared
        layers.append(
            LayerConfig(
                attention,
                _read_rope(text, ropes[kind], attention.head_dim),
                _read_mlp(text, 2 if double_wide and is_shared else 1),
                k_eq_v=k_eq_v and kind == _FULL,
                kv_source=sources[kind] if is_shared else None,
            )
        )
        if attention != layers[kinds.index(kind)].attention:
            raise text.error("per_layer_config", "but layers of one kind must be alike. Use another model.")
    return tuple(layers)


def _read_head_sizes(text: Config, kinds: list[str], k_eq_v: bool) -> list[Config]:
    """The config as each layer sees it. Releases give the full layers' sizes, and transformers saves each layer's."""
    full = {"head_dim": text.integer("global_head_dim", 512)}
    if "num_global_key_value_heads" in text and k_eq_v:
        full["num_key_value_heads"] = text.integer("num_global_key_value_heads")
    usual = {str(index): full for index, kind in enumerate(kinds) if kind == _FULL}
    by_layer, configs = text.with_nullable("per_layer_config", usual).section("per_layer_config"), [text] * len(kinds)
    for key in by_layer:
        own = by_layer.section(key)
        if not key.isdecimal() or int(key) >= len(kinds) or own.fields.keys() - {"head_dim", "num_key_value_heads"}:
            problem = "but only a layer's head_dim and num_key_value_heads may differ. Use another model."
            raise text.error("per_layer_config", problem)
        configs[int(key)] = own.with_defaults(text.fields)
    return configs
