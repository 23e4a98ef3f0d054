"""Rotary position embeddings: their settings, in old and new spellings, and the table of cosines and sines."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot import ieee
from surefoot.checkpoint.config import Config
from surefoot.layers.scope import Scope

_ANGLES_AT_ONCE = 8192  # These stay in the processor's cache.


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class ProportionalScaling:
    """A part of a head turns, at the frequencies that it would have if the whole head did."""

    factor: float
    head_dim: int


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_positions: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class RopeFreqs:
    """A divisor for each frequency, which is how GGUF stores Llama 3's scaling."""

    factors: tuple[float, ...]


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float
    all_dim_gain: float = 1.0  # MLA multiplies its scores by the square of this.


@dataclass(frozen=True)
class LongRopeScaling:
    """transformers changes from the short factors to the long ones as a sequence passes `original_positions`.

    A key would then depend on the chunks, drafts and cached prefixes that led to it. So one set serves every request.
    """

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_positions: int
    attention_factor: float
    is_long: bool = False  # `RopeConfig.for_context` decides.


Scaling = LinearScaling | ProportionalScaling | Llama3Scaling | RopeFreqs | YarnScaling | LongRopeScaling


@dataclass(frozen=True)
class RopeConfig:
    theta: float = 10000.0
    scaling: Scaling | None = None
    partial_rotary_factor: float = 1.0

    @classmethod
    def read(cls, config: Config, partial: bool = False) -> "RopeConfig":
        """`partial` is for a family that may rotate only a part of each head."""
        parameters, section = config.section("rope_parameters"), rope_section(config)
        for name, value in section.fields.items():
            if isinstance(value, dict):
                raise section.error(name, "but RoPE that differs by layer is not supported. Use another model.")
        for source in (section, config):
            if source.number("partial_rotary_factor", 1.0) != 1.0 and not partial:
                raise source.error("partial_rotary_factor", "but this family has no partial RoPE. Use another model.")
        theta = read_rope_theta(section, config, parameters)
        holder = next((each for each in (section, parameters) if "partial_rotary_factor" in each), config)
        factor = holder.number("partial_rotary_factor", 1.0) if partial else 1.0
        is_longrope = section.raw(section.spelling("rope_type", "type")) == "longrope"
        read_scaling = _read_longrope if is_longrope else read_rope_scaling
        return cls(theta, read_scaling(config, section, read_trained_positions(config)), factor)

    def require_fit(self, config: Config, head_dim: int) -> None:
        if (width := self.rotary_dim(head_dim)) not in range(2, head_dim + 1, 2):
            problem = f"which leaves no even part of {head_dim} to rotate. Fix the file."
            raise config.error("partial_rotary_factor", problem)
        if isinstance(self.scaling, LongRopeScaling | RopeFreqs):
            section = rope_section(config)
            for name in ("factors",) if isinstance(self.scaling, RopeFreqs) else ("short_factor", "long_factor"):
                if len(section.numbers(name)) != width // 2:
                    raise section.error(name, f"but it must have {width // 2} numbers. Fix the file.")

    def for_context(self, context: int) -> "RopeConfig":
        if not isinstance(self.scaling, LongRopeScaling):
            return self
        return replace(self, scaling=replace(self.scaling, is_long=context > self.scaling.original_positions))

    def rotary_dim(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    def usable_positions(self, trained_positions: int) -> int:
        match self.scaling:
            case LinearScaling(factor):
                return int(trained_positions * factor)
            case YarnScaling(factor, original_positions):
                return int(original_positions * factor)
            case _:
                return trained_positions


def rope_section(config: Config) -> Config:
    """A file with both has had `rope_scaling` added by hand, as model cards advise, so that one wins."""
    return config.section("rope_scaling") or config.section("rope_parameters")


def read_trained_positions(config: Config) -> int:
    return config.integer("max_position_embeddings", 2048)


def read_rope_theta(*sources: Config) -> float:
    """From the first that has it."""
    source, *_ = [each for each in sources if "rope_theta" in each] or sources
    theta = source.number("rope_theta", RopeConfig.theta)
    if theta <= 1:
        raise source.error("rope_theta", "but it must be above 1. Fix the file or download it again.")
    return theta


def read_rope_scaling(
    config: Config, section: Config, trained_positions: int
) -> LinearScaling | Llama3Scaling | RopeFreqs | YarnScaling | None:
    section.refuse("rope_dim")  # These two are vLLM's alone.
    section.refuse("use_fope")
    type_field = "type" if "type" in section and "rope_type" not in section else "rope_type"
    if "factor" in section and type_field not in section:
        raise section.error(type_field, "so it is not known what the factor scales. Add it.")
    original_positions = _read_original_positions(config, section, trained_positions)
    match section.text(type_field, "default"):
        case "default":
            return None
        # Dynamic scaling starts only past max_position_embeddings, where it makes a key depend on how long the sequence
        # was when the key was computed. The context ends before that.
        case "dynamic":
            # With either of these, vLLM scales from the start.
            section.without("factor").refuse("alpha")
            section.require("max_trained_positions", trained_positions)
            return None
        case "linear":
            return LinearScaling(section.number("factor"))
        case "llama3":
            low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
            if high < low:
                raise section.error("high_freq_factor", "which is below low_freq_factor. Fix the file.")
            return Llama3Scaling(section.number("factor"), original_positions, low, high)
        case "rope_freqs":
            return RopeFreqs(section.numbers("factors"))
        case "yarn":
            factor = section.number("factor", trained_positions / original_positions)
            return YarnScaling(
                factor,
                original_positions,
                beta_fast=section.number("beta_fast", 32.0),
                beta_slow=section.number("beta_slow", 1.0),
                truncate=section.flag("truncate", True),
                attention_factor=section.number("attention_factor", _yarn_attention_factor(section, factor)),
                all_dim_gain=_yarn_gain(factor, section.number("mscale_all_dim", 0.0, allow_zero=True)),
            )
        case _:
            raise section.error(
                type_field, "which is not supported. Use a model with default, linear, dynamic, llama3 or yarn RoPE."
            )


def _read_original_positions(config: Config, section: Config, trained_positions: int) -> int:
    original = "original_max_position_embeddings"
    return config.integer(original, section.integer(original, trained_positions))


def _read_longrope(config: Config, section: Config, trained_positions: int) -> LongRopeScaling:
    section.refuse("short_mscale")  # vLLM applies these two, and transformers does not.
    section.refuse("long_mscale")
    original_positions = _read_original_positions(config, section, trained_positions)
    factor = max(section.number("factor", trained_positions / original_positions), 1.0)
    gain = section.number("attention_factor", math.sqrt(1 + _log(factor) / _log(max(original_positions, 2))))
    return LongRopeScaling(section.numbers("short_factor"), section.numbers("long_factor"), original_positions, gain)


def _log(value: float) -> float:
    return float(ieee.log(value))


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * _log(max(factor, 1.0)) * strength


def _yarn_attention_factor(section: Config, factor: float) -> float:
    above = section.number("mscale", 0.0, allow_zero=True)
    below = section.number("mscale_all_dim", 0.0, allow_zero=True)
    return _yarn_gain(factor, above) / _yarn_gain(factor, below) if above and below else _yarn_gain(factor, 1)


def load_rope(scope: Scope, rope: RopeConfig, head_dim: int, beyond: int = 0) -> Tensor:
    """The table on the device, for the model's positions and `beyond` more."""
    key = rope.for_context(scope.positions), rope.rotary_dim(head_dim), scope.positions + beyond
    if key not in scope.rope_tables:
        scope.rope_tables[key] = scope.table(rope_table(*key))
        scope.needs.rope_bytes += scope.rope_tables[key].nbytes
    return scope.rope_tables[key]


def settle_longrope(tables: Mapping[Any, Tensor], context: int) -> LongRopeScaling | None:
    """Gives a model's tables the factors for the context that is served, and returns those. No step may have run.

    Only once a model has loaded is it known whether memory holds the context that it was built for.
    """
    settled = None
    for (built, rotary_dim, positions), table in tables.items():
        if (rope := built.for_context(context)) != built:
            table.copy_(rope_table(rope, rotary_dim, positions))
        if isinstance(rope.scaling, LongRopeScaling):
            settled = rope.scaling
    return settled


def rope_table(rope: RopeConfig, rotary_dim: int, positions: int) -> Tensor:
    """Return float32 [positions, rotary_dim]: a row's cosines, then its sines, times the attention factor.

    Angles are rounded to float32, as they were in training. Their cosines are taken in float64.
    """
    frequencies = _frequencies(rope, rotary_dim).numpy()
    magnitude = rope.scaling.attention_factor if isinstance(rope.scaling, YarnScaling | LongRopeScaling) else 1.0
    table = np.empty((positions, rotary_dim), np.float32)
    rows = max(1, _ANGLES_AT_ONCE // max(1, len(frequencies)))
    for start in range(0, positions, rows):
        stop = min(start + rows, positions)
        angles = np.outer(np.arange(start, stop).astype(np.float32), frequencies)
        table[start:stop] = np.hstack(ieee.cos_sin(angles)) * magnitude
    return torch.from_numpy(table)


def _frequencies(rope: RopeConfig, rotary_dim: int) -> Tensor:
    """Radians per position, [rotary_dim / 2]. In float32 on purpose: position 100,000 magnifies any other rounding."""
    span = rope.scaling.head_dim if isinstance(rope.scaling, ProportionalScaling) else rotary_dim
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(span)
    periods = torch.from_numpy(ieee.exp(exponents.astype(np.float64) * _log(float(np.float32(rope.theta))))).float()
    plain = periods.reciprocal()
    match scaling := rope.scaling:
        case None:
            return plain
        case LinearScaling() | ProportionalScaling():
            return plain / scaling.factor
        case RopeFreqs():
            return plain / torch.tensor(scaling.factors, dtype=torch.float32)
        case Llama3Scaling():
            kept = _llama3_fraction_kept(scaling, plain)
            return (1 - kept) * plain / scaling.factor + kept * plain
        case YarnScaling():
            kept = _yarn_fraction_kept(scaling, rope.theta, rotary_dim)
            return (1 - kept) * (scaling.factor * periods).reciprocal() + kept * plain
        case LongRopeScaling():
            factors = scaling.long_factor if scaling.is_long else scaling.short_factor
            return (torch.tensor(factors, dtype=torch.float32) * periods).reciprocal()


def _llama3_fraction_kept(scaling: Llama3Scaling, frequencies: Tensor) -> Tensor:
    """1 for pairs that turn often within the original context, 0 for those that turn seldom, and a ramp between."""
    turns: Tensor = scaling.original_positions / (2 * math.pi / frequencies)
    if scaling.high_freq_factor == scaling.low_freq_factor:
        return (turns >= scaling.low_freq_factor).float()
    return ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)


def _yarn_fraction_kept(scaling: YarnScaling, theta: float, rotary_dim: int) -> Tensor:
    """The same idea, with a ramp that is linear in the pair's index."""

    def pair_with(turns: float) -> float:
        return rotary_dim * _log(scaling.original_positions / (2 * math.pi * turns)) / (2 * _log(theta))

    first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    pairs = torch.arange(rotary_dim // 2, dtype=torch.float32)
    return 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
