"""The binding refuses what it can see when an op is issued; a kernel checks the indices that it reads as it runs."""

import re
from dataclasses import is_dataclass, replace
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch

from support.kernels import WILD_INDEX
from support.operands import valid_operands
from surefoot.ops import OP_NAMES, Ops
from surefoot.ops.activation import ActFn
from surefoot.ops.moe import ScoringFunc
from surefoot.quantization.weight import FLOAT16

# The groups of tensors whose every field the op reads.
WHOLE_GROUPS = {
    "prepare_inputs": ["requests", "step"],
    "prepare_chain": ["target", "links"],
    "prepare_draft_blocks": ["blocks", "blocks.cursors"],
    "extend_drafts": ["cursors"],
    "mark_state": ["marks"],
    "gated_delta_rule": ["gates", "state.marks"],
    "hyper_gates": ["gates"],
    "compress_kv": ["pooling"],
    "sparse_attention": ["window", "compressed"],
}


def spoilt(operand, fields, spoil):
    if not fields:
        return spoil(operand)
    changed = {fields[0]: spoilt(getattr(operand, fields[0]), fields[1:], spoil)}
    return replace(operand, **changed) if is_dataclass(operand) else operand._replace(**changed)


def issue(backend, op, path=None, spoil=None):
    """`path` names the operand to spoil, or after dots one of its fields."""
    operands = valid_operands(backend, op)
    if path:
        name, *fields = path.split(".")
        operands[name] = spoilt(operands[name], fields, spoil)
    getattr(backend.ops, op)(*operands.values())


def strided(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def narrower(tensor):
    return tensor[..., :-1]


def shorter(tensor):
    return tensor[:-1]


@pytest.mark.parametrize("op", OP_NAMES)
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [(torch.Tensor.double, "must be (float|int)32"), (lambda tensor: tensor[None], "must have shape")],
    ids=["dtype", "rank"],
)
def test_every_tensor_is_checked(cpu, op, spoil, complaint):
    operands = valid_operands(cpu, op)
    paths = [name for name, operand in operands.items() if isinstance(operand, torch.Tensor)]
    for path in WHOLE_GROUPS.get(op, []):
        group = attrgetter(path)(SimpleNamespace(**operands))
        fields = vars(group) if is_dataclass(group) else group._asdict()
        paths += [f"{path}.{name}" for name, field in fields.items() if isinstance(field, torch.Tensor)]
    assert paths
    for path in paths:
        with pytest.raises(ValueError, match=f"^{op}: {path.split('.')[-1]} {complaint}"):
            issue(cpu, op, path, spoil)


