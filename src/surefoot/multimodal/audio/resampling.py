"""Changes the sample rate with a windowed sinc, fitted to the response of soxr's default, which transformers uses.

The samples and the taps are rounded to integers so small that float64 holds every sum of their products exactly. A dot
product then has the same bits in any order, so BLAS may compute it.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from surefoot import ieee
from surefoot.ieee import Floats

# The filter, at the lower of the two rates: its cutoff over the Nyquist frequency, and the samples on each side.
_CUTOFF, _REACH, _KAISER_BETA = 0.956872, 97, 13.04
_BESSEL = [1 / math.factorial(power) / math.factorial(power) for power in range(26)]  # I0(x), in powers of x * x / 4.
_MOST_PHASES = 2048  # For each sample at the lower rate. Other phases lie on a line between two of these.
_SAMPLE_BITS, _TAP_BITS = 24, 26  # The taps' magnitudes add up to less than 8, which makes 53.
_BLOCK = 1 << 20

Samples = NDArray[np.float32]


def resample(pieces: Iterable[Samples], own_rate: int, rate: int) -> Iterator[Samples]:
    """Before and after the pieces there is silence."""
    if own_rate == rate:
        yield from pieces
        return
    up, down = (each // math.gcd(own_rate, rate) for each in (rate, own_rate))
    taps = _taps(up, down)
    side = taps.shape[1] // 2
    # What is held starts with the first sample that output number `made` reads.
    held, count, made = [np.zeros(side - 1, np.float32)], 0, 0
    block = _BLOCK * (4 if up > 1000 else 1)  # Each block pays for each phase, and an odd rate has thousands.
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        if count - made * down // up >= block:
            samples, ready = np.concatenate(held), (count - side) * up // down
            yield _filtered(samples, taps, up, down, range(made, ready))
            held, made = [samples[ready * down // up - made * down // up :]], ready
    samples = np.concatenate([*held, np.zeros(side, np.float32)])
    yield _filtered(samples, taps, up, down, range(made, (2 * count * up + down) // (2 * down)))


@np.errstate(all="ignore")
def _filtered(samples: Samples, taps: Floats, up: int, down: int, outputs: range) -> Samples:
    out = np.empty(len(outputs), np.float32)
    if not outputs:
        return out
    exponent = _SAMPLE_BITS - math.frexp(np.abs(samples).max())[1]
    integers = np.multiply(samples, math.ldexp(1, exponent), dtype=np.float64)
    np.rint(integers, out=integers)
    spans, unit = sliding_window_view(integers, taps.shape[1])[:, None], math.ldexp(1, -exponent - _TAP_BITS)
    # Outputs that lie `up` apart have the same phase.
    for index, output in enumerate(outputs[:up]):
        start, phase = divmod(output * down, up)
        row, between = divmod(phase * (len(taps) - 1), up)
        own = np.rint(taps[row] + (taps[row + 1] - taps[row]) * (between / up)) if between else taps[row]
        read = spans[start - outputs.start * down // up :: down][: len(outputs[index::up])]
        out[index::up] = (read @ own)[:, 0] * unit + 0.0  # The sign of a zero does depend on the order.
    return out


@lru_cache(4)
def _taps(up: int, down: int) -> Floats:
    """[phases + 1, samples read], for outputs that lie from 0 to 1 sample after the last of the first half."""
    slowing = min(1, up / down)
    side, phases = math.ceil(_REACH / slowing), min(up, math.ceil(_MOST_PHASES * slowing))
    times = (np.arange(1 - side, side + 1) - np.arange(phases + 1)[:, None] / phases) * slowing
    inside = 1 - (times / _REACH) * (times / _REACH)
    peak = _KAISER_BETA * _KAISER_BETA / 4
    window = ieee.polynomial(inside * peak, _BESSEL) / ieee.polynomial(np.array([peak]), _BESSEL) * (inside > 0)
    angles = times * (math.pi * _CUTOFF)
    sinc = np.divide(ieee.cos_sin(angles)[1], angles, out=np.ones_like(angles), where=angles != 0)
    taps: Floats = np.rint(sinc * window * (_CUTOFF * slowing * (1 << _TAP_BITS)))
    return taps
