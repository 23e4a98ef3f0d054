"""Valid operands for every op, by the names that the CPU's binding gives them, in the order of the call."""

from support.kernels import ints, request_table, step_layout
from support.operands import (
    adapter_ops,
    attention_ops,
    block_ops,
    expert_ops,
    model_ops,
    request_ops,
    state_ops,
    stream_ops,
    summary_ops,
)
from surefoot.backends.request_table import RowContents, RowOptions


def valid_operands(backend, op):
    """Two tokens of one request, with a vocabulary of 20, a width of 8, and two cache blocks."""
    options = RowOptions(prompt_len=1, max_len=32, min_len=32, num_logprobs=1, repetition_penalty=2.0)
    requests = request_table(backend, [RowContents.of([3, 4], options, {5: 1.0}, [6])], 20, max_len=32, max_blocks=2)
    step = step_layout(tokens=2, planned_lens=ints(2), slot_limits=ints(32), live_tokens=ints(2))
    step.query_starts[1], step.logit_starts[1] = 2, 1
    groups = (
        model_ops,
        attention_ops,
        expert_ops,
        state_ops,
        stream_ops,
        summary_ops,
        adapter_ops,
        request_ops,
        block_ops,
    )
    return next(ops[op] for group in groups if op in (ops := group.operands(backend, requests, step)))
