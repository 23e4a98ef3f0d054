import torch

from support.kernels import ints, random_rows
from surefoot.ops.spec_decode import DraftBlockLayout, DraftCursors


def operands(backend, requests, step):
    """One block, of the newest token and a draft."""
    codebook, live = backend.pack(torch.randn(20, 8), torch.bfloat16), {"live": ints(2)}
    cursors = DraftCursors(ints(0), ints(2), ints(4))
    convolution = {"dynamic": random_rows(4), "base": random_rows(8), "block_rows": 2}
    selector = {"projected": random_rows(8), "previous": ints(0, 19), "predecessors": codebook, "successors": codebook}
    blocks = {"blocks": DraftBlockLayout(cursors, ints(0), ints(0), ints(0)), "block_size": 16, "mask_token": 0}
    drafts = {"cursors": cursors, "sampled": ints(1), "confidence_logits": torch.zeros(1)}
    return {
        "draft_block_conv": {"input": random_rows(8), **convolution, "out": random_rows(8), **live},
        "soft_cap": {"logits": random_rows(20), "multiplier": 1.0, "cap": 3.0, **live},
        "scatter_logits": {"logits": random_rows(2), "token_ids": ints(0, 19), "out": random_rows(20), **live},
        "select_candidates": {"logits": random_rows(20), **selector, "top_k": 2, **live},
        "prepare_draft_blocks": {"requests": requests, "step": step, **blocks, "slab_blocks": 1},
        "extend_drafts": {"requests": requests, **drafts, "live": ints(1)},
        "share_drafts": {"requests": requests, "request_rows": ints(0), "budget": ints(1)},
    }
