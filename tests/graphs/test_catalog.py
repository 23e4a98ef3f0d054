import pytest

from surefoot.config.graphs import GraphMode, GraphSettings
from surefoot.graphs.catalog import Catalog, keys_to_capture
from surefoot.graphs.key import Batch, Entry, GraphKey
from surefoot.graphs.limits import StepShapes

CAPTURING_MODES = [mode for mode in GraphMode if mode is not GraphMode.NONE]


def key_of(lens, prefill=()):
    return GraphKey.exact(Batch.of([Entry(row, n, 99, row in prefill, True) for row, n in enumerate(lens)]))


def catalog(mode, decode_len=1, max_num_seqs=20, **settings):
    shapes = StepShapes(100, max_num_seqs, (decode_len,), range(1, decode_len + 1))
    return Catalog(keys_to_capture(mode, GraphSettings(**settings), shapes))


@pytest.mark.parametrize("sizes", [None, (8,), (64,)])
@pytest.mark.parametrize("decode_len", [1, 2, 8])
@pytest.mark.parametrize("mode", CAPTURING_MODES)
def test_equal_totals_never_share_a_graph(mode, decode_len, sizes):
    graphs = catalog(mode, decode_len, sizes=sizes)
    found = [graphs.find(key_of([8 // count] * count)) for count in (1, 2, 4, 8)]
    keys = [key for key in found if key is not None]
    assert len(set(keys)) == len(keys) == (1 if mode is GraphMode.FULL_DECODE_ONLY else 4)


def test_a_prompt_as_long_as_a_verification_is_still_a_prefill():
    assert key_of([4, 4, 4]).query_len == 4
    assert key_of([4, 4, 4], prefill={2}).query_len is None
    assert catalog(GraphMode.FULL_DECODE_ONLY, 4).find(key_of([4, 4, 4], prefill={2})) is None


@pytest.mark.parametrize("decode_len", [1, 3, 8])
def test_by_default_every_step_has_a_graph_within_the_buffers(decode_len):
    graphs = catalog(GraphMode.FULL, decode_len)
    for requests in range(1, 21):
        steps = [GraphKey(tokens, requests, None) for tokens in range(requests, 101)]
        steps += [GraphKey(requests * decode_len, requests, decode_len)] * (requests * decode_len <= 100)
        for step in steps:
            key = graphs.find(step)
            assert step.tokens <= key.tokens <= 100 and step.requests <= key.requests <= 20
            assert key.query_len == step.query_len


def test_capture_sizes_pad_and_bound():
    graphs = catalog(GraphMode.FULL, 3, sizes=(2, 10))
    assert graphs.find(key_of([3, 3])) == GraphKey(12, 4, 3)
    assert graphs.find(key_of([3] * 5)) is None
    assert graphs.find(key_of([2, 1], prefill={0})) == GraphKey(10, 2, None)
    assert catalog(GraphMode.FULL, largest_size=6).find(key_of([1] * 5)) == GraphKey(6, 6, 1)
    assert catalog(GraphMode.FULL, largest_size=6).find(key_of([1] * 7)) is None
