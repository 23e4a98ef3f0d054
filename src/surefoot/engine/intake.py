"""Checks prompts against the model and makes requests of them. Any thread may use it."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence

from surefoot.checkpoint import Tokenizer
from surefoot.engine.checks import Checks
from surefoot.engine.reply import Reply
from surefoot.engine.request import Request
from surefoot.engine.sampling_params import SamplingParams, checked_copy
from surefoot.errors import RequestError

_check = Checks(RequestError)


class Intake:
    def __init__(
        self,
        tokenizer: Tokenizer,
        eos_token_ids: Iterable[int],
        vocab_size: int,
        max_model_len: int,
        max_logprobs: int,
        seed: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = frozenset(token for token in eos_token_ids if 0 <= token < vocab_size)
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._max_logprobs = min(max_logprobs, vocab_size)
        self._seeds = random.Random(seed)

    def encode(self, text: str, add_special_tokens: bool = True, param: str = "prompt") -> list[int]:
        # Refused before tokenizing, which would take long on a huge text.
        if len(text) > self._max_model_len * self._tokenizer.max_token_chars:
            raise self._too_long(f"{len(text):,} characters", param)
        return self._tokenizer.encode(text, add_special_tokens)

    def requests(self, prompt_token_ids: Sequence[int], params: SamplingParams, param: str = "prompt") -> list[Request]:
        """One for each of the `n` choices. A reply ends at the context's limit whatever `max_tokens` says."""
        return next(self.requests_for_each([prompt_token_ids], params, param))

    def requests_for_each(
        self, prompts: Iterable[Sequence[int]], params: SamplingParams, param: str = "prompt"
    ) -> Iterator[list[Request]]:
        """The options are checked once, as their lists of ids may be long."""
        params = checked_copy(params)
        eos_token_ids = frozenset() if params.ignore_eos else self._eos_token_ids
        stop_token_ids = eos_token_ids.union(params.stop_token_ids or ())
        self._check_params(params, stop_token_ids)
        for token_ids in prompts:
            prompt = self._checked_prompt(token_ids, param)
            room = self._max_model_len - len(prompt)
            if params.min_tokens > room:
                raise _check.refuse("min_tokens", params.min_tokens, f"at most {room:,}, the room left in the context")
            max_tokens = min(params.max_tokens or room, room)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            yield [
                Request(
                    prompt_token_ids=prompt,
                    params=params,
                    seed=_choice_seed(seed, index),
                    max_len=len(prompt) + max_tokens,
                    stop_token_ids=stop_token_ids,
                    reply=Reply(index, self._tokenizer, prompt, params, eos_token_ids, max_tokens),
                )
                for index in range(params.n)
            ]

    def _checked_prompt(self, token_ids: Sequence[int], param: str) -> list[int]:
        if len(token_ids) == 0:
            raise RequestError("The prompt is empty. Give at least one token.", param)
        if len(token_ids) >= self._max_model_len:
            raise self._too_long(f"{len(token_ids):,} tokens", param)
        return self._known_ids(param, token_ids)

    def _check_params(self, params: SamplingParams, stop_token_ids: frozenset[int]) -> None:
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._known_ids(name, getattr(params, name) or ())
        if params.logprobs is not None and params.logprobs > self._max_logprobs:
            raise _check.refuse("logprobs", params.logprobs, f"at most {self._max_logprobs} (see max_logprobs)")
        if params.min_tokens and params.allowed_token_ids and stop_token_ids.issuperset(params.allowed_token_ids):
            raise RequestError(
                "Every id in allowed_token_ids ends the reply, so min_tokens cannot be reached. Allow another token.",
                "allowed_token_ids",
            )

    def _known_ids(self, name: str, token_ids: Iterable[int]) -> list[int]:
        check = Checks(lambda message, _: RequestError(message, name))
        size = self._vocab_size
        return [
            token if type(token) is int and 0 <= token < size else check.integer(f"An id in {name}", token, 0, size - 1)
            for token in token_ids
        ]

    def _too_long(self, length: str, param: str) -> RequestError:
        return RequestError(
            f"The prompt has {length}, but the maximum context length is {self._max_model_len:,} tokens, "
            "reply included. Shorten the prompt.",
            param,
        )


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, so that choice 1 of one seed is not choice 0 of the next."""
    digest = hashlib.blake2b(f"{seed % 2**64} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
