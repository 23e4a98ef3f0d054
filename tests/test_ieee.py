import math

import numpy as np

from surefoot import ieee

UNIFORM = np.random.default_rng(0).uniform(-1, 1, 5000)


def most_ulps(found, function, values):
    """Against libm, which is itself within one."""
    expected = np.array([function(value) for value in values])
    return (np.abs(found - expected) / np.abs(np.spacing(expected))).max()


def test_exp():
    values = np.concatenate([UNIFORM, UNIFORM * 709])
    assert most_ulps(ieee.exp(values), math.exp, values) <= 2
    assert ieee.exp([-math.inf, -800, 0, 800, math.inf]).tolist() == [0, 0, 1, math.inf, math.inf]
    assert math.isnan(ieee.exp(math.nan))


def test_log():
    values = np.concatenate([1 + UNIFORM, 1 + UNIFORM * 1e-9, np.exp(UNIFORM * 709), [5e-324]])
    assert most_ulps(ieee.log(values), math.log, values) <= 3
    assert ieee.log(1) == 0


def test_cosines_and_sines():
    angles = np.concatenate([UNIFORM * 7, UNIFORM * 4e8])
    np.testing.assert_allclose(ieee.cos_sin(angles), [np.cos(angles), np.sin(angles)], rtol=0, atol=1e-15)
    assert ieee.cos_sin(0) == (1, 0)
