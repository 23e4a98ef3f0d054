"""Reads a block drafter's config.json: the native formats of DFlash, DFlash2 and DSpark, and the speculators format.

All of them name their tensors alike. To open a drafter, call `read_block_drafter` on its config and
`refuse_drafter_side_files` on its checkpoint; neither downloads weights.
"""

from dataclasses import dataclass, replace
from typing import Literal

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.keys import refuse_common_options
from surefoot.errors import CheckpointError
from surefoot.models.decoder import DecoderConfig
from surefoot.models.drafters import QWEN3_DEFAULTS, read_aux_layers, read_window
from surefoot.models.llama import LlamaConfig, read_llama_like
from surefoot.models.qwen3 import read_sliding
from surefoot.ops.paged_attention import AttentionMask

_KINDS = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "Qwen3DSparkModel": "dspark",
    "DSparkDraftModel": "dspark",
}
_SPECULATORS_DEFAULTS: dict[str, dict[str, int]] = {
    "dflash": {},
    "dflash2": {
        "sliding_window_non_causal": True,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
    "dspark": {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True},
}
# For each field, the value at which it changes nothing, and what any other value asks for.
_UNSUPPORTED = {
    "attention_sink_bias": (False, "attention sinks"),
    "add_swa_attention_sink_bias": (False, "attention sinks"),
    "attention_value_scale": (1, "scaled attention values"),
    "is_neox_style": (True, "interleaved RoPE"),
    "use_aux_hidden_state": (True, "no projection of the target's hidden states"),
    "kv_lora_rank": (0, "MLA"),
    "num_experts": (0, "experts"),
    "num_local_experts": (0, "experts"),
    "n_routed_experts": (0, "experts"),
    "shift_label": (False, "Domino's shifted rows"),
    "dspark_draft_topk": (0, "a Markov head over the top logits only"),
}


@dataclass(frozen=True)
class ConvolutionConfig:
    kernel_size: int
    group_size: int


@dataclass(frozen=True)
class SelectorConfig:
    rank: int
    top_k: int


@dataclass(frozen=True, kw_only=True)
class BlockDrafterConfig:
    method: Literal["dflash", "dspark"]  # DFlash2 is a dflash with a convolution and a selector.
    decoder: DecoderConfig  # The drafter's own layers. Its vocabulary is the target's.
    masks: tuple[AttentionMask, ...]  # One for each layer.
    target_hidden_size: int
    num_target_layers: int | None  # None if the config does not say.
    aux_layers: tuple[int, ...]  # The layers of the target whose outputs it reads; -1 is the embeddings.
    block_size: int  # The rows of the draft block that it was trained on.
    mask_token_id: int
    sample_from_anchor: bool  # Whether a row predicts the next token, rather than the one at its own position.
    draft_vocab_size: int  # The rows of its head. If fewer than the vocabulary, the tensor d2t maps them.
    embedding_scale: float = 1.0
    logit_multiplier: float = 1.0
    logit_cap: float | None = None
    convolution: ConvolutionConfig | None = None
    selector: SelectorConfig | None = None
    markov_rank: int = 0
    confidence_head: bool = False
    confidence_with_markov: bool = False

    @property
    def most_drafts(self) -> int:
        return self.block_size - (not self.sample_from_anchor)


def is_block_drafter(config: Config) -> bool:
    """Of a kind that `read_block_drafter` reads."""
    if "speculators_model_type" in config:
        return config.text("speculators_model_type") in _SPECULATORS_DEFAULTS
    if not config.raw("architectures") or config.architecture not in _KINDS:
        return False
    # DeepSeek-V4's drafter, which has sparse attention and experts, goes by the same name as the dense one.
    return config.architecture != "DSparkDraftModel" or config.raw("model_type") == "qwen3"


def read_block_drafter(config: Config, target_layers: int) -> BlockDrafterConfig:
    """`target_layers` places and bounds the aux layers when the config does not give the depth of its target."""
    if "speculators_model_type" in config:
        return _read_speculators(config, target_layers)
    return _read_native(config, target_layers)


def refuse_drafter_side_files(checkpoint: Checkpoint) -> None:
    if checkpoint.files.has("mask_embedding.pt"):
        raise CheckpointError(
            f"{checkpoint.name} keeps its mask token's embedding in mask_embedding.pt, and pickles are never loaded. "
            "Use another drafter."
        )


class _Fields:
    """A drafter's own fields, each of which may be in dflash_config or, failing that, at the top level."""

    def __init__(self, config: Config) -> None:
        self._top = config
        self._options = config.section("dflash_config")

    def holding(self, name: str) -> Config:
        return self._options if name in self._options else self._top

    def __contains__(self, name: str) -> bool:
        return name in self.holding(name)

    def integer(self, name: str, *, minimum: int = 1) -> int:
        return self.holding(name).integer(name, minimum=minimum)

    def number(self, name: str, default: float, *, allow_zero: bool = False) -> float:
        return self.holding(name).number(name, default, allow_zero=allow_zero)

    def flag(self, name: str) -> bool:
        return self.holding(name).flag(name, False)

    def error(self, name: str, problem: str) -> CheckpointError:
        return self.holding(name).error(name, problem)


def _read_native(config: Config, target_layers: int) -> BlockDrafterConfig:
    kind = _KINDS[config.architecture]
    _refuse_unsupported(config, config.section("dflash_config"), config.section("eagle_config"))
    decoder = _read_decoder(config.with_defaults(QWEN3_DEFAULTS))
    if kind == "dspark":
        defaults = {"sample_from_anchor": not config.flag("dspark_bonus_anchor", False), "markov_rank": 0}
    else:
        defaults = {"block_size": 16}
    fields = _Fields(config.with_defaults(defaults))
    fields.holding("projector_type").require("projector_type", kind)
    fields.holding("attention_mode").require("attention_mode", "gqa", "mha")  # Which the numbers of heads say too.
    depth = fields.integer("num_target_layers") if "num_target_layers" in fields else None
    aux_layers = _read_native_aux_layers(fields, decoder.num_hidden_layers, depth or target_layers)
    return _assemble(kind, fields, decoder, _read_native_masks(config, decoder.num_hidden_layers), aux_layers, depth)


def _read_speculators(config: Config, target_layers: int) -> BlockDrafterConfig:
    kind = config.text("speculators_model_type")
    layers = config.section("transformer_layer_config")
    if not layers:
        raise config.error("transformer_layer_config", "so the drafter has no layers. Download the file again.")
    _refuse_unsupported(config, layers)
    # The layers are Qwen3's whatever their type. It only says whose defaults the absent fields take.
    is_qwen3 = layers.text("model_type", "qwen3") == "qwen3"
    decoder = _read_decoder(layers.with_defaults(QWEN3_DEFAULTS if is_qwen3 else {}))
    config = config.with_defaults({"block_size": 8, **_SPECULATORS_DEFAULTS[kind]})
    causal = not config.flag("sliding_window_non_causal", False)
    masks = _read_speculators_masks(layers, decoder.num_hidden_layers, sliding_is_causal=causal)
    aux_layers = read_aux_layers(config, "aux_hidden_state_layer_ids", target_layers, offset=1)
    return _assemble(kind, _Fields(config), decoder, masks, aux_layers, None)


def _refuse_unsupported(*sections: Config) -> None:
    for section in sections:
        refuse_common_options(section.without("is_causal"))
        for name, (neutral, feature) in _UNSUPPORTED.items():
            if name in section and section.raw(name) != neutral:
                raise section.error(name, f"but a drafter with {feature} is not supported. Use another drafter.")


def _read_decoder(layers: Config) -> LlamaConfig:
    """The window belongs to the masks, and Qwen3's MLP has no bias whatever the config says."""
    return read_llama_like(layers.without("sliding_window", "layer_types", "mlp_bias", "max_window_layers"))


def _read_native_aux_layers(fields: _Fields, num_layers: int, depth: int) -> tuple[int, ...]:
    for name, offset in (("eagle_aux_hidden_state_layer_ids", 1), ("target_layer_ids", 0)):
        if name in fields:
            return read_aux_layers(fields.holding(name), name, depth, offset)
    if num_layers == 1:
        return (depth // 2,)
    if depth < 4:
        raise fields.error("target_layer_ids", f"and a target of {depth} layers has no default for it. Add the field.")
    return tuple(round(1 + index * (depth - 4) / (num_layers - 1)) for index in range(num_layers))


def _assemble(
    kind: str,
    fields: _Fields,
    decoder: DecoderConfig,
    masks: tuple[AttentionMask, ...],
    aux_layers: tuple[int, ...],
    depth: int | None,
) -> BlockDrafterConfig:
    sample_from_anchor = fields.flag("sample_from_anchor")
    vocab_size, width = decoder.vocab_size, decoder.hidden_size
    drafter = BlockDrafterConfig(
        method="dspark" if kind == "dspark" else "dflash",
        decoder=decoder,
        masks=masks,
        target_hidden_size=fields.integer("target_hidden_size") if "target_hidden_size" in fields else width,
        num_target_layers=depth,
        aux_layers=aux_layers,
        block_size=fields.integer("block_size", minimum=1 if sample_from_anchor else 2),
        mask_token_id=fields.integer("mask_token_id", minimum=0),
        sample_from_anchor=sample_from_anchor,
        draft_vocab_size=fields.integer("draft_vocab_size") if "draft_vocab_size" in fields else vocab_size,
        embedding_scale=fields.number("input_embedding_scale", 1.0),
        logit_multiplier=fields.number("output_multiplier", fields.number("logit_scale", 1.0)),
        logit_cap=fields.number("final_logit_softcapping", 0.0, allow_zero=True) or None,
    )
    for name, rows in (("mask_token_id", drafter.mask_token_id + 1), ("draft_vocab_size", drafter.draft_vocab_size)):
        if rows > vocab_size:
            raise fields.error(name, f"but the vocabulary has only {vocab_size:,} tokens. Fix the file.")
    if kind == "dflash2":
        drafter = _with_dflash2_parts(drafter, fields)
    elif kind == "dspark":
        drafter = _with_dspark_heads(drafter, fields)
    # vLLM applies this field to the Markov bias too and hides it from the selector; the trainers ignore it.
    if (drafter.selector or drafter.markov_rank) and fields.number("logit_scale", 1.0) != 1.0:
        raise fields.error("logit_scale", "which is not supported with a selector or a Markov head. Remove it.")
    return drafter


def _with_dflash2_parts(drafter: BlockDrafterConfig, fields: _Fields) -> BlockDrafterConfig:
    vocab_size, width = drafter.decoder.vocab_size, drafter.decoder.hidden_size
    convolution = ConvolutionConfig(fields.integer("conv_kernel_size"), fields.integer("conv_group_size"))
    selector = SelectorConfig(fields.integer("selector_rank"), fields.integer("selector_top_k"))
    if width % convolution.group_size:
        raise fields.error("conv_group_size", f"which does not divide hidden_size {width}. Fix the file.")
    if selector.top_k > vocab_size:
        raise fields.error("selector_top_k", f"but the vocabulary has only {vocab_size:,} tokens. Fix the file.")
    if drafter.draft_vocab_size != vocab_size:
        raise fields.error(
            "draft_vocab_size", "but DFlash2's selector needs the whole vocabulary. Use another drafter."
        )
    return replace(drafter, convolution=convolution, selector=selector)


def _with_dspark_heads(drafter: BlockDrafterConfig, fields: _Fields) -> BlockDrafterConfig:
    rank = fields.integer("markov_rank", minimum=0)
    if rank and fields.holding("markov_head_type").text("markov_head_type", "vanilla") != "vanilla":
        raise fields.error("markov_head_type", "but only the vanilla Markov head is supported. Use another drafter.")
    confidence = fields.flag("enable_confidence_head")
    with_markov = confidence and fields.flag("confidence_head_with_markov")
    if with_markov and not rank:
        raise fields.error("confidence_head_with_markov", "but markov_rank is 0. Fix the file.")
    return replace(drafter, markov_rank=rank, confidence_head=confidence, confidence_with_markov=with_markov)


def _read_native_masks(config: Config, num_layers: int) -> tuple[AttentionMask, ...]:
    """Unless the config sets it for all layers, those that layer_types calls sliding are causal, and no others."""
    options = config.section("dflash_config")
    listed = read_sliding(config, num_layers)
    field = options.spelling("causal", "causal_head")
    causal = [config.flag("is_causal", options.flag(field, sliding)) for sliding in listed]
    windowed = [True] * num_layers if options.flag("use_swa", False) and not any(listed) else listed
    window = None
    if any(windowed):
        window = options.integer("swa_window_size") if "swa_window_size" in options else read_window(config)
    return tuple(AttentionMask(causal[index], window if windowed[index] else None) for index in range(num_layers))


def _read_speculators_masks(layers: Config, num_layers: int, *, sliding_is_causal: bool) -> tuple[AttentionMask, ...]:
    """A full layer is never causal in the library that trains these drafters."""
    return tuple(
        AttentionMask(sliding_is_causal, read_window(layers)) if sliding else AttentionMask(False, None)
        for sliding in read_sliding(layers, num_layers)
    )
