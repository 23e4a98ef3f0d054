"""The table of cosines and sines that rotary position embeddings read."""

import math

import numpy as np
import torch
from torch import Tensor

from surefoot.checkpoint.configs.rope import LinearScaling, Llama3Scaling, RopeConfig, YarnScaling
from surefoot.layers.scope import Scope

_ROWS_AT_ONCE = 4096  # bounds the float64 scratch


def load_rope(scope: Scope, rope: RopeConfig, head_dim: int, beyond: int = 0) -> Tensor:
    """The table on the device, for the model's positions and `beyond` more."""
    table = scope.constant(rope_table(rope, head_dim, scope.positions + beyond))
    scope.needs.rope_bytes += table.nbytes
    return table


def rope_table(rope: RopeConfig, head_dim: int, positions: int) -> Tensor:
    """Return float32 [positions, head_dim]: a row's cosines, then its sines, times the attention factor.

    Angles are rounded to float32, as they were in training. Their cosines are taken in float64 by numpy, because the
    last bit of torch's depends on where an element falls among vectors and threads.
    """
    frequencies = _frequencies(rope, head_dim).numpy()
    magnitude = rope.scaling.attention_factor if isinstance(rope.scaling, YarnScaling) else 1.0
    table = np.empty((positions, head_dim), np.float32)
    for start in range(0, positions, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, positions)
        angles = np.outer(np.arange(start, stop).astype(np.float32), frequencies).astype(np.float64)
        table[start:stop] = np.hstack([np.cos(angles), np.sin(angles)]) * magnitude
    return torch.from_numpy(table)


def _frequencies(rope: RopeConfig, head_dim: int) -> Tensor:
    """Radians per position, [head_dim / 2]. In float32 on purpose: position 100,000 magnifies any other rounding."""
    periods: Tensor = rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    plain = periods.reciprocal()
    match scaling := rope.scaling:
        case None:
            return plain
        case LinearScaling():
            return plain / scaling.factor
        case Llama3Scaling():
            kept = _llama3_share_kept(scaling, plain)
            return (1 - kept) * plain / scaling.factor + kept * plain
        case YarnScaling():
            kept = _yarn_share_kept(scaling, rope.theta, head_dim)
            return (1 - kept) * (scaling.factor * periods).reciprocal() + kept * plain


def _llama3_share_kept(scaling: Llama3Scaling, frequencies: Tensor) -> Tensor:
    """1 for pairs that turn often within the original context, 0 for those that turn seldom, and a ramp between."""
    turns: Tensor = scaling.original_positions / (2 * math.pi / frequencies)
    if scaling.high_freq_factor == scaling.low_freq_factor:
        return (turns >= scaling.low_freq_factor).float()
    return ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)


def _yarn_share_kept(scaling: YarnScaling, theta: float, head_dim: int) -> Tensor:
    """The same idea, with a ramp that is linear in the pair's index."""

    def pair_with(turns: float) -> float:
        return head_dim * math.log(scaling.original_positions / (2 * math.pi * turns)) / (2 * math.log(theta))

    first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    pairs = torch.arange(head_dim // 2, dtype=torch.float32)
    return 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
