"""Valid operands for every op, by the names that the CPU's binding gives them, in the order of the call."""

import torch

from support.kernels import blank_samples, ints, request_table, step_layout
from surefoot.backends.buffers import (
    CAUSAL,
    AdaptedRows,
    AdapterStack,
    BlockLayout,
    DeltaGates,
    DraftCursors,
    PagedCacheSpec,
    Routing,
    State,
    StateMarks,
)
from surefoot.backends.request_rows import RowContents, RowOptions


def valid_operands(backend, op):
    """Two tokens of one request, with a vocabulary of 20, a width of 8, and two cache blocks."""
    options = RowOptions(prompt_len=1, max_len=32, min_len=32, num_logprobs=1, repetition_penalty=2.0)
    requests = request_table(backend, [RowContents.of([3, 4], options, {5: 1.0}, [6])], 20, max_len=32, max_blocks=2)
    step = step_layout(tokens=2, planned_lens=ints(2), slot_limits=ints(32), live_tokens=ints(2))
    step.query_starts[1], step.logit_starts[1] = 2, 1
    groups = (_model_ops, _attention_ops, _expert_ops, _state_ops, _adapter_ops, _request_ops, _block_ops)
    return next(ops[op] for group in groups if op in (ops := group(backend, requests, step)))


def _rows(*shape):
    return torch.randn(2, *shape)


def _model_ops(backend, _requests, _step):
    weight, live = backend.pack(torch.randn(20, 8), torch.bfloat16), {"live": ints(2)}
    norm, out = {"weight": torch.randn(8), "epsilon": 1e-5}, {"out": _rows(8), **live}
    return {
        "embed": {"token_ids": ints(0, 19), "weight": weight, **out},
        "linear": {"input": _rows(8), "weight": weight, "bias": torch.randn(20), "out": _rows(20), **live},
        "add_norm": {"hidden": _rows(8), "residual": _rows(8), **norm, **out},
        "head_norm": {"heads": _rows(16), **norm, **live},
        "add": {"first": _rows(8), "second": _rows(8), "scale": 1.0, **out},
        "gated_silu": {"gate_up": _rows(16), **out},
        "gate": {"values": _rows(8), "gates": _rows(8), "silu": True, **live},
        "gather": {"source": _rows(8), "indices": ints(1, 0), **out},
    }


def _attention_ops(backend, requests, step):
    paged, latent = (
        {"cache": backend.paged_cache(spec, 2, 16, torch.bfloat16), "step": step}
        for spec in (PagedCacheSpec(2, 8), PagedCacheSpec(1, 12, latent=True))
    )
    keys = {"block_table": requests.block_table, "scale": 1.0}
    return {
        "rope_cache": {"qkv": _rows(48), "rope_table": _rows(8), **paged},
        "attention": {"queries": _rows(16), **paged, **keys, "mask": CAUSAL, "out": _rows(16)},
        "rope_latent": {"queries": _rows(3, 4), "entries": _rows(12), "rope_table": _rows(4), "pairs": True, **latent},
        "latent_attention": {"folded": _rows(3, 8), "rotated": _rows(3, 4), **latent, **keys, "out": _rows(3, 8)},
    }


def _expert_ops(backend, _requests, _step):
    """Each token chooses three of four."""
    stack, live = backend.pack_stack(torch.randn(4, 20, 8), 4, torch.bfloat16), {"live": ints(2)}
    chosen, weights = {"chosen": torch.zeros(2, 3, dtype=torch.int32)}, {"weights": _rows(3)}
    return {
        "route": {"logits": _rows(4), "bias": torch.randn(4), "routing": Routing(), **chosen, **weights, **live},
        "grouped_linear": {"input": _rows(3, 8), "weight": stack, **chosen, "out": _rows(3, 20), **live},
        "mix": {"parts": _rows(3, 8), **weights, "shared": _rows(8), "out": _rows(8), **live},
    }


def _state_ops(_backend, requests, step):
    """Three taps, and two heads of 4 by 4 that share their keys. There is no room for drafts."""
    marks, gates = StateMarks(ints(0), ints(2)), DeltaGates(_rows(2), _rows(2), torch.randn(2), torch.ones(2))
    recent, matrices = (
        {"state": State(torch.zeros(1, parts, 16), marks), "step": step, "out": _rows(8)} for parts in (1, 2)
    )
    return {
        "mark_state": {"requests": requests, "step": step, "marks": marks, "lag": 0},
        "causal_conv": {"inputs": _rows(8), "taps": torch.randn(3, 8), **recent},
        "delta_rule": {"qkv": _rows(16), "gates": gates, "key_dim": 4, **matrices},
    }


def _adapter_ops(_backend, _requests, step):
    """One slot, with a rank of 2 in each of four matrices."""
    stack = AdapterStack(torch.randn(4, 3, 16), torch.randn(4, 3, 32), torch.full((1, 4), 2, dtype=torch.int32))
    rows = {"rows": AdaptedRows(ints(0, 0), ints(0)), "chosen": torch.zeros(2, 3, dtype=torch.int32)}
    return {
        "token_requests": {"step": step, "out": ints(0, 0)},
        "adapt": {"input": _rows(3, 8), "stack": stack, **rows, "out": _rows(3, 20), "live": ints(2)},
    }


def _request_ops(_backend, requests, step):
    both, logit_rows = (
        {"requests": requests, "step": step},
        {"logit_requests": ints(0, 0), "logit_positions": ints(2, 2)},
    )
    samples = {"samples": blank_samples(2, 3), "live": ints(2)}
    return {
        "sample": {"logits": _rows(20), "requests": requests, **logit_rows, **samples},
        "prepare": {**both, "block_size": 16, "slab_rows": 2, "verify": False},
        "accept": {**both, "sampled": ints(1, 1), "outcomes": torch.zeros(1, 4, dtype=torch.int32)},
        "append_draft": {**both, "sampled": ints(1, 1)},
        "ngram": {"requests": requests, "request_rows": ints(0), "shortest": 1, "longest": 2, "num_drafts": 1},
    }


def _block_ops(backend, requests, step):
    """One block, of the newest token and a draft."""
    codebook, live = backend.pack(torch.randn(20, 8), torch.bfloat16), {"live": ints(2)}
    cursors = DraftCursors(ints(0), ints(2), ints(4))
    convolution = {"dynamic": _rows(4), "base": _rows(8), "block_rows": 2}
    selector = {"projected": _rows(8), "previous": ints(0, 19), "predecessors": codebook, "successors": codebook}
    blocks = {"blocks": BlockLayout(cursors, ints(0), ints(0), ints(0)), "block_size": 16, "mask_token": 0}
    drafts = {"cursors": cursors, "sampled": ints(1), "confidence_logits": torch.zeros(1)}
    return {
        "block_conv": {"input": _rows(8), **convolution, "out": _rows(8), **live},
        "soft_cap": {"logits": _rows(20), "multiplier": 1.0, "cap": 3.0, **live},
        "spread": {"logits": _rows(2), "token_ids": ints(0, 19), "out": _rows(20), **live},
        "select": {"logits": _rows(20), **selector, "top_k": 2, **live},
        "prepare_blocks": {"requests": requests, "step": step, **blocks, "slab_blocks": 1},
        "extend_drafts": {"requests": requests, **drafts, "live": ints(1)},
        "share_drafts": {"requests": requests, "request_rows": ints(0), "budget": ints(1)},
    }
