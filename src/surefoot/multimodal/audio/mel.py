"""Whisper's log-mel spectrogram. It is built of elementwise operations, so its bits depend on the samples alone."""

import math
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from surefoot import ieee
from surefoot.ieee import Floats

SAMPLE_RATE = 16_000
HOP = 160  # Samples from one column to the next.

_SPAN = 400
_COLUMNS_AT_ONCE = 128  # These stay in the processor's cache.
_LEAST_ENERGY = 1e-10
_DYNAMIC_RANGE = 8  # In powers of ten below the clip's peak.
# Slaney's scale is linear up to 1 kHz, and then logarithmic.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / ieee.log(6.4)
_LN10 = ieee.log(10)

# The real parts and the imaginary. numpy's complex product fuses its operations on some processors.
_Complex = tuple[Floats, Floats]


def log_mel(samples: NDArray[np.float32], columns: int, bins: int) -> NDArray[np.float32]:
    """[columns, bins], for the samples and as much silence after them as makes that many."""
    edge = _SPAN // 2
    padded = np.zeros(edge + columns * HOP + edge, np.float32)
    padded[edge : edge + len(samples)] = samples
    padded[:edge], padded[-edge:] = padded[2 * edge : edge : -1], padded[-edge - 2 : -2 * edge - 2 : -1]
    spans, taper = sliding_window_view(padded, _SPAN)[::HOP][:columns], (1 - _roots(_SPAN)[0]) / 2
    features = np.full((columns, bins), _level(np.zeros(1))[0], np.float32)
    for first in range(0, min(columns, (edge + len(samples)) // HOP + 1), _COLUMNS_AT_ONCE):
        power = _power(np.multiply(spans[first : first + _COLUMNS_AT_ONCE].T, taper, order="C"))
        energy = np.zeros((bins, power.shape[1]))
        for frequencies, weights in zip(*_filters(bins), strict=True):
            energy += power[frequencies] * weights[:, None]
        features[first : first + _COLUMNS_AT_ONCE] = _level(energy).T
    np.maximum(features, features.max() - np.float32(_DYNAMIC_RANGE / 4), out=features)
    return features


def _level(energy: Floats) -> Floats:
    return ieee.log(np.maximum(energy, _LEAST_ENERGY)) / (4 * _LN10) + 1


def _power(spans: Floats) -> Floats:
    """The spectra of [_SPAN, columns], by a transform of half the size, whose imaginary parts are the odd samples."""
    half = _SPAN // 2
    both = _fft((spans[0::2, None], spans[1::2, None]))
    own = np.arange(half + 1)
    (real, mirrored_real), (imag, mirrored_imag) = ((part[own % half, 0], part[-own % half, 0]) for part in both)
    cosines, sines = (part[: half + 1] for part in _roots(_SPAN))
    even, odd = (real + mirrored_real, imag - mirrored_imag), (imag + mirrored_imag, mirrored_real - real)
    real, imag = _add_product(even, odd, (cosines, sines))
    return (real * real + imag * imag) / 4


def _fft(values: _Complex) -> _Complex:
    """Along the first axis of [size, transforms, columns], for a size that has no factors but 2 and 5."""
    size, transforms, columns = values[0].shape
    if size == 1:
        return values
    radix = 2 if size % 2 == 0 else 5
    real, imag = (part.reshape(size // radix, radix * transforms, columns) for part in values)
    real, imag = (part.reshape(size // radix, radix, -1) for part in _fft((real, imag)))
    total, (cosines, sines) = (real[:, 0], imag[:, 0]), _roots(size)
    for residue in range(1, radix):
        turns = (np.arange(size) * residue % size).reshape(radix, -1)
        total = _add_product(total, (real[:, residue], imag[:, residue]), (cosines[turns], sines[turns]))
    return total[0].reshape(size, transforms, columns), total[1].reshape(size, transforms, columns)


def _add_product(total: _Complex, one: _Complex, other: _Complex) -> _Complex:
    real, imag = one[0] * other[0], one[0] * other[1]
    real -= one[1] * other[1]
    imag += one[1] * other[0]
    real += total[0]
    imag += total[1]
    return real, imag


@cache
def _roots(size: int) -> _Complex:
    """Of unity, clockwise, as [size, 1]."""
    return ieee.cos_sin(np.arange(size)[:, None] * (-2 * math.pi / size))


@cache
def _filters(bins: int) -> tuple[NDArray[np.intp], Floats]:
    """Triangles of equal area: the frequencies under each, and their weights, as [the most under any, bins]."""
    top = _KNEE_MELS + _MELS_PER_LOG * ieee.log(SAMPLE_RATE / 2 / _KNEE_HERTZ)
    mels = np.arange(bins + 2) * (top / (bins + 1))
    above_knee = ieee.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)
    low, peak, high, step = corners[:-2], corners[1:-1], corners[2:], SAMPLE_RATE / _SPAN
    frequencies = np.ceil(low / step).astype(np.intp) + np.arange(math.ceil((high - low).max() / step))[:, None]
    hertz = frequencies * step
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return np.minimum(frequencies, _SPAN // 2), np.maximum(heights, 0) * (2 / (high - low))
