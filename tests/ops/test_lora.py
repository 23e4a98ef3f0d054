"""Three slots, of which each has other ranks in a stack of four matrices."""

import pytest
import torch

from support.kernels import (
    REFERENCE,
    UNTOUCHED,
    assert_same_bits,
    attention_step,
    ints,
    padded,
    untouched,
)
from surefoot.ops.lora import NO_LORA, LoRARows, LoRAStack

RANKS = ints(5, 0, 1, 2, 3, 3, 3, 3, 0, 6, 0, 1).view(3, 4)
SLOTS = ints(2, NO_LORA, 0, 1, 0)  # Of five requests.
every_kind = pytest.mark.parametrize("kind", ["matrix", "stack", "embedding"])


def operands(kind, dtype, inputs, outputs, rows):
    """Lines past a rank hold NaN, as what an earlier adapter left there must not be read."""
    matrices, parts = (4, 2) if kind == "stack" else (1, 1)
    ranks = RANKS[:, :matrices].contiguous()
    factors = [torch.nn.functional.pad(torch.randn(3 * matrices, 6, n), (0, -n % 16)) for n in (inputs, outputs)]
    for factor in factors:
        factor[torch.arange(6) >= ranks.view(-1, 1)] = torch.nan
    values = None if kind == "embedding" else torch.randn(rows, parts, inputs) / inputs**0.5
    chosen = {"matrix": None, "stack": torch.randint(4, (rows, 2)), "embedding": torch.randint(inputs, (rows, 1))}[kind]
    stack = LoRAStack(*(factor.to(dtype) for factor in factors), ranks)
    chosen, requests = None if chosen is None else chosen.int(), torch.arange(rows).int() % 5
    return stack, (values, chosen, requests, torch.randn(rows, parts, outputs))


def lora(backend, stack, rows, picks=slice(None)):
    values, chosen, requests, out = (None if each is None else padded(each[picks], 1) for each in rows)
    out[-1] = UNTOUCHED
    backend.ops.lora(values, stack, LoRARows(requests, SLOTS), chosen, out, ints(len(out) - 1))
    backend.synchronize()
    assert (out[-1] == UNTOUCHED).all()
    return out[:-1]


@every_kind
@pytest.mark.parametrize(("inputs", "outputs"), [(7, 33), (530, 515)])
def test_lora_matches_the_reference_and_leaves_the_bases_rows_alone(backend, dtype, kind, inputs, outputs):
    stack, rows = operands(kind, dtype, inputs, outputs, 5)
    adapted = lora(backend, stack, rows)
    torch.testing.assert_close(adapted, lora(REFERENCE, stack, rows), rtol=0, atol=1e-5)
    assert_same_bits(adapted[1], rows[-1][1])
    assert not torch.equal(adapted[3], rows[-1][3])


@pytest.mark.parametrize("kind", ["matrix", "stack"])
def test_lora_is_batch_invariant(backends, batch_sizes, kind):
    stack, rows = operands(kind, torch.float16, 45, 19, 5)
    alone = torch.cat([lora(backends[0], stack, rows, [row]) for row in range(5)])
    for backend in backends:
        for size in batch_sizes:
            picks = torch.randint(5, (min(size, 23),))
            assert_same_bits(lora(backend, stack, rows, picks), alone[picks])


def test_each_token_gets_its_request(backend):
    for each in (backend, REFERENCE):
        out = untouched(7, dtype=torch.int32)
        each.ops.token_requests(attention_step([(4, [9]), (1, []), (0, [2, 3, 4])]), out)
        each.synchronize()
        assert out.tolist() == [4, 0, 0, 0, *[UNTOUCHED] * 3]
