"""Qwen3-VL's experts as they are released, with their inputs first."""

import pytest

from support.engines import crowd, engine_for, play, reference
from support.families import write_family
from support.families.dense import QWEN3_VL_MOE, transpose_experts
from support.scaled_weights import fp8_config, fp8_style, write_scaled
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.models.loader import ModelSource


@pytest.mark.parametrize("width", [24, 32])  # With 32, gate and up together are square.
def test_transposed_experts_give_the_same_bits(tmp_path, width):
    usual, released = (
        write_family(tmp_path / name, QWEN3_VL_MOE, stacked=True, moe_intermediate_size=width) for name in "ab"
    )
    assert reference(transpose_experts(released), crowd(2)) == reference(usual, crowd(2))


def test_so_do_transposed_experts_in_fp8(tmp_path):
    source, tile = write_family(tmp_path / "source", QWEN3_VL_MOE, stacked=True), (32, 32)
    usual, released = (
        write_scaled(source, tmp_path / name, {r"\.experts\.": fp8_style(tile=tile)}, fp8_config(tile))[0]
        for name in "ab"
    )
    assert ModelSource(Checkpoint.open(str(transpose_experts(released))), "auto").formats.startswith("FP8")
    with engine_for(released, enforce_eager=True) as engine:
        assert play(engine, crowd(2)) == reference(usual, crowd(2))
