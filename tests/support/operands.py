"""Valid operands for every op, by the names of its parameters, in their order."""

import torch

from support.kernels import blank_samples, ints, random_rows, reply_cache, request_table, step_layout
from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.ops.activation import SILU
from surefoot.ops.hyper_connections import HyperGates
from surefoot.ops.image_positions import ImageSpans
from surefoot.ops.linear_attention import DeltaGates, State, StateMarks
from surefoot.ops.lora import LoRARows, LoRAStack
from surefoot.ops.moe import Routing
from surefoot.ops.paged_attention import CAUSAL, KVCacheSpec
from surefoot.ops.sparse_attention import CompressedKV, Pooling, Window
from surefoot.ops.spec_decode import ChainLinks, DraftBlockLayout, DraftCursors
from surefoot.quantization.weight import BFLOAT16


def valid_operands(backend, op):
    """Two tokens of one request, with a vocabulary of 20, a width of 8, and two cache blocks."""
    options = RowOptions(prompt_len=1, max_len=32, min_len=32, num_logprobs=1, repetition_penalty=2.0)
    requests = request_table(backend, [RowContents.of([3, 4], options, {5: 1.0}, [6])], 20, max_len=32, max_blocks=2)
    step = step_layout(tokens=2, planned_lens=ints(2), slot_limits=ints(32), live_tokens=ints(2))
    step.query_starts[1], step.logit_starts[1] = 2, 1
    groups = (
        _dense,
        _attention,
        _moe,
        _linear_attention,
        _hyper_connections,
        _sparse_attention,
        _lora,
        _input_batch,
        _draft_blocks,
    )
    return next(ops[op] for group in groups if op in (ops := group(backend, requests, step)))


def _dense(backend, _requests, _step):
    weight, live = backend.pack(torch.randn(20, 8), BFLOAT16), {"live": ints(2)}
    norm, out = {"weight": torch.randn(8), "epsilon": 1e-5}, {"out": random_rows(8), **live}
    return {
        "embed": {"token_ids": ints(0, 19), "table": weight, **out},
        "linear": {"inputs": random_rows(8), "weight": weight, "bias": torch.randn(20), "out": random_rows(20), **live},
        "fused_add_rms_norm": {"hidden": random_rows(8), "residual": random_rows(8), **norm, **out},
        "fused_add_layer_norm": {
            "hidden": random_rows(8),
            "residual": random_rows(8),
            "weight": torch.randn(8),
            "bias": torch.randn(8),
            "epsilon": 1e-5,
            **out,
        },
        "gelu": {"values": random_rows(8), **live},
        "head_rms_norm": {"heads": random_rows(16), **norm, **live},
        "add": {"first": random_rows(8), "second": random_rows(8), "scale": 1.0, **out},
        "act_and_mul": {"gate_up": random_rows(16), "activation": SILU, **out},
        "gate": {"values": random_rows(8), "gates": random_rows(8), "silu": True, **live},
        "gather": {"source": random_rows(8), "indices": ints(1, 0), **out},
    }


def _attention(backend, requests, step):
    paged, latent = (
        {"cache": backend.kv_cache(spec, 2, 16, torch.bfloat16), "step": step}
        for spec in (KVCacheSpec(2, 8), KVCacheSpec(1, 12, latent=True))
    )
    keys = {"block_table": requests.block_table, "scale": 1.0}
    return {
        "rope": {"heads": random_rows(3, 8), "rope_table": random_rows(8), "step": step},
        "rope_cache": {"qkv": random_rows(48), "rope_table": random_rows(8), **paged},
        "paged_attention": {"queries": random_rows(16), **paged, **keys, "mask": CAUSAL, "out": random_rows(16)},
        "mla_rope_cache": {
            "queries": random_rows(3, 4),
            "entries": random_rows(12),
            "rope_table": random_rows(4),
            "pairs": True,
            **latent,
        },
        "mla_attention": {
            "absorbed": random_rows(3, 8),
            "rotated": random_rows(3, 4),
            **latent,
            **keys,
            "out": random_rows(3, 8),
        },
    }


