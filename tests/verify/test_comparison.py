import numpy as np
import pytest

from surefoot.verify.url.comparison import compare
from surefoot.verify.url.server import Reply, Token

LOGPROBS = np.array([-1.2345678, -0.000123456, -11.98765], np.float32)
EXACT = LOGPROBS.tolist()


def reply(logprobs=EXACT, texts="abc", ids=(1, 2, 3)):
    return Reply({}, "".join(texts), list(map(Token, ids, texts, logprobs)))


@pytest.mark.parametrize("spell", ["{:.4f}".format, "{:.6g}".format, str])
def test_a_rounding_is_excused_only_between_two_forms(spell):
    rounded = reply([float(spell(each)) for each in LOGPROBS])
    for pair in ((rounded, reply()), (reply(), rounded)):
        across = compare("", 0, *pair, across_forms=True)
        assert across.difference is None and "round" in across.limit
        assert compare("", 0, *pair).difference.kind == "logprobs"


@pytest.mark.parametrize("position", range(3))
def test_the_last_bit_of_one_logprob_is_no_rounding(position):
    changed = LOGPROBS.copy()
    changed[position] = np.nextafter(changed[position], np.float32(0))
    found = compare("", 0, reply(changed.tolist()), reply(), across_forms=True)
    assert (found.difference.position, found.gap) == (position, changed.tolist()[position] - EXACT[position])


def test_a_rounding_does_not_hide_a_fault():
    assert compare("", 0, reply([-1.2346, -0.0001, -11.9]), reply(), across_forms=True).difference


def test_logprobs_after_another_token_are_not_measured():
    found = compare("", 0, reply([EXACT[0], -5, -6], "axc", (1, 9, 3)), reply())
    assert (found.difference.kind, found.difference.position, found.difference.character, found.gap) == (
        "text",
        1,
        1,
        0,
    )


def test_the_same_text_from_other_tokens():
    assert compare("", 0, reply(ids=(1, 9, 3)), reply(), across_forms=True).difference.kind == "tokens"
    merged = reply(EXACT[:2], ["a", "bc"], (1, 3))
    assert compare("", 0, merged, reply()).difference.kind == "tokens"
    across = compare("", 0, merged, reply(), across_forms=True)
    assert across.difference is None and "other tokens" in across.limit


def test_a_reply_that_ends_early():
    found = compare("", 0, reply(EXACT[:2], "ab", (1, 2)), reply()).difference
    assert (found.position, found.token_id, found.reference_token_id, found.reference_text) == (2, None, 3, "c")


def test_a_logprob_that_is_not_a_number_is_not_compared():
    odd = Reply({})
    odd.add({"choices": [{"text": "ab", "logprobs": {"tokens": ["a", "b"], "token_logprobs": [float("nan"), -1]}}]})
    found = compare("", 0, odd, odd)
    assert found.difference is None and "without a logprob" in found.limit
