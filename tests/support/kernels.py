"""What tests of the backends' ops share."""

from dataclasses import fields, replace
from itertools import accumulate

import pytest
import torch

from surefoot.backends.request_table import RequestRows
from surefoot.ops import ReferenceOps
from surefoot.ops.input_batch import NO_REQUEST, InputBatch
from surefoot.ops.lookup import WAYS, ReplyCache
from surefoot.ops.paged_attention import FP8_CODES, FP8_SCALES, KVCache
from surefoot.ops.sampler import Samples
from surefoot.quantization.matrix import pack_in_rows

UNTOUCHED = -77  # Fills outputs beforehand.
WILD_INDEX = 1 << 30  # Fills indices that no op may read.
BATCH_SIZES = (*range(1, 14), 37, 97, 200)

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["float32", "bfloat16", "float16"]
)
every_width = pytest.mark.parametrize("width", [1, 15, 16, 33, 577, 4099])


class _Reference:
    """Gives the reference ops as much of a backend as it takes to run the same test code."""

    ops = ReferenceOps()

    def pack(self, matrix, format):
        return pack_in_rows(matrix, format, torch.device("cpu"))

    def pack_stack(self, matrices, _count, format):
        weights = [self.pack(matrix, format) for matrix in matrices]
        return replace(weights[0], data=torch.stack([weight.data for weight in weights]))

    def kv_cache(self, spec, blocks, block_size, dtype):
        keys, values = torch.zeros(2, blocks, spec.entries(block_size), spec.heads, spec.head_dim, dtype=dtype)
        scales = torch.zeros(*keys.shape[:3], spec.parts, dtype=FP8_SCALES) if dtype == FP8_CODES else None
        return KVCache(keys, values, block_size, spec.tokens_per_entry, scales)

    def synchronize(self):
        pass


REFERENCE = _Reference()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def untouched(*shape, dtype=torch.float32):
    return torch.full(shape, UNTOUCHED, dtype=dtype)


def padded(rows, count=3):
    """Appends rows that spoil any result that reads them."""
    return torch.cat(
        [rows, rows.new_full((count, *rows.shape[1:]), torch.nan if rows.is_floating_point() else WILD_INDEX)]
    )


def fill_with_nan(cache):
    for part in (cache.keys, cache.values) if cache.scales is None else (cache.scales,):
        part[:] = torch.nan


def assert_same_bits(actual, expected):
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[expected.itemsize]
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.contiguous().view(bits), expected.contiguous().view(bits))


def cloned(buffers):
    return replace(buffers, **{field.name: getattr(buffers, field.name).clone() for field in fields(buffers)})


def assert_same_buffers(actual, expected):
    differing = [name for name, tensor in vars(expected).items() if not torch.equal(getattr(actual, name), tensor)]
    assert differing == []


def run_on_rows(backend, issue, inputs, width):
    """Returns the rows that `issue(inputs, out, live)` writes, having checked that it wrote nothing around them."""
    live, inputs = len(inputs), padded(inputs)
    frame = untouched(len(inputs), 1 + width + 16)
    out = frame[:, 1 : 1 + width]
    issue(inputs, out, ints(live))
    backend.synchronize()
    result = out[:live].clone()
    out[:live] = UNTOUCHED
    assert (frame == UNTOUCHED).all()
    return result


def in_place(op):
    """For `run_on_rows`: copies the inputs to the output, and has `op(backend, out, rows, live)` change that."""

    def compute(backend, rows, width=None):
        def issue(inputs, out, live):
            out[: len(rows)] = inputs[: len(rows), : out.shape[1]]
            op(backend, out, inputs, live)

        return run_on_rows(backend, issue, rows, width or rows.shape[1])

    return compute


def linear(backend, rows, weight, bias=None):
    def issue(inputs, out, live):
        backend.ops.linear(inputs, weight, bias, out, live)

    return run_on_rows(backend, issue, rows, weight.outputs)


def assert_batch_invariant(backends, compute, inputs, sizes=BATCH_SIZES):
    """`compute(backend, rows)` gives each row the bits that it has alone, in batches of every tile height."""
    alone = torch.cat([compute(backends[0], row[None]) for row in inputs])
    for backend in backends:
        for size in sizes:
            picks = torch.randint(len(inputs), (size,))
            assert_same_bits(compute(backend, inputs[picks]), alone[picks])


def check_rows(backends, compute, inputs, tolerance, sizes=BATCH_SIZES):
    """Against the reference, and then each row against itself in other batches."""
    torch.testing.assert_close(compute(backends[-1], inputs), compute(REFERENCE, inputs), rtol=0, atol=tolerance)
    assert_batch_invariant(backends, compute, inputs, sizes)


def assert_only_spoilt(found, clean, rows):
    others = [row for row in range(len(clean)) if row not in rows]
    assert found[rows].isnan().flatten(1).any(1).all()
    assert_same_bits(found[others], clean[others])


def step_layout(requests=1, tokens=1, table_rows=1, slabs=1, **given):
    sizes = {
        **dict.fromkeys(("request_rows", "planned_lens", "slot_limits"), requests),
        **dict.fromkeys(("query_starts", "logit_starts"), requests + 1),
        **dict.fromkeys(("token_ids", "positions", "slots"), tokens),
        **dict.fromkeys(("logit_tokens", "logit_requests", "logit_positions"), tokens),
        "computed": table_rows,
        "live_tokens": 1,
        "live_logits": slabs,
    }
    return InputBatch(**{name: torch.zeros(size, dtype=torch.int32) for name, size in sizes.items()} | given)


def attention_step(spans):
    """Lays out pairs of a request row and its positions, with a padding request and padding tokens after them."""
    starts = [0, *accumulate(len(positions) for _, positions in spans)]
    return step_layout(
        request_rows=ints(*(row for row, _ in spans), NO_REQUEST),
        query_starts=ints(*starts, starts[-1]),
        positions=padded(ints(*(position for _, positions in spans for position in positions))),
    )


def request_table(backend, contents, vocab_size, max_len=64, max_blocks=4, num_drafts=3):
    rows = RequestRows(backend, len(contents), max_len, max_blocks, vocab_size, num_drafts)
    for row, row_contents in enumerate(contents):
        rows.write(row, row_contents)
    backend.synchronize()
    return rows.table


def reply_cache(size, buckets=2):
    return ReplyCache(*(torch.zeros(shape, dtype=torch.int32) for shape in (size, size, (buckets, WAYS))))


def blank_samples(rows, columns):
    return Samples(
        untouched(rows, dtype=torch.int32), untouched(rows, columns), untouched(rows, columns, dtype=torch.int32)
    )


def sample_rows(backend, logits, table, requests, positions, columns=0):
    """Returns the samples of the live rows, having checked that those of the padding rows were not written."""
    live, logits = len(logits), padded(logits)
    samples = blank_samples(len(logits), columns)
    backend.ops.sample(logits, table, padded(requests.int()), padded(positions.int()), samples, ints(live))
    backend.synchronize()
    assert_same_buffers(samples[live:], blank_samples(len(logits) - live, columns))
    return samples[:live]


def random_rows(*shape):
    """For two tokens."""
    return torch.randn(2, *shape)
