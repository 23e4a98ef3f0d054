"""Puts a request in the form in which the device holds it."""

import numpy as np

from surefoot.backends.request_rows import RowContents, RowOptions
from surefoot.engine.request import Request


def row_contents(request: Request, vocab_size: int) -> RowContents:
    params = request.params
    prompt_len = len(request.prompt_token_ids)
    options = RowOptions(
        prompt_len=prompt_len,
        min_len=prompt_len + params.min_tokens,
        max_len=request.max_len,
        seed=request.seed,
        top_k=min(params.top_k, vocab_size),
        num_logprobs=-1 if params.logprobs is None else params.logprobs,
        temperature=params.temperature,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
    )
    allowed = None
    if params.allowed_token_ids is not None:
        allowed = np.zeros(vocab_size, bool)
        allowed[list(params.allowed_token_ids)] = True
    return RowContents.of(request.token_ids, options, params.logit_bias or {}, request.stop_token_ids, allowed)
