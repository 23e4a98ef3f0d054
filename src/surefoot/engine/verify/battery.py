"""The requests of `surefoot verify`, in rounds that each lean on another fast path."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from surefoot.engine.core import Engine
from surefoot.engine.hearing import Hearing
from surefoot.multimodal.inputs import Prompt
from surefoot.sampling_params import SamplingParams

_REPLY_TOKENS = 24
_LONGEST_PROMPT = 2100
_TEXTS = (
    "The lighthouse keeper climbed the stairs every evening, and",
    "def mean(values):\n    total = 0\n    for value in values:\n",
    "A short history of the bicycle begins in the year",
    "Dear neighbour,\n\nThank you for looking after our garden. While we were away",
    "Question: Why is the sky blue?\nAnswer:",
)
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 0, "frequency_penalty": 0.7, "repetition_penalty": 1.1},
    {"temperature": 1.0, "top_k": 40, "min_p": 0.02, "presence_penalty": 0.5},
    {"temperature": 0.7, "n": 2},
)


@dataclass(frozen=True)
class Round:
    name: str
    prompts: Sequence[tuple[list[int] | Prompt, SamplingParams]]
    preempt_at: tuple[int, ...] = ()  # Steps after which the newest request is preempted.
    varies_drafts: bool = False  # If their number is adaptive. Other rounds take the most.


def battery(engine: Engine) -> list[Round]:
    options = engine.options
    room = max(1, engine.max_model_len - _REPLY_TOKENS)

    def prompt(text: str, index: int = 0, length: int | None = None) -> tuple[list[int], SamplingParams]:
        token_ids = engine.tokenizer.encode(text)
        if length is not None:
            token_ids = (token_ids * length)[:length]
        # Replies of unequal lengths make the batch shrink through padded sizes.
        params = SamplingParams(
            max_tokens=_REPLY_TOKENS - 3 * index,
            seed=index,
            logprobs=min(2, options.max_logprobs),
            ignore_eos=True,
            **_SETTINGS[index],
        )
        return token_ids[:room], params

    crowd = [prompt(text, index) for index, text in enumerate(_TEXTS)]
    long_len = min(max(engine.runner.capacity.max_tokens, options.block_size) + 9, _LONGEST_PROMPT)
    long_ids, greedy = prompt(" ".join(_TEXTS), length=long_len)
    rounds = [
        Round("alone", [prompt("It was the first warm day of the year, so we")]),
        Round("crowd", crowd),
        Round("repetition", [prompt(" north east south west" * 6), prompt(" one two three" * 6, 1)]),
        Round("long prompt", [crowd[2], (long_ids, greedy)]),
        Round("shared prefix", [(long_ids[: 2 * options.block_size + 1], replace(greedy, temperature=0.8))]),
        Round("preemption", crowd[:2], preempt_at=(2, 5), varies_drafts=True),
    ]
    if hearing := engine.intake.hearing:
        spoken = [(_with_noise(hearing, ids, params.seed), params) for ids, params in crowd[:2]]
        if all(len(each) <= room for each, _ in spoken):
            rounds.append(Round("audio", spoken, preempt_at=(5,), varies_drafts=True))
    return rounds


def _with_noise(hearing: Hearing, text_ids: list[int], seed: int | None) -> Prompt:
    """A short clip of it, after the first token."""
    token_ids, samples = text_ids[:1], np.random.default_rng(seed).random(4000, np.float32) - np.float32(0.5)
    windows = hearing.append(samples, token_ids)
    return Prompt(token_ids + text_ids[1:], windows)