def _moe(backend, _requests, _step):
    """Each token chooses three of four."""
    stack, live = backend.pack_stack(torch.randn(4, 20, 8), 4, BFLOAT16), {"live": ints(2)}
    chosen, weights = {"chosen": torch.zeros(2, 3, dtype=torch.int32)}, {"weights": random_rows(3)}
    return {
        "moe_topk": {
            "logits": random_rows(4),
            "bias": torch.randn(4),
            "routing": Routing(),
            **chosen,
            **weights,
            **live,
        },
        "grouped_gemm": {"inputs": random_rows(3, 8), "stack": stack, **chosen, "out": random_rows(3, 20), **live},
        "moe_sum": {"parts": random_rows(3, 8), **weights, "shared": random_rows(8), "out": random_rows(8), **live},
    }


def _linear_attention(_backend, requests, step):
    """A convolution of size 3, and two heads of 4 by 4 that share their keys. There is no room for drafts."""
    marks, gates = (
        StateMarks(ints(0), ints(2)),
        DeltaGates(random_rows(2), random_rows(2), torch.randn(2), torch.ones(2)),
    )
    recent, matrices = (
        {"state": State(torch.zeros(1, parts, 16), marks), "step": step, "out": random_rows(8)} for parts in (1, 2)
    )
    return {
        "mark_state": {"requests": requests, "step": step, "marks": marks, "lag": 0},
        "causal_conv1d": {"inputs": random_rows(8), "weight": torch.randn(3, 8), "silu": True, **recent},
        "gated_delta_rule": {"qkv": random_rows(16), "gates": gates, "key_dim": 4, **matrices},
    }


def _hyper_connections(_backend, _requests, _step):
    """Two residuals."""
    residuals, live = {"residuals": random_rows(2, 8)}, {"live": ints(2)}
    gates = HyperGates(torch.randn(8), torch.randn(8), 1e-6, 1e-6, 3)
    return {
        "weigh_residuals": {**residuals, "probe": torch.randn(8), "epsilon": 1e-6, "weights": random_rows(2), **live},
        "hyper_gates": {**residuals, "gates": gates, "logits": random_rows(8), **live},
        "hyper_write": {"hidden": random_rows(8), "weights": random_rows(8), **residuals, **live},
    }


def _sparse_attention(backend, requests, step):
    """Three heads of 8, a compressed entry for each token, and rings of two rows."""
    cache = backend.kv_cache(KVCacheSpec(1, 8, latent=True), 2, 16, torch.bfloat16)
    compressed = {"compressed": CompressedKV(cache, requests.block_table)}
    recent, step = State(torch.zeros(1, 1, 32), StateMarks(ints(0), ints(0))), {"step": step}
    pooling = Pooling(torch.randn(1, 8), torch.randn(8), 1e-6, random_rows(4))
    queries, topk_indices = {"queries": random_rows(3, 8)}, {"topk_indices": torch.zeros(2, 1, dtype=torch.int32)}
    window = {"window": Window(random_rows(8), recent, 2, True, torch.float32), **compressed, **topk_indices}
    return {
        "rotate_pairs": {"heads": random_rows(3, 4), "rope_table": random_rows(4), "backwards": False, **step},
        "cache_window": {"rows": random_rows(16), "recent": recent, **step},
        "compress_kv": {"inputs": random_rows(16), "recent": recent, "pooling": pooling, **compressed, **step},
        "indexer_topk": {**queries, "weights": random_rows(3), **compressed, **step, **topk_indices},
        "sparse_attention": {
            **queries,
            **window,
            "sinks": torch.randn(3),
            "scale": 1.0,
            **step,
            "out": random_rows(3, 8),
        },
    }


