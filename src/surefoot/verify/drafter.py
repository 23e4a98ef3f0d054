"""Tells a dead model drafter from a weak one. Neither changes an answer, so only its drafts can show which it is.

A dead drafter is still right in three ways, and each is taken away here. It shares the target's noise, so the replies
are greedy. It may copy from the context, so only tokens that are new to a request count. And it may guess common
tokens, so the score is the sum, over the distinct tokens, of the share of their occurrences that it drafted. Whatever a
drafter that ignores the context prefers, it can expect a score of at most 1.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from surefoot.frontend.chat import ChatRequest
from surefoot.frontend.inproc_client import InprocClient
from surefoot.frontend.output_processor import RequestState
from surefoot.sampling_params import SamplingParams

LEAST_SCORE = 5
_FEWEST_NEW_TOKENS = 100  # With fewer, a weak drafter has had no fair chance.
_REPLY_TOKENS = 48
_AT_ONCE = 8
_TOPICS = (
    *("making bread", "the tides", "sorting a list in Python", "a trip to Japan", "saving money", "how vaccines work"),
    *("learning the guitar", "the Roman Empire", "sleeping well", "prime numbers", "growing tomatoes", "electric cars"),
    *("job interviews", "black holes", "training a puppy", "SQL joins"),
)
_FORMS = ("Tell me about {}.", "Give me three tips or facts on {}.")


@dataclass(frozen=True)
class DrafterCheck:
    verdict: Literal["sound", "dead", "unknown"]
    score: float
    new_tokens: int  # Those that it was asked for, as the first draft of a step.
    accepted_tokens: int  # Of those.


def check_drafter(engine: InprocClient) -> DrafterCheck | None:
    """None without a model drafter. It ends as soon as the drafter has shown itself sound."""
    drafting = engine.core.drafting
    if drafting is None or drafting.model is None:
        return None
    asked, accepted, score = Counter[int](), Counter[int](), 0.0
    # No drafter can know random weights, or go on from ids that spell nothing.
    if engine.options.load_format != "dummy" and not engine.options.skip_tokenizer_init and drafting.room(1):
        drafting.dictate((1,), lookups=(0,))
        texts = [form.format(topic) for form in _FORMS for topic in _TOPICS]
        for first in range(0, len(texts), _AT_ONCE):
            for token, was_drafted in _new_tokens(engine, texts[first : first + _AT_ONCE]):
                asked[token] += 1
                accepted[token] += was_drafted
            if (score := sum(accepted[token] / count for token, count in asked.items())) >= LEAST_SCORE:
                return DrafterCheck("sound", score, asked.total(), accepted.total())
    is_dead = asked.total() >= _FEWEST_NEW_TOKENS
    return DrafterCheck("dead" if is_dead else "unknown", score, asked.total(), accepted.total())


def _new_tokens(engine: InprocClient, texts: Sequence[str]) -> Iterator[tuple[int, bool]]:
    """Each step's first token, if its request has not had it before, and whether the drafter had it right."""
    states = [_request(engine, text) for text in texts]
    contexts = {state: list(state.request.prompt_token_ids) for state in states}
    # Few enough for each to have room for a draft.
    width = max(1, engine.core.runner.capacity.max_num_batched_tokens // 2)
    for update in engine.run((engine.prepare([state]) for state in states), width):
        context, tokens = contexts[update.state], update.delta.token_ids
        had_draft = len(context) > len(update.state.request.prompt_token_ids) and not update.final
        if had_draft and tokens[0] not in context:
            yield tokens[0], len(tokens) > 1
        context += tokens


def _request(engine: InprocClient, text: str) -> RequestState:
    """A chat if the model can, as most drafters are trained on its replies."""
    length = engine.info.max_model_len
    reply = min(_REPLY_TOKENS, length // 2)
    params = SamplingParams(temperature=0, max_tokens=reply, truncate_prompt_tokens=length - reply)
    if engine.tokenizer.has_chat_template:
        return engine.inputs.chat(ChatRequest(messages=[{"role": "user", "content": text}]), params)
    return next(engine.inputs.requests([engine.inputs.encode(f"Question: {text}\nAnswer:")], params))
