"""A GPU cannot raise an error and go on, so an index out of range makes NaN of its own row and touches nothing else."""

import pytest
import torch
from ops.test_gemm import grouped_gemm
from ops.test_linear_attention import SMALL_LAYERS, in_chunks, play
from ops.test_mla import MLARequests, mla_rope_cache

from support.kernels import WILD_INDEX, assert_only_spoilt, assert_same_bits, ints
from surefoot.ops.input_batch import NO_SLOT
from surefoot.quantization.weight import FLOAT32

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(("rows", "inputs"), [(3, 1100), (70, 8)], ids=["few", "many"])
def test_a_wild_matrix(backend, rows, inputs):
    stack, inputs = backend.pack_stack(torch.randn(3, 8, inputs), 3, FLOAT32), torch.randn(rows, 1, inputs)
    chosen = torch.randint(3, (rows, 2), dtype=torch.int32)
    clean = grouped_gemm(backend, inputs, stack, chosen)
    chosen[0], chosen[2, 1] = ints(3, -2), WILD_INDEX
    assert_only_spoilt(grouped_gemm(backend, inputs, stack, chosen).flatten(0, 1), clean.flatten(0, 1), [0, 1, 5])


def test_choices_of_one_row_may_share_their_matrix(backend):
    stack, inputs = backend.pack_stack(torch.randn(3, 8, 8), 3, FLOAT32), torch.randn(2, 2, 8)
    chosen = ints(2, 0)[:, None]
    assert_same_bits(*(grouped_gemm(backend, inputs, stack, each) for each in (chosen, chosen.repeat(1, 2))))


def test_a_wild_position_or_slot_of_a_rotation(backend):
    rows, table = torch.randn(3, 20), torch.randn(9, 4)

    def rotate(positions, slots):
        return mla_rope_cache(backend, rows, table, positions, slots, 1, True, torch.float32)

    clean, clean_cache = rotate(ints(1, 2, 3), ints(NO_SLOT, 5, NO_SLOT))
    found, cache = rotate(ints(-1, 2, WILD_INDEX), ints(32, 5, WILD_INDEX))
    assert_only_spoilt(found, clean, [0, 2])
    assert_same_bits(cache, clean_cache)


@pytest.mark.parametrize("wild", [-2, WILD_INDEX])
@pytest.mark.parametrize(("name", "spoilt"), [("block", [0, 1]), ("request_rows", [0, 1]), ("positions", [0])])
def test_a_wild_index_of_attention(backend, name, spoilt, wild):
    def spoil(step, block_table):
        (block_table if name == "block" else getattr(step, name))[0] = wild

    requests = MLARequests(2, 8, 4, [2, 1], torch.float32)
    clean = requests.attend(backend, requests.spans)
    assert_only_spoilt(requests.attend(backend, requests.spans, spoil=spoil), clean, spoilt)


@pytest.mark.parametrize(("kind", "name"), [("conv", "row"), ("decay per head", "row"), ("decay per head", "mark")])
def test_a_wild_row_or_mark_of_a_state(backend, kind, name):
    def spoil(step, state):
        if name == "row":
            step.request_rows[step.request_rows == 1] = WILD_INDEX
        else:
            state.marks.settled[1] = WILD_INDEX

    layer = SMALL_LAYERS[kind]()
    scripts = [in_chunks(rows, 1) for rows in torch.randn(2, 1, layer.inputs)]
    found, slots = play(backend, layer, scripts, drafts=1, spoil=spoil)
    assert_only_spoilt(found, play(backend, layer, scripts, drafts=1)[0], [0])
    assert slots[1].isnan().all()