@pytest.mark.parametrize(
    ("op", "path", "spoil", "message"),
    [
        ("embed", "out", shorter, "out must have shape [2, 8], not [1, 8]"),
        ("embed", "live", shorter, "live must have shape [1], not [0]"),
        ("linear", "inputs", narrower, "inputs must have shape [any, 8], not [2, 7]"),
        ("linear", "inputs", strided, "inputs must have contiguous rows"),
        ("linear", "out", narrower, "out must have shape [2, 20]"),
        ("linear", "bias", shorter, "bias must have shape [20]"),
        ("linear", "bias", strided, "bias must have strides [1]"),
        ("linear", "weight.data", shorter, "weight must have shape [4, 4, 32]"),
        ("linear", "weight.data", strided, "weight must have strides"),
        ("linear", "weight.data", torch.Tensor.double, "weight must have the dtype of its format"),
        ("linear", "weight.outputs", lambda _: 65, "weight must have shape [8, 4, 32]"),
        ("linear", "weight.inputs", lambda _: 0, "weight must not be empty"),
        ("fused_add_rms_norm", "hidden", shorter, "hidden must have shape [2, 8]"),
        ("fused_add_rms_norm", "weight", shorter, "weight must have shape [8]"),
        ("fused_add_rms_norm", "out", narrower, "out must have shape [2, 8]"),
        ("act_and_mul", "gate_up", narrower, "gate_up must have shape [2, 16]"),
        ("act_and_mul", "out", lambda out: out[:, :0], "out must have columns"),
        ("act_and_mul", "activation.function", lambda _: len(ActFn), "function must be one that the kernels know"),
        ("gather", "out", shorter, "out must have shape [2, 8]"),
        ("rope_cache", "qkv", narrower, "qkv must hold whole heads"),
        ("rope_cache", "qkv", lambda qkv: qkv[:, :24], "qkv must hold whole heads"),
        ("rope_cache", "rope_table", narrower, "rope_table must have an even width"),
        ("rope_cache", "rope_table", lambda table: table.repeat(1, 2), "rope_table must have an even width, at most"),
        ("rope_cache", "step.slots", shorter, "slots must have shape [2]"),
        ("rope_cache", "cache.keys", torch.Tensor.contiguous, "keys must have strides"),
        ("rope_cache", "cache.keys", lambda keys: keys[:, :8], "keys must have blocks of a multiple of 16 tokens"),
        ("paged_attention", "cache.values", torch.Tensor.contiguous, "values must have strides"),
        ("paged_attention", "cache.values", torch.Tensor.half, "values must have the dtype of the keys"),
        ("paged_attention", "cache.values", shorter, "values must have shape [2, 16, 2, 8]"),
        ("paged_attention", "queries", lambda queries: queries[:, :8], "queries must have a whole number of heads"),
        ("paged_attention", "step.query_starts", shorter, "query_starts must have shape [2]"),
        ("paged_attention", "step.positions", shorter, "positions must have shape [2]"),
        ("paged_attention", "out", shorter, "out must have shape [2, 16]"),
        ("sample", "logit_positions", shorter, "logit_positions must have shape [2]"),
        ("sample", "samples.token_ids", shorter, "token_ids must have shape [2]"),
        ("sample", "samples.logprob_ids", narrower, "logprob_ids must have shape [2, 3]"),
        ("sample", "requests.bias_values", narrower, "bias_values must have shape"),
        ("prepare_inputs", "step.computed", shorter, "computed must have shape [1]"),
        ("prepare_inputs", "block_size", lambda _: 0, "block_size and slab_rows must be positive"),
        ("accept", "outcomes", narrower, "outcomes must have shape [1, 5]"),
        ("lookup", "shortest", lambda _: 3, "the lengths must be positive, in order"),
        ("lookup", "order", shorter, "order must have shape [4]"),
        ("cache_reply", "start", lambda _: 4, "the reply must lie within the cache"),
        ("head_rms_norm", "heads", narrower, "heads must hold whole heads"),
        ("add", "first", shorter, "first must have shape [2, 8]"),
        ("gate", "gates", narrower, "gates must have one column, or one for each value"),
        ("gate", "gates", shorter, "gates must have shape [2, any]"),
        ("moe_topk", "bias", shorter, "bias must have shape [4]"),
        ("moe_topk", "weights", narrower, "weights must have shape [2, 3]"),
        ("moe_topk", "routing.groups", lambda _: 0, "routing must keep enough equal groups"),
        ("moe_topk", "routing.groups", lambda _: 2, "routing must keep enough equal groups"),
        ("moe_topk", "routing.groups", lambda _: 3, "routing must keep enough equal groups"),
        ("moe_topk", "routing.kept_groups", lambda _: 2, "routing must keep enough equal groups"),
        ("moe_topk", "routing.scoring_func", lambda _: len(ScoringFunc), "scoring_func must be one that the kernels"),
        ("moe_topk", "routing.group_best", lambda _: 3, "group_best must be 1, or 2"),
        ("lora", "stack.lora_b", torch.Tensor.half, "lora_b must have the dtype of lora_a"),
        ("lora", "stack.lora_a", narrower, "lora_a must have shape [4, any, 16]"),
        ("compress_kv", "pooling.rope_table", narrower, "rope_table must have an even width"),
        ("grouped_gemm", "inputs", narrower, "inputs must have shape [2, 3, 8]"),
        ("grouped_gemm", "inputs", strided, "inputs must have contiguous rows"),
        ("grouped_gemm", "out", narrower, "out must have shape [2, 3, 20]"),
        ("grouped_gemm", "stack.data", lambda data: data[0], "stack must have shape [any, 4, 4, 32]"),
        ("grouped_gemm", "stack.data", lambda data: data[::2], "stack must have strides"),
        ("moe_sum", "parts", narrower, "parts must have shape [2, any, 8]"),
        ("moe_sum", "weights", narrower, "weights must have shape [2, 3]"),
        ("moe_sum", "shared", shorter, "shared must have shape [2, 8]"),
        ("mla_rope_cache", "entries", narrower, "entries must have shape [any, 12]"),
        ("mla_rope_cache", "queries", narrower, "queries must have an even width"),
        ("mla_rope_cache", "queries", lambda queries: queries.repeat(1, 1, 3), "queries must have an even width, less"),
        ("mla_rope_cache", "rope_table", narrower, "rope_table must have shape [any, 4]"),
        ("mla_rope_cache", "cache.keys", torch.Tensor.contiguous, "keys must have strides"),
        ("mla_attention", "cache.keys", lambda keys: keys[:, :8], "keys must have blocks of a multiple of 16"),
        (
            "mla_attention",
            "absorbed",
            lambda absorbed: absorbed.repeat(1, 1, 2),
            "absorbed must be narrower than the cache",
        ),
        ("mla_attention", "rotated", narrower, "rotated must have shape [2, 3, 4]"),
        ("mla_attention", "out", shorter, "out must have shape [2, 3, 8]"),
        ("mark_state", "marks.settled", shorter, "settled must have shape [1]"),
        ("mark_state", "requests.num_tokens", shorter, "num_tokens must have shape [1]"),
        ("causal_conv1d", "weight", narrower, "weight must have shape [any, 8]"),
        ("causal_conv1d", "state.slots", narrower, "state must hold the inputs that the convolution reads"),
        ("causal_conv1d", "step.positions", shorter, "positions must have shape [2]"),
        ("gated_delta_rule", "qkv", narrower, "qkv must hold whole heads"),
        ("gated_delta_rule", "key_dim", lambda _: 0, "qkv must hold whole heads"),
        ("gated_delta_rule", "key_dim", lambda _: 1, "qkv must hold whole heads"),
        ("gated_delta_rule", "out", narrower, "out must hold whole heads"),
        ("gated_delta_rule", "gates.decay_logits", narrower, "decay_logits must have a column for each head or"),
        ("gated_delta_rule", "gates.decay_bias", shorter, "decay_bias must have shape [2]"),
        ("gated_delta_rule", "state.slots", narrower, "state must hold a matrix for each head of each request"),
        ("gated_delta_rule", "state.slots", shorter, "state must hold a matrix for each head of each request"),
        ("draft_block_conv", "dynamic", narrower, "dynamic must have a column for each row of base"),
        ("draft_block_conv", "draft_block", lambda _: 0, "draft_block must be positive"),
        ("scatter_columns", "inputs", narrower, "inputs must have shape [2, 2]"),
        ("select_candidates", "top_k", lambda _: 21, "top_k must be from 1 to the vocabulary's size"),
        (
            "select_candidates",
            "successors",
            lambda weight: replace(weight, data=weight.data.half(), format=FLOAT16),
            "the codebooks must have one dtype and one rank",
        ),
        (
            "prepare_draft_blocks",
            "blocks.draft_rows",
            lambda rows: rows.repeat(3),
            "step must have a token for each draft",
        ),
        ("extend_drafts", "cursors.previous", shorter, "previous must have shape [1]"),
        ("share_drafts", "budget", shorter, "budget must have shape [1]"),
    ],
)
def test_a_misfit_is_refused_by_name(cpu, op, path, spoil, message):
    with pytest.raises(ValueError, match=re.escape(f"{op}: {message}")):
        issue(cpu, op, path, spoil)


