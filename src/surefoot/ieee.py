"""exp, log, cosines and sines whose bits are the same on every machine, for whatever reaches an answer.

Those of libm, numpy and torch differ by processor and by release. These use only operations that IEEE 754 defines to
the bit, one numpy call for each, so that no compiler can fuse two. They work in float64. `math.sqrt` needs no stand-in,
but `x ** 0.5` is libm's.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# Each in parts, of which all but the last are so short that their products with a count are exact.
_LN2 = (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33"))
_PI = (float.fromhex("0x1.921fb5p+1"), float.fromhex("0x1.110b46p-25"), float.fromhex("0x1.1a62633145c07p-53"))
_MOST_EXPONENT = 750  # exp of this is infinite, and exp of its negative is zero.

_EXP = [1 / math.factorial(power) for power in range(14)]
_ATANH = [1 / power for power in range(1, 24, 2)]
_COS = [(1, -1)[power // 2 % 2] / math.factorial(power) for power in range(0, 21, 2)]
_SIN = [(1, -1)[power // 2 % 2] / math.factorial(power) for power in range(1, 22, 2)]


def polynomial(x: Floats, coefficients: Sequence[float]) -> Floats:
    """The constant comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    total += coefficients[0]
    return total


@np.errstate(all="ignore")
def exp(values: ArrayLike) -> Floats:
    """Within 2 units in the last place."""
    x = np.clip(np.asarray(values, np.float64), -_MOST_EXPONENT, _MOST_EXPONENT)
    doublings = np.rint(x / _LN2[0])
    rest = x - doublings * _LN2[0] - doublings * _LN2[1]
    result: Floats = np.ldexp(polynomial(rest, _EXP), doublings.astype(np.int32))
    return result


def log(values: ArrayLike) -> Floats:
    """Of positive, finite numbers, within 3 units in the last place."""
    rest, doublings = np.frexp(np.asarray(values, np.float64))
    is_small = rest < math.sqrt(0.5)
    rest, doublings = rest + rest * is_small, doublings - is_small
    ratio = (rest - 1) / (rest + 1)
    result: Floats = doublings * _LN2[0] + (doublings * _LN2[1] + 2 * ratio * polynomial(ratio * ratio, _ATANH))
    return result


def cos_sin(angles: ArrayLike) -> tuple[Floats, Floats]:
    """Within 1e-15, for angles below 4e8."""
    rest = np.array(angles, np.float64)
    half_turns = np.rint(rest * (1 / math.pi))
    for part in _PI:
        rest -= half_turns * part
    signs, square = 1 - 2 * np.abs(half_turns - 2 * np.rint(half_turns * 0.5)), rest * rest
    return polynomial(square, _COS) * signs, polynomial(square, _SIN) * (rest * signs)