def _lora(_backend, _requests, step):
    """One slot, with a rank of 2 in each of four matrices."""
    stack = LoRAStack(torch.randn(4, 3, 16), torch.randn(4, 3, 32), torch.full((1, 4), 2, dtype=torch.int32))
    rows = {"rows": LoRARows(ints(0, 0), ints(0)), "chosen": torch.zeros(2, 3, dtype=torch.int32)}
    return {
        "token_requests": {"step": step, "out": ints(0, 0)},
        "lora": {"inputs": random_rows(3, 8), "stack": stack, **rows, "out": random_rows(3, 20), "live": ints(2)},
    }


def _input_batch(backend, requests, step):
    both, logit_rows = (
        {"requests": requests, "step": step},
        {"logit_requests": ints(0, 0), "logit_positions": ints(2, 2)},
    )
    samples = {"samples": blank_samples(2, 3), "live": ints(2)}
    cache = backend.kv_cache(KVCacheSpec(1, 8, latent=True), 2, 16, torch.bfloat16)
    replies, images = reply_cache(8), ImageSpans(ints(1), ints(0, 4, 2, 0)[None])
    return {
        "store_mm_embeddings": {"embeddings": random_rows(8), "slots": ints(0, 31), "cache": cache},
        "mrope": {
            "step": step,
            "images": images,
            "rope_table": torch.randn(64, 4),
            "axes": ints(2, 1),
            "out": random_rows(4),
            "rows": torch.zeros_like(step.positions),
        },
        "image_last_keys": {"step": step, "images": images, "out": torch.zeros_like(step.positions)},
        "merge_mm_embeddings": {
            "cache": cache,
            "step": step,
            "mm_ends": ints(2),
            "placeholder": 0,
            "out": random_rows(8),
        },
        "sample": {"logits": random_rows(20), "requests": requests, **logit_rows, **samples},
        "prepare_inputs": {**both, "block_size": 16, "slab_rows": 2, "verify": False},
        "accept": {**both, "sampled": ints(1, 1), "outcomes": torch.zeros(1, 5, dtype=torch.int32)},
        "append_draft": {**both, "sampled": ints(1, 1)},
        "prepare_chain": {
            **both,
            "target": step_layout(tokens=2, query_starts=ints(0, 1), computed=ints(1)),
            "links": ChainLinks(ints(0), ints(0), ints(0, 0)),
            "block_size": 16,
            "slab_rows": 2,
        },
        "lookup": {**both, "cache": replies, "order": ints(2, 0, 0, 0), "shortest": 1, "longest": 2, "spec_factor": 9},
        "cache_reply": {"cache": replies, "tokens": ints(1, 2, 3), "owner": 1, "start": 3},
    }


def _draft_blocks(backend, requests, step):
    """One block, of the newest token and a draft."""
    codebook, live = backend.pack(torch.randn(20, 8), BFLOAT16), {"live": ints(2)}
    cursors = DraftCursors(ints(0), ints(2), ints(4))
    convolution = {"dynamic": random_rows(4), "base": random_rows(8), "draft_block": 2}
    selector = {"projected": random_rows(8), "previous": ints(0, 19), "predecessors": codebook, "successors": codebook}
    blocks = {"blocks": DraftBlockLayout(cursors, ints(0), ints(0), ints(0)), "block_size": 16, "mask_token": 0}
    drafts = {"cursors": cursors, "sampled": ints(1), "confidence_logits": torch.zeros(1)}
    return {
        "draft_block_conv": {"inputs": random_rows(8), **convolution, "out": random_rows(8), **live},
        "soft_cap": {"logits": random_rows(20), "multiplier": 1.0, "cap": 3.0, **live},
        "scatter_columns": {"inputs": random_rows(2), "places": ints(0, 19), "out": random_rows(20), **live},
        "select_candidates": {"logits": random_rows(20), **selector, "top_k": 2, **live},
        "prepare_draft_blocks": {"requests": requests, "step": step, **blocks, "slab_blocks": 1},
        "extend_drafts": {"requests": requests, **drafts, "live": ints(1)},
        "share_drafts": {"requests": requests, "request_rows": ints(0), "budget": ints(1)},
    }
