"""Attention with a bias, with sinks and without RoPE, on the Triton kernels."""

import pytest
import torch
from ops.test_paged_attention import attend, random_requests
from ops.test_paged_attention_bias import check_blocks_before_a_window_are_not_read, check_unrotated_cache, random_bias

from support.kernels import REFERENCE, assert_same_bits
from support.triton_backends import DTYPES, attention_tolerance
from surefoot.ops.paged_attention import AttentionMask

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    ("dtype", "group", "lengths", "window", "rank", "extent", "log_scaling"),
    [(DTYPES[0], 1, [3, 270], None, 16, 70, (100, 0.1)), (DTYPES[-1], 3, [90], 21, 5, 21, ())],
)
def test_matches_the_reference_and_is_invariant(backend, dtype, group, lengths, window, rank, extent, log_scaling):
    requests = random_requests(1 + (group > 1), group, 24, lengths, dtype)
    terms = {"mask": AttentionMask(True, window), "bias": random_bias(rank, extent, *log_scaling)}
    whole, expected = (attend(device, requests, together=False, **terms) for device in (backend, REFERENCE))
    torch.testing.assert_close(whole, expected, rtol=0, atol=2 * attention_tolerance(dtype))
    backend.kernels.clear()
    assert_same_bits(attend(backend, requests, 48, chunk_sizes=[1, 29, 55], **terms), whole)
    assert ("merge_segments" in backend.kernels) == (max(lengths) > 256)


def test_sinks_match_the_reference_and_are_invariant(backend):
    requests = random_requests(2, 2, 16, [260], DTYPES[0])
    terms = {"mask": AttentionMask(True, 21), "sinks": torch.tensor([-60, 0, 3, 60.0])}
    whole, expected = (attend(device, requests, **terms) for device in (backend, REFERENCE))
    torch.testing.assert_close(whole, expected, rtol=0, atol=attention_tolerance(DTYPES[0]))
    assert "merge_segments" not in backend.kernels
    assert_same_bits(attend(backend, requests, chunk_sizes=[64], **terms), whole)
    assert "merge_segments" in backend.kernels


def test_without_a_table_the_cache_is_written_unrotated(backend):
    check_unrotated_cache(backend)


def test_the_blocks_before_a_window_are_not_read(backend):
    check_blocks_before_a_window_are_not_read(backend)