@pytest.mark.parametrize("op", ["linear", "grouped_gemm", "causal_conv1d", "draft_block_conv"])
def test_an_op_refuses_to_write_over_its_input(cpu, op):
    operands = valid_operands(cpu, op)
    operands[next(iter(operands))] = operands["out"][..., :8]
    with pytest.raises(ValueError, match=f"^{op}: out must not be the input"):
        getattr(cpu.ops, op)(*operands.values())


@pytest.mark.parametrize(
    ("op", "path", "values", "what"),
    [
        *((op, "live", [-1, 3], "live row count") for op in OP_NAMES if "live" in getattr(Ops, op).__annotations__),
        ("embed", "token_ids", [-1, 20], "token id"),
        ("gather", "indices", [-1, 2], "gathered row"),
        ("rope_cache", "step.live_tokens", [-1, 3], "live row count"),
        ("rope_cache", "step.positions", [-1, 2], "position"),
        ("rope_cache", "step.slots", [32], "cache block"),
        ("paged_attention", "block_table", [-1, 2], "cache block"),
        ("paged_attention", "step.positions", [-1, 32], "position"),
        ("paged_attention", "step.request_rows", [-1, 1], "request row"),
        ("paged_attention", "step.query_starts", [-1, 3], "query end"),
        ("sample", "logit_requests", [-1, 1], "request row"),
        ("sample", "logit_positions", [-1, 33], "sampled position"),
        ("sample", "requests.tokens", [-1, 20], "token id"),
        ("sample", "requests.bias_ids", [-1, 20], "token id"),
        ("sample", "requests.stop_ids", [-1, 20], "token id"),
        ("sample", "requests.num_biases", [-1, 1025], "number of biases"),
        ("sample", "requests.num_stops", [-1, 1025], "number of stop ids"),
        ("sample", "requests.num_logprobs", [3], "number of logprobs"),
        ("prepare_inputs", "step.request_rows", [1], "request row"),
        ("prepare_inputs", "step.computed", [-1, -100], "(position|request's block)"),
        ("accept", "step.request_rows", [1], "request row"),
        ("accept", "requests.num_tokens", [-1, 32], "position"),
        ("append_draft", "requests.num_drafts", [-3, 30], "position"),
        ("lookup", "step.request_rows", [1], "request row"),
        ("lookup", "requests.num_tokens", [-1, 33], "request's length"),
        ("grouped_gemm", "chosen", [-2, 4], "chosen matrix"),
        ("mla_rope_cache", "step.live_tokens", [-1, 3], "live row count"),
        ("mla_rope_cache", "step.positions", [-1, 2], "position"),
        ("mla_rope_cache", "step.slots", [32], "cache block"),
        ("mla_attention", "block_table", [-1, 2], "cache block"),
        ("mla_attention", "step.positions", [-1, 32], "position"),
        ("mla_attention", "step.request_rows", [-1, 1], "request row"),
        ("mla_attention", "step.query_starts", [-1, 3], "query end"),
        *(
            case
            for op in (
                "mark_state",
                "causal_conv1d",
                "gated_delta_rule",
                "cache_window",
                "compress_kv",
                "indexer_topk",
                "sparse_attention",
            )
            for case in ((op, "step.request_rows", [-1, 1], "request row"), (op, "step.positions", [-1], "position"))
        ),
        ("mark_state", "step.query_starts", [-1, 3], "query end"),
        ("gated_delta_rule", "state.marks.held", [-1, 1], "count of updates to replay"),
        ("gated_delta_rule", "state.marks.settled", [1, 3], "count of unsettled updates"),
        ("lora", "rows.requests", [-1, 1], "request row"),
        ("lora", "rows.slots", [1], "LoRA slot"),
        ("lora", "stack.lora_ranks", [-1, 4], "LoRA rank"),
        ("lora", "chosen", [-1, 4], "chosen matrix"),
        ("mrope", "images.counts", [-1, 2], "number of images"),
        ("mrope", "axes", [-1, 3], "axis"),
        ("store_mm_embeddings", "slots", [32], "cache block"),
        ("sparse_attention", "topk_indices", [-1, 1], "top-k index"),
        ("scatter_columns", "places", [-1, 20], "column"),
        ("select_candidates", "previous", [-1, 20], "token id"),
        ("prepare_chain", "step.request_rows", [1], "request row"),
        ("prepare_chain", "target.positions", [-1], "position"),
        ("prepare_draft_blocks", "step.request_rows", [1], "request row"),
        ("extend_drafts", "cursors.request_rows", [-1, 1], "request row"),
        ("extend_drafts", "requests.num_drafts", [-1, 3], "draft"),
        ("share_drafts", "request_rows", [1], "request row"),
        ("share_drafts", "requests.num_drafts", [-1, 4], "number of drafts"),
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


def test_a_state_with_room_for_drafts_replays_none_from_before_the_first_position(cpu):
    operands = valid_operands(cpu, "gated_delta_rule")
    operands["state"] = replace(operands["state"], slots=torch.zeros(1, 2, 16 + 3 * 10))
    operands["state"].marks.held[0] = -1
    cpu.ops.gated_delta_rule(*operands.values())
    with pytest.raises(RuntimeError, match="the held position -1 is outside"):
        cpu.synchronize()
