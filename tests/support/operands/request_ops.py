import torch

from support.kernels import blank_samples, ints, random_rows


def operands(_backend, requests, step):
    both, logit_rows = (
        {"requests": requests, "step": step},
        {"logit_requests": ints(0, 0), "logit_positions": ints(2, 2)},
    )
    samples = {"samples": blank_samples(2, 3), "live": ints(2)}
    return {
        "sample": {"logits": random_rows(20), "requests": requests, **logit_rows, **samples},
        "prepare": {**both, "block_size": 16, "slab_rows": 2, "verify": False},
        "accept": {**both, "sampled": ints(1, 1), "outcomes": torch.zeros(1, 4, dtype=torch.int32)},
        "append_draft": {**both, "sampled": ints(1, 1)},
        "ngram": {"requests": requests, "request_rows": ints(0), "shortest": 1, "longest": 2, "num_drafts": 1},
    }
