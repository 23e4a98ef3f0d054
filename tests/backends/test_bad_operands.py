"""The binding refuses what it can see when an op is issued; a kernel checks the indices that it reads as it runs."""

import re
from dataclasses import is_dataclass, replace

import pytest
import torch

from support.kernels import WILD_INDEX, blank_samples, ints, request_table, step_layout
from surefoot.backends.buffers import PagedCacheSpec
from surefoot.backends.interface import Ops
from surefoot.backends.request_rows import RowContents, RowOptions

OPS = [name for name in vars(Ops) if not name.startswith("_")]


def valid_operands(backend, op):
    """Two tokens of one request, with a vocabulary of 20, a width of 8, and two cache blocks."""

    def rows(width):
        return torch.randn(2, width)

    options = RowOptions(prompt_len=1, max_len=32, min_len=32, num_logprobs=1, repetition_penalty=2.0)
    requests = request_table(backend, [RowContents.of([3, 4], options, {5: 1.0}, [6])], 20, max_len=32, max_blocks=2)
    step = step_layout(tokens=2, planned_lens=ints(2), slot_limits=ints(32), live_tokens=ints(2))
    step.query_starts[1], step.logit_starts[1] = 2, 1
    weight = backend.pack(torch.randn(20, 8), torch.bfloat16)
    cache = backend.paged_cache(PagedCacheSpec(2, 8), 2, 16, torch.bfloat16)
    live, state = ints(2), {"requests": requests, "step": step}
    outcomes = torch.zeros(1, 4, dtype=torch.int32)
    return {
        "embed": {"token_ids": ints(0, 19), "weight": weight, "out": rows(8), "live": live},
        "linear": {"input": rows(8), "weight": weight, "bias": torch.randn(20), "out": rows(20), "live": live},
        "add_norm": {
            "hidden": rows(8),
            "residual": rows(8),
            "weight": torch.randn(8),
            "epsilon": 1e-5,
            "out": rows(8),
            "live": live,
        },
        "gated_silu": {"gate_up": rows(16), "out": rows(8), "live": live},
        "gather": {"source": rows(8), "indices": ints(1, 0), "out": rows(8), "live": live},
        "rope_cache": {"qkv": rows(48), "rope_table": rows(8), "cache": cache, "step": step},
        "attention": {
            "queries": rows(16),
            "cache": cache,
            "step": step,
            "block_table": requests.block_table,
            "scale": 1.0,
            "out": rows(16),
        },
        "sample": {
            "logits": rows(20),
            "requests": requests,
            "logit_requests": ints(0, 0),
            "logit_positions": ints(2, 2),
            "samples": blank_samples(2, 3),
            "live": live,
        },
        "prepare": state | {"block_size": 16, "slab_rows": 2, "verify": False},
        "accept": state | {"sampled": ints(1, 1), "outcomes": outcomes},
        "append_draft": state | {"sampled": ints(1, 1)},
        "ngram": {"requests": requests, "request_rows": ints(0), "shortest": 1, "longest": 2, "num_drafts": 1},
    }[op]


def issue(backend, op, path=None, spoil=None):
    """`path` names the operand to spoil, or after a dot one of its fields."""
    operands = valid_operands(backend, op)
    if path:
        name, _, field = path.partition(".")
        operand = operands[name]
        operands[name] = replace(operand, **{field: spoil(getattr(operand, field))}) if field else spoil(operand)
    getattr(backend.ops, op)(*operands.values())


def strided(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def narrower(tensor):
    return tensor[..., :-1]


def shorter(tensor):
    return tensor[:-1]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [(torch.Tensor.double, "must be (float|int)32"), (lambda tensor: tensor[None], "must have shape")],
    ids=["dtype", "rank"],
)
def test_every_tensor_is_checked(cpu, op, spoil, complaint):
    operands = valid_operands(cpu, op)
    paths = [name for name, operand in operands.items() if isinstance(operand, torch.Tensor)]
    if op == "prepare":
        paths = [f"{name}.{field}" for name, group in operands.items() if is_dataclass(group) for field in vars(group)]
    for path in paths:
        with pytest.raises(ValueError, match=f"^{op}: {path.split('.')[-1]} {complaint}"):
            issue(cpu, op, path, spoil)


