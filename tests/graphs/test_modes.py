"""The resolver over its whole input space."""

import itertools

import pytest

from surefoot.config.graphs import GraphMode, StepPath
from surefoot.graphs.modes import resolve_mode
from surefoot.ops.needs import CaptureSupport, Support

QUERY_LENS = {
    (1,): Support.SINGLE_TOKEN_DECODE,
    (2,): Support.UNIFORM_BATCH,
    (8,): Support.UNIFORM_BATCH,
    (1, 2): Support.ALWAYS,
    (1, 2, 3, 4): Support.ALWAYS,
}
INPUTS = list(itertools.product(GraphMode, (False, True), Support, QUERY_LENS))


def resolve(requested, enforce_eager, level, lens):
    return resolve_mode(requested, enforce_eager, CaptureSupport(level, "some attention"), lens)


def test_no_input_captures_attention_that_cannot_be():
    for requested, enforce_eager, level, lens in INPUTS:
        mode = resolve(requested, enforce_eager, level, lens).mode
        assert mode.mixed_path is not StepPath.FULL or level is Support.ALWAYS
        assert mode.decode_path is not StepPath.FULL or level >= QUERY_LENS[lens]


def test_every_change_and_every_eager_mode_has_a_reason():
    for inputs in INPUTS:
        resolution = resolve(*inputs)
        assert bool(resolution.reasons) == (resolution.mode is not inputs[0] or resolution.mode is GraphMode.NONE)


def test_graphs_are_given_up_only_on_request_and_whole_ones_only_when_they_must_be():
    for requested, enforce_eager, level, lens in INPUTS:
        mode = resolve(requested, enforce_eager, level, lens).mode
        assert (mode is GraphMode.NONE) == (enforce_eager or requested is GraphMode.NONE)
        if not enforce_eager and level >= QUERY_LENS[lens]:
            assert mode.decode_path is requested.decode_path
        if not enforce_eager and level is Support.ALWAYS:
            assert mode is requested


@pytest.mark.parametrize(
    ("level", "lens", "reason"),
    [
        (Support.NEVER, (1,), "at all, so FULL became PIECEWISE"),
        (Support.SINGLE_TOKEN_DECODE, (1,), "in mixed steps, so FULL became FULL_AND_PIECEWISE"),
        (Support.SINGLE_TOKEN_DECODE, (8,), "in decode steps of 8 tokens a request, so FULL became PIECEWISE"),
        (Support.UNIFORM_BATCH, (1, 2), "in decode steps whose requests have 1 to 2 tokens, so FULL became PIECEWISE"),
    ],
)
def test_a_reason_names_the_layer_and_both_modes(level, lens, reason):
    assert resolve(GraphMode.FULL, False, level, lens).reasons == (f"some attention cannot be captured {reason}",)
