"""Attention with a bias by distance, with a window and with sinks, and without RoPE."""

import pytest
import torch
from ops.test_paged_attention import attend, random_requests, rope_cache

from support.kernels import REFERENCE, WILD_INDEX, assert_same_bits, attention_step, run_on_rows
from surefoot.ops.paged_attention import CAUSAL, AttentionMask, KVCacheSpec, RelativeBias


def random_bias(rank, extent, *log_scaling):
    return RelativeBias(None, torch.randn(rank, extent) / rank**0.5, *log_scaling)


def check_unrotated_cache(backend):
    operands = (torch.randn(9, 96), None, torch.arange(9), torch.randperm(99)[:9], KVCacheSpec(2, 24), 16)
    found, expected = (rope_cache(device, *operands, torch.float16) for device in (backend, REFERENCE))
    assert torch.equal(found[0][:9], operands[0])
    for found_part, expected_part in zip(found, expected, strict=True):
        assert_same_bits(found_part, expected_part)


def check_blocks_before_a_window_are_not_read(backend):
    cache = backend.kv_cache(KVCacheSpec(1, 16), 20, 16, torch.float32)
    cache.keys[:], cache.values[:] = torch.randn(2, 20, 16, 1, 16)
    block_table, queries = torch.arange(20, dtype=torch.int32)[None], torch.randn(2, 16)

    def issue(inputs, out, _):
        step = attention_step([(0, range(300, 302))])
        backend.ops.paged_attention(inputs, cache, step, block_table, 0.25, AttentionMask(True, 61), out)

    clean = run_on_rows(backend, issue, queries, 16)
    block_table[0, :15] = WILD_INDEX
    assert_same_bits(run_on_rows(backend, issue, queries, 16), clean)


@pytest.mark.parametrize(
    ("group", "lengths", "window", "rank", "extent", "log_scaling"),
    [(1, [3, 530], None, 16, 300, (100, 0.1)), (3, [270], 37, 5, 37, ()), (8, [40], None, 1, 1, (7, 0.3))],
)
def test_matches_the_reference_and_is_invariant(backends, group, lengths, window, rank, extent, log_scaling):
    requests = random_requests(2, group, 24, lengths, torch.float16)
    terms = {"mask": AttentionMask(True, window), "bias": random_bias(rank, extent, *log_scaling)}
    whole = attend(backends[0], requests, together=False, **terms)
    torch.testing.assert_close(whole, attend(REFERENCE, requests, **terms), rtol=0, atol=1e-5)
    assert_same_bits(attend(backends[1], requests, 48, chunk_sizes=[1, 2, 5, 37, 97], **terms), whole)


def test_the_reference_follows_the_formula_and_is_invariant():
    (request,), bias = random_requests(1, 1, 4, [30], torch.float32), random_bias(4, 7, 10, 0.5)
    distances = torch.arange(30)[:, None] - torch.arange(30)
    by_distance = torch.nn.functional.pad(request.queries @ bias.profiles.flip(1), (0, 23))
    scores = request.queries @ request.keys[:, 0].T / 2 + by_distance.gather(1, distances.clamp(min=0))
    scores *= 1 + 0.5 * (torch.arange(1, 31)[:, None] / 10).clamp(min=1).log()
    whole = attend(REFERENCE, [request], bias=bias)
    torch.testing.assert_close(whole, scores.masked_fill(distances < 0, -torch.inf).softmax(1) @ request.values[:, 0])
    assert_same_bits(attend(REFERENCE, [request], chunk_sizes=[1, 4], bias=bias), whole)


@pytest.mark.parametrize(("lengths", "window"), [([3, 530], None), ([40], 7)])
def test_sinks_match_the_reference_and_are_invariant(backends, lengths, window):
    requests = random_requests(2, 3, 24, lengths, torch.float16)
    terms = {"mask": AttentionMask(True, window), "sinks": torch.tensor([-200, -2, 0, 3, 6, 200.0])}
    whole = attend(backends[0], requests, together=False, **terms)
    torch.testing.assert_close(whole, attend(REFERENCE, requests, **terms), rtol=0, atol=1e-5)
    assert_same_bits(attend(backends[1], requests, 48, chunk_sizes=[1, 2, 5, 37, 97], **terms), whole)


def test_without_a_table_the_cache_is_written_unrotated(backend):
    check_unrotated_cache(backend)


def test_the_blocks_before_a_window_are_not_read(backend):
    check_blocks_before_a_window_are_not_read(backend)


@pytest.mark.parametrize(
    ("states", "profiles", "floor", "message"),
    [
        ((4, 7), (4, 9), 1, r"states must have shape \[4, 8\]"),
        ((4, 8), (4, 0), 1, "profiles must have columns"),
        ((4, 8), (4, 9), 0, "log_floor must be positive"),
    ],
)
def test_a_misshapen_bias_is_refused(cpu, states, profiles, floor, message):
    cache, rows = cpu.kv_cache(KVCacheSpec(1, 8), 1, 16, torch.float32), torch.zeros(4, 16)
    operands = (rows, cache, attention_step([(0, range(1))]), torch.zeros(1, 1, dtype=torch.int32), 1.0, CAUSAL, rows)
    with pytest.raises(ValueError, match=message):
        cpu.ops.paged_attention(*operands, RelativeBias(torch.zeros(states), torch.zeros(profiles), floor))
