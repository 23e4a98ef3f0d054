import math

import numpy as np
import pytest
import soxr

from surefoot.multimodal.audio import resampling

RATE = 16_000
NOISE = np.random.default_rng(0).uniform(-1, 1, 9001).astype(np.float32)


def resampled(samples, rate, pieces=1):
    return np.concatenate(list(resampling.resample(np.array_split(samples, pieces), rate, RATE)))


@pytest.mark.parametrize(("rate", "error"), [(8000, 1.5e-4), (48000, 1e-4), (11025, 1.5e-3), (44100, 1.5e-3)])
def test_white_noise_comes_out_as_from_soxr(rate, error):
    """soxr's own filters differ from one rate to another in the top tenth of the band, and at the ends."""
    found, expected = resampled(NOISE, rate), soxr.resample(NOISE, rate, RATE)
    assert len(found) == len(expected) and (found - expected)[200:-200].std() < error * expected.std()


@pytest.mark.parametrize("rate", [1000, 22050, 44101, 96000])
def test_a_tone_keeps_its_time_and_height_and_one_too_high_is_removed(rate):
    def tone(hertz, rate, seconds):
        return np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)

    lower = min(rate, RATE)
    hertz, seconds = 0.44 * lower, 400 / lower
    samples = tone(hertz, rate, seconds) + tone(8100, rate, seconds) * (rate > RATE)
    errors = resampled(samples.astype(np.float32), rate) - tone(hertz, RATE, seconds)
    assert np.abs(errors[len(errors) // 3 : -len(errors) // 3]).max() < 3e-6


@pytest.mark.parametrize("rate", [11025, 48000])
def test_blocks_join_without_a_seam(rate, monkeypatch):
    whole = resampled(NOISE, rate)
    monkeypatch.setattr(resampling, "_BLOCK", 2000)
    assert np.array_equal(resampled(NOISE, rate, pieces=13), whole)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_no_sum_of_products_is_rounded(rate):
    taps = resampling._taps(*(each // math.gcd(rate, RATE) for each in (RATE, rate)))
    assert np.array_equal(taps, taps.round()) and np.abs(taps).sum(1).max() * 2**resampling._SAMPLE_BITS < 2**53
