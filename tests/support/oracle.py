"""Compares the engine's logprobs with those of transformers."""

import json

import torch

from support.engines import engine_for, params, play, random_ids
from support.families import TINY


def load_oracle(model):
    (architecture,) = json.loads((model / "config.json").read_text())["architectures"]
    return TINY[architecture].oracle(model)


def largest_error(model, prompt_len=270, adapter=None, oracle=None, **flags):
    """`oracle` is transformers' own load of the model, unless it is given."""
    prompt = random_ids(prompt_len)
    with engine_for(model, max_num_seqs=2, max_num_batched_tokens=64, **flags) as engine:
        (reply,) = play(engine, [(prompt, params(1, max_tokens=20, logprobs=5), adapter)])
    oracle = oracle or load_oracle(model)
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 :].log_softmax(1)
    return max(
        abs(found.logprob - float(expected[position, token]))
        for position, entry in enumerate(reply.logprobs)
        for token, found in entry.items()
    )