@pytest.mark.parametrize(
    ("op", "path", "spoil", "message"),
    [
        ("embed", "out", shorter, "out must have shape [2, 8], not [1, 8]"),
        ("embed", "live", shorter, "live must have shape [1], not [0]"),
        ("linear", "input", narrower, "input must have shape [any, 8], not [2, 7]"),
        ("linear", "input", strided, "input must have contiguous rows"),
        ("linear", "out", narrower, "out must have shape [2, 20]"),
        ("linear", "bias", shorter, "bias must have shape [20]"),
        ("linear", "bias", strided, "bias must have strides [1]"),
        ("linear", "weight.data", shorter, "weight must have shape [4, 4, 32]"),
        ("linear", "weight.data", strided, "weight must have strides"),
        ("linear", "weight.data", torch.Tensor.double, "weight must be float32, bfloat16 or float16"),
        ("linear", "weight.outputs", lambda _: 65, "weight must have shape [8, 4, 32]"),
        ("linear", "weight.inputs", lambda _: 0, "weight must not be empty"),
        ("add_norm", "hidden", shorter, "hidden must have shape [2, 8]"),
        ("add_norm", "weight", shorter, "weight must have shape [8]"),
        ("add_norm", "out", narrower, "out must have shape [2, 8]"),
        ("gated_silu", "gate_up", narrower, "gate_up must have shape [2, 16]"),
        ("gated_silu", "out", lambda out: out[:, :0], "out must have columns"),
        ("gather", "out", shorter, "out must have shape [2, 8]"),
        ("rope_cache", "qkv", narrower, "qkv must hold whole heads"),
        ("rope_cache", "qkv", lambda qkv: qkv[:, :24], "qkv must hold whole heads"),
        ("rope_cache", "rope_table", narrower, "rope_table must have shape [any, 8]"),
        ("rope_cache", "step.slots", shorter, "slots must have shape [2]"),
        ("rope_cache", "cache.keys", torch.Tensor.contiguous, "keys must have strides"),
        ("rope_cache", "cache.keys", lambda keys: keys[:, :8], "keys must have blocks of a multiple of 16 tokens"),
        ("attention", "cache.values", torch.Tensor.contiguous, "values must have strides"),
        ("attention", "cache.values", torch.Tensor.half, "values must have the dtype of the keys"),
        ("attention", "cache.values", shorter, "values must have shape [2, 16, 2, 8]"),
        ("attention", "queries", lambda queries: queries[:, :8], "queries must have a whole number of heads"),
        ("attention", "step.query_starts", shorter, "query_starts must have shape [2]"),
        ("attention", "step.positions", shorter, "positions must have shape [2]"),
        ("attention", "out", shorter, "out must have shape [2, 16]"),
        ("sample", "logit_positions", shorter, "logit_positions must have shape [2]"),
        ("sample", "samples.token_ids", shorter, "token_ids must have shape [2]"),
        ("sample", "samples.logprob_ids", narrower, "logprob_ids must have shape [2, 3]"),
        ("sample", "requests.bias_values", narrower, "bias_values must have shape"),
        ("prepare", "step.computed", shorter, "computed must have shape [1]"),
        ("prepare", "block_size", lambda _: 0, "block_size and slab_rows must be positive"),
        ("accept", "outcomes", narrower, "outcomes must have shape [1, 4]"),
        ("ngram", "shortest", lambda _: 3, "the lengths must be positive and in order"),
    ],
)
def test_a_misfit_is_refused_by_name(cpu, op, path, spoil, message):
    with pytest.raises(ValueError, match=re.escape(f"{op}: {message}")):
        issue(cpu, op, path, spoil)


def test_linear_refuses_to_write_over_its_input(cpu):
    rows = torch.randn(2, 8)
    with pytest.raises(ValueError, match="linear: out must not be the input"):
        cpu.ops.linear(rows, cpu.pack(torch.eye(8), torch.float32), None, rows, ints(2))


@pytest.mark.parametrize(
    ("op", "path", "values", "what"),
    [
        *(
            (op, "live", [-1, 3], "live row count")
            for op in ("embed", "linear", "add_norm", "gated_silu", "gather", "sample")
        ),
        ("embed", "token_ids", [-1, 20], "token id"),
        ("gather", "indices", [-1, 2], "gathered row"),
        ("rope_cache", "step.live_tokens", [-1, 3], "live row count"),
        ("rope_cache", "step.positions", [-1, 2], "position"),
        ("rope_cache", "step.slots", [32], "cache block"),
        ("attention", "block_table", [-1, 2], "cache block"),
        ("attention", "step.positions", [-1, 32], "position"),
        ("attention", "step.request_rows", [-1, 1], "request row"),
        ("attention", "step.query_starts", [-1, 3], "query end"),
        ("sample", "logit_requests", [-1, 1], "request row"),
        ("sample", "logit_positions", [-1, 33], "sampled position"),
        ("sample", "requests.tokens", [-1, 20], "token id"),
        ("sample", "requests.bias_ids", [-1, 20], "token id"),
        ("sample", "requests.stop_ids", [-1, 20], "token id"),
        ("sample", "requests.num_biases", [-1, 1025], "number of biases"),
        ("sample", "requests.num_stops", [-1, 1025], "number of stop ids"),
        ("sample", "requests.num_logprobs", [3], "number of logprobs"),
        ("prepare", "step.request_rows", [1], "request row"),
        ("prepare", "step.computed", [-1, -100], "(position|request's block)"),
        ("accept", "step.request_rows", [1], "request row"),
        ("accept", "requests.num_tokens", [-1, 32], "position"),
        ("append_draft", "requests.num_drafts", [-3, 30], "position"),
        ("ngram", "request_rows", [1], "request row"),
        ("ngram", "requests.num_tokens", [-1, 33], "request's length"),
    ],
)
def test_an_index_out_of_range_is_an_error_that_the_stream_survives(backend, op, path, values, what):
    for value in [*values, *([WILD_INDEX] if values[-1] > 0 else [])]:
        issue(backend, op, path, lambda tensor, value=value: torch.full_like(tensor, value))
        with pytest.raises(RuntimeError, match=rf"the {what} -?\d+ is outside 0\.\."):
            backend.synchronize()
        backend.drain()
        issue(backend, op)
        backend.synchronize()
