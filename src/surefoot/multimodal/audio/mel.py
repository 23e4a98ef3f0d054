"""Whisper's log-mel spectrogram. No step of it has threads, so its bits depend on the samples alone."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

SAMPLE_RATE = 16_000
HOP = 160  # Samples from one column to the next.

_SPAN = 400
_COLUMNS_AT_ONCE = 1000
_DYNAMIC_RANGE = 8  # In powers of ten below the clip's peak.
# Slaney's scale is linear up to 1 kHz, and then logarithmic.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)


def log_mel(samples: NDArray[np.float32], columns: int, bins: int) -> NDArray[np.float32]:
    """[columns, bins], for the samples and as much silence after them as makes that many."""
    edge = _SPAN // 2
    padded = np.zeros(edge + columns * HOP + edge, np.float32)
    padded[edge : edge + len(samples)] = samples
    padded[:edge], padded[-edge:] = padded[2 * edge : edge : -1], padded[-edge - 2 : -2 * edge - 2 : -1]
    spans, taper = sliding_window_view(padded, _SPAN)[::HOP][:columns], np.hanning(_SPAN + 1)[:-1]
    features = np.empty((columns, bins), np.float32)
    for first in range(0, columns, _COLUMNS_AT_ONCE):
        spectrum = np.fft.rfft(spans[first : first + _COLUMNS_AT_ONCE] * taper)
        power = spectrum.real**2 + spectrum.imag**2
        energy = np.stack([(power[:, band] * weights).sum(1) for band, weights in _filters(bins)], 1)
        features[first : first + _COLUMNS_AT_ONCE] = np.log10(np.maximum(energy, 1e-10)) / 4 + 1
    np.maximum(features, features.max() - _DYNAMIC_RANGE / 4, out=features)
    return features


@cache
def _filters(bins: int) -> list[tuple[slice, NDArray[np.float64]]]:
    """Triangles of equal area, each with the frequencies under it. As one matmul they would go to BLAS's threads."""
    mels = np.linspace(0, _KNEE_MELS + _MELS_PER_LOG * np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ), bins + 2)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG))
    hertz = np.fft.rfftfreq(_SPAN, 1 / SAMPLE_RATE)
    filters = []
    for low, peak, high in sliding_window_view(corners, 3):
        band = slice(*np.searchsorted(hertz, (low, high)))
        filters.append((band, np.interp(hertz[band], (low, peak, high), (0, 2 / (high - low), 0))))
    return filters
