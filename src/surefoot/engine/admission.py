"""Puts a request in the form in which the device holds it."""

from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.engine.request import Request


def row_contents(request: Request, vocab_size: int, adapter_slot: int) -> RowContents:
    params = request.params
    prompt_len = len(request.prompt_token_ids)
    options = RowOptions(
        prompt_len=prompt_len,
        min_len=prompt_len + request.min_tokens,
        max_len=request.max_len,
        seed=request.seed,
        adapter=adapter_slot,
        audio_end=request.audio[-1].positions.stop if request.audio else 0,
        top_k=min(params.top_k, vocab_size),
        num_logprobs=-1 if params.logprobs is None else params.logprobs,
        num_prompt_logprobs=-1 if params.prompt_logprobs is None else params.prompt_logprobs,
        masks_vary=request.guide is not None,
        temperature=params.temperature,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
    )
    return request.rules.contents(request.token_ids, options)
