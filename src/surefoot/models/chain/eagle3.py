"""EAGLE-3, in the original format, which is also SpecForge's, and in that of speculators."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.keys import refuse_common_options
from surefoot.layers.attention import Attention
from surefoot.layers.linear import GatheredLinear
from surefoot.layers.mlp import GatedMLP
from surefoot.layers.norm import RMSNorm
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.models.chain.model import NormedPair, Wiring, context_of
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.drafters import QWEN3_DEFAULTS, draft_token_ids, own_or, read_aux_layers, read_window
from surefoot.models.llama import LlamaConfig, read_llama_like
from surefoot.models.qwen3 import read_sliding, with_qk_norm

# Each with the model_type of its layers, whatever the config says. The authors' own checkpoints claim to be Llamas.
_ARCHITECTURES = {
    "LlamaForCausalLMEagle3": "llama",
    "Eagle3LlamaForCausalLM": "llama",
    "Eagle3Qwen3ForCausalLM": "qwen3",
    "LlamaForCausalLM": "llama",
}
_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    decoder: LlamaConfig  # The drafter's own layers. Its vocabulary is the target's.
    windows: tuple[int | None, ...]  # One for each layer.
    target_hidden_size: int
    aux_layers: tuple[int, ...]  # Whose outputs it reads; -1 is the embeddings. With none, it reads the final norm's.
    draft_vocab_size: int
    norm_before_residual: bool
    norm_before_fc: bool  # One norm over all the aux hidden states.
    fc_norm: bool  # A norm for each.
    norm_output: bool
    logit_scale: float
    proposed_drafts: int | None  # What its makers suggest.


def is_eagle3(checkpoint: Checkpoint) -> bool:
    """True for the variants that `read_eagle3` refuses too, so that they are refused for the right reason."""
    config = checkpoint.config
    if config.raw("architectures") == ["LlamaForCausalLM"] and config.raw("num_hidden_layers") == 1:
        return "draft_vocab_size" in config or "midlayer.hidden_norm.weight" in checkpoint.headers
    return "eagle3" in str(config.raw("speculators_model_type") or config.raw("architectures")).lower()


def read_eagle3(config: Config, target_layers: int) -> Eagle3Config:
    is_speculators = "speculators_model_type" in config
    layers, kind = _speculators_layers(config) if is_speculators else _original_layers(config)
    refuse_common_options(layers)
    layers = layers.with_defaults(QWEN3_DEFAULTS if kind == "qwen3" else {})
    decoder = read_llama_like(layers.without("sliding_window", "layer_types", "max_window_layers"))
    if kind == "qwen3":
        decoder = with_qk_norm(decoder)
    options = config.section("eagle_config")
    drafter = Eagle3Config(
        decoder=decoder,
        windows=tuple(
            read_window(layers) if each else None for each in read_sliding(layers, decoder.num_hidden_layers)
        ),
        target_hidden_size=config.integer("target_hidden_size", decoder.hidden_size),
        aux_layers=_read_aux_layers(config, target_layers) if options.flag("use_aux_hidden_state", True) else (),
        draft_vocab_size=config.integer("draft_vocab_size", decoder.vocab_size),
        norm_before_residual=config.flag("norm_before_residual", is_speculators),
        norm_before_fc=options.flag("norm_before_fc", config.flag("norm_before_fc", False)),
        fc_norm=config.flag("fc_norm", False),
        norm_output=config.flag("norm_output", False),
        logit_scale=config.number("logit_scale", 1.0),
        proposed_drafts=_read_proposed_drafts(config),
    )
    if drafter.draft_vocab_size > decoder.vocab_size:
        raise config.error(
            "draft_vocab_size", f"but the vocabulary has only {decoder.vocab_size:,} tokens. Fix the file."
        )
    if drafter.norm_before_fc and drafter.fc_norm:
        raise config.error("fc_norm", "and so is norm_before_fc, but a drafter has only one of the two. Fix the file.")
    if not drafter.aux_layers and drafter.target_hidden_size != decoder.hidden_size:
        raise options.error("use_aux_hidden_state", "so nothing projects target_hidden_size. Fix the file.")
    return drafter


def _original_layers(config: Config) -> tuple[Config, str]:
    if config.architecture not in _ARCHITECTURES:
        raise config.error("architectures", f"but an EAGLE-3 must be one of {', '.join(_ARCHITECTURES)}. Use another.")
    return config, _ARCHITECTURES[config.architecture]


def _speculators_layers(config: Config) -> tuple[Config, str]:
    layers = config.section("transformer_layer_config")
    if not layers:
        raise config.error("transformer_layer_config", "so the drafter has no layers. Download the file again.")
    layers.require("model_type", "llama", "qwen3")
    return layers, layers.text("model_type", "llama")


def _read_aux_layers(config: Config, depth: int) -> tuple[int, ...]:
    """At the top level the ids count layers' inputs, as in vLLM. In eagle_config they count outputs, as in SGLang."""
    for section, offset in ((config, 1), (config.section("eagle_config"), 0)):
        if section.raw(_AUX_LAYERS):
            return read_aux_layers(section, _AUX_LAYERS, depth, offset)
    if depth < 3:
        raise config.error(_AUX_LAYERS, f"and a target of {depth} layers has no default for it. Add the field.")
    return tuple(layer - 1 for layer in (2, depth // 2, depth - 3))


def _read_proposed_drafts(config: Config) -> int | None:
    match config.raw("speculators_config"):
        case {"proposal_methods": [{"speculative_tokens": int(count) | float(count)}, *_]} if 1 <= count < math.inf:
            return int(count)
    return None


class FirstLayer:
    """Its attention takes the embeddings, given as `hidden`, beside the hidden states, which are the residual."""

    def __init__(self, scope: Scope, config: Eagle3Config, attention: Attention) -> None:
        decoder = config.decoder
        self.pair = NormedPair(scope, decoder, "input_layernorm", "hidden_norm")
        self.self_attn = attention
        self.post_attention_layernorm = decoder.norm(scope / "post_attention_layernorm")
        self.mlp = GatedMLP(scope / "mlp", decoder.mlp, decoder.hidden_size)
        self._norm_before_residual = config.norm_before_residual

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> Tensor:
        assert hidden is not None
        both = self.pair(hidden, residual, step)
        if self._norm_before_residual:
            step.ops.add(None, both.chunk(2, dim=1)[1], 1, residual, step.live)
        return self.mlp(self.post_attention_layernorm(self.self_attn(both, step), residual, step), step)

    def write_context(self, hidden: Tensor | None, residual: Tensor, step: Step) -> None:
        assert hidden is not None
        self.self_attn.write_context(self.pair(hidden, residual, step), step)


class Fusion:
    """From the aux hidden states to one."""

    def __init__(self, scope: Scope, config: Eagle3Config) -> None:
        count, each, epsilon = len(config.aux_layers), config.target_hidden_size, config.decoder.rms_norm_eps
        names = ["input_norm"] * config.norm_before_fc or [
            f"fc_norm.{index}" for index in range(count * config.fc_norm)
        ]
        self.norms = [RMSNorm(scope / name, count * each // len(names), epsilon) for name in names]
        self.fc = GatheredLinear(scope, count * each, "fc", config.decoder.hidden_size)
        self._normed = scope.scratch("normed", count * each) if names else None

    def __call__(self, aux_hidden_states: Tensor, step: Step) -> Tensor:
        if self._normed is None:
            return self.fc(aux_hidden_states, step)
        normed, parts = step.scratch[self._normed], len(self.norms)
        for norm, inputs, out in zip(
            self.norms, aux_hidden_states.chunk(parts, 1), normed.chunk(parts, 1), strict=True
        ):
            norm(None, inputs, step, out)
        return self.fc(normed, step)


def build_eagle3(scope: Scope, config: Eagle3Config, target: Decoder) -> Wiring:
    decoder, width = config.decoder, config.decoder.hidden_size
    rope = load_rope(scope, decoder.rope, decoder.head_dim)

    def attention(layer: Scope, index: int) -> Attention:
        windowed = replace(decoder.attention, sliding_window=config.windows[index])
        return Attention(layer / "self_attn", windowed, width, rope, inputs=width if index else 2 * width)

    def later_layer(layer: Scope, index: int) -> PreNormLayer:
        return PreNormLayer(layer, decoder, attention(layer, index), GatedMLP(layer / "mlp", decoder.mlp, width))

    first_scope = scope / ("midlayer" if scope.has("midlayer.input_layernorm.weight") else "layers.0")
    first = FirstLayer(first_scope, config, attention(first_scope, 0))
    later = [later_layer(scope / f"layers.{index}", index) for index in range(1, decoder.num_hidden_layers)]
    if not config.aux_layers:
        scope.weights.skip("fc.weight")
    return Wiring(
        source=target.capture_aux_hidden_states(config.aux_layers) if config.aux_layers else target.output,
        fuse=Fusion(scope, config) if config.aux_layers else None,
        join=lambda embeddings, states, _: (embeddings, states),
        layers=[first, *later],
        write_context=context_of(later[-1]) if later else first.write_context,
        norm=decoder.norm(scope / "norm"),
        feeds_back_normed=config.norm_output,
        embeddings=own_or(target.embed_tokens.vocabulary, scope, "embed_tokens", decoder.vocab_size, width),
        head=own_or(target.lm_head.vocabulary, scope, "lm_head", config.draft_vocab_size, width),
        draft_token_ids=draft_token_ids(scope, config.draft_vocab_size, decoder.vocab_size),
        logit_scale=config.logit_scale,
    )
