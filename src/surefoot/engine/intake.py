"""Checks prompts against the model and makes requests of them. Any thread may use it."""

import hashlib
import random
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from surefoot.checkpoint.generation_config import GenerationDefaults
from surefoot.checkpoint.lora import LoRAAdapter
from surefoot.config.checks import Checks
from surefoot.engine.hearing import AudioProcessor
from surefoot.errors import RequestError
from surefoot.multimodal.audio.config import AudioConfig
from surefoot.multimodal.audio.parts import no_audio_encoder
from surefoot.multimodal.inputs import Prompt
from surefoot.outputs import FlatLogprobs, PromptLogprobs
from surefoot.sampling_params import Default, SamplingParams, checked_copy
from surefoot.scheduler.request import Request
from surefoot.scheduler.stop_checker import StopChecker
from surefoot.structured_output.bad_words import BadWords, TokenIndex
from surefoot.structured_output.grammar import Grammars
from surefoot.structured_output.token_rules import TokenRules
from surefoot.tokenizer.chat import Chat
from surefoot.tokenizer.detokenizer import last_spelled
from surefoot.tokenizer.tokenizer import Tokenizer

MAX_CACHE_SALT_LENGTH = 1024
MAX_SEEDED_SALTS = 1024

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
        audio: AudioConfig | None,
        defaults: GenerationDefaults,
    ) -> None:
        self.audio_processor = AudioProcessor(audio, tokenizer, max_model_len) if audio else None
        self._tokenizer = tokenizer
        self._eos_token_ids = frozenset(token for token in eos_token_ids if 0 <= token < vocab_size)
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._max_logprobs = min(max_logprobs, vocab_size)
        self._defaults = defaults
        self._indexing = threading.Lock()
        self._seed = seed
        self._seeds = {"": random.Random(seed)}  # By cache salt.
        self._guides = Grammars(tokenizer, vocab_size, self._eos_token_ids)

    def encode(self, text: str, add_special_tokens: bool = True, param: str = "prompt") -> list[int]:
        self._check_characters(text, param)
        return self._tokenizer.encode(text, add_special_tokens)

    def encode_chat(
        self,
        chat: Chat,
        add_special_tokens: bool = False,
        param: str = "messages",
        cancelled: threading.Event | None = None,
    ) -> Prompt:
        """Decoding its audio may take seconds, and stops once `cancelled` is set."""
        self._check_characters(chat.text, param)
        if not chat.has_audio:
            return Prompt(self._tokenizer.encode_prompt(chat, add_special_tokens))
        if self.audio_processor is None:
            raise no_audio_encoder(param)
        return self.audio_processor.prompt(chat.pieces, param, cancelled)

    def requests(
        self,
        prompt: Sequence[int] | Prompt,
        params: SamplingParams,
        param: str = "prompt",
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        grammar_after_token: int | None = None,
        lora: LoRAAdapter | None = None,
    ) -> list[Request]:
        """One for each of the `n` choices. A reply ends at the context's limit whatever `max_tokens` says."""
        each = self.requests_for_each(
            [prompt],
            params,
            param,
            priority=priority,
            cache_salt=cache_salt,
            grammar_after_token=grammar_after_token,
            lora=lora,
        )
        return next(each)

    def requests_for_each(
        self,
        prompts: Iterable[Sequence[int] | Prompt],
        params: SamplingParams,
        param: str = "prompt",
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        grammar_after_token: int | None = None,
        lora: LoRAAdapter | None = None,
    ) -> Iterator[list[Request]]:
        """The options are checked once, as their lists of ids may be long. Compiling a grammar may take seconds.

        With `grammar_after_token`, such as the end of reasoning, a reply is free until it has that token.
        """
        params = checked_copy(params)
        priority, cache_salt = _check.integer("priority", priority, -(2**63), 2**63 - 1), _checked_salt(cache_salt)
        eos_token_ids = frozenset() if params.ignore_eos else self._eos_token_ids
        stop_token_ids = eos_token_ids.union(params.stop_token_ids or ())
        self._check_params(params)
        self._fill_in_defaults(params)
        rules = TokenRules(params, self._defaults, self._vocab_size, stop_token_ids, self._bad_words(params))
        grammar = params.structured_outputs
        new_cursor = rules.cursors(
            self._guides.cursors(grammar, rules.allowed, grammar_after_token, cache_salt) if grammar else None
        )
        for given in prompts:
            token_ids, audio = (given.token_ids, given.audio) if isinstance(given, Prompt) else (given, ())
            if audio and params.truncate_prompt_tokens is not None:
                raise RequestError("A prompt with audio cannot be truncated. Shorten it.", "truncate_prompt_tokens")
            prompt = self._checked_prompt(self._truncated(token_ids, params), param)
            room = self._max_model_len - len(prompt)
            if params.min_tokens > room:
                raise _check.refuse("min_tokens", params.min_tokens, f"at most {room:,}, the room left in the context")
            max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
            prompt_logprobs: PromptLogprobs | None = None
            if params.prompt_logprobs is not None:
                prompt_logprobs = FlatLogprobs(params.prompt_logprobs, self._tokenizer.token_text, unscored=1)
            prompt_hashes: list[bytes] = []
            prompt_end = last_spelled(self._tokenizer, prompt, params.skip_special_tokens)
            seed = self._draw_seed(cache_salt) if params.seed is None else params.seed
            cursors = [new_cursor() if new_cursor else None for _ in range(params.n)]
            yield [
                Request(
                    prompt_token_ids=prompt,
                    params=params,
                    seed=_choice_seed(seed, index),
                    # A prompt that is only scored still ends with a sample, which the reply drops.
                    max_len=len(prompt) + max(1, max_tokens),
                    min_tokens=min(max_tokens, self._min_tokens(params, len(prompt))),
                    rules=rules.row,
                    reply=StopChecker(index, self._tokenizer, prompt_end, params, eos_token_ids, max_tokens),
                    priority=priority,
                    cache_salt=cache_salt,
                    lora=lora,
                    mm_features=audio,
                    guide=self._guides.guide(cursor, len(prompt)) if cursor else None,
                    cursor=cursor,
                    prompt_logprobs=prompt_logprobs,
                    prompt_hashes=prompt_hashes,
                )
                for index, cursor in enumerate(cursors)
            ]

    def _fill_in_defaults(self, params: SamplingParams) -> None:
        if self._defaults.greedy and isinstance(params.temperature, Default):
            params.temperature = 0.0
        # They stand for the end of sequence, and would cut a structured reply short.
        if params.stop is None and not (params.ignore_eos or params.structured_outputs):
            params.stop = self._defaults.stop_strings

    def _min_tokens(self, params: SamplingParams, prompt_len: int) -> int:
        """The checkpoint's gives way to rules that might leave nothing but the end."""
        if not isinstance(params.min_tokens, Default) or params.structured_outputs or params.allowed_token_ids:
            return params.min_tokens
        return max(self._defaults.min_new_tokens, self._defaults.min_length - prompt_len)

    def _bad_words(self, params: SamplingParams) -> BadWords | None:
        if not params.bad_words:
            return None
        with self._indexing:
            index = self._token_index
        return BadWords(params.bad_words, index, params.skip_special_tokens)

    @cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self._tokenizer, self._vocab_size)

    def _draw_seed(self, cache_salt: str) -> int:
        """With the engine's `seed`, each salt has a sequence of its own, which no other can follow or advance."""
        if self._seed is None or (cache_salt not in self._seeds and len(self._seeds) > MAX_SEEDED_SALTS):
            return secrets.randbits(64)
        if cache_salt not in self._seeds:
            key = f"{self._seed} {cache_salt}".encode(errors="surrogatepass")
            self._seeds.setdefault(cache_salt, random.Random(key))
        return self._seeds[cache_salt].getrandbits(64)

    def _check_characters(self, text: str, param: str) -> None:
        """Before tokenizing, which would take long on a huge text."""
        if len(text) > self._max_model_len * self._tokenizer.max_token_chars:
            raise self._too_long(f"{len(text):,} characters", param)

    def _truncated(self, token_ids: Sequence[int], params: SamplingParams) -> Sequence[int]:
        if (kept := params.truncate_prompt_tokens) is None:
            return token_ids
        reply_tokens = params.max_tokens or 1
        if isinstance(reply_tokens, Default) and reply_tokens >= self._max_model_len:
            reply_tokens = params.min_tokens or 1
        if kept == -1 and (kept := self._max_model_len - reply_tokens) < 1:
            raise _check.refuse("max_tokens", params.max_tokens, f"below {self._max_model_len:,}, the context's length")
        return token_ids[-kept:]

    def _checked_prompt(self, token_ids: Sequence[int], param: str) -> list[int]:
        if len(token_ids) == 0:
            raise RequestError("The prompt is empty. Give at least one token.", param)
        if len(token_ids) >= self._max_model_len:
            raise self._too_long(f"{len(token_ids):,} tokens", param)
        return self._known_ids(param, token_ids)

    def _check_params(self, params: SamplingParams) -> None:
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._known_ids(name, getattr(params, name) or ())
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._max_logprobs:
                raise _check.refuse(name, getattr(params, name), f"at most {self._max_logprobs} (see max_logprobs)")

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


def _checked_salt(cache_salt: object) -> str:
    if cache_salt is None:
        return ""
    if len(salt := _check.text("cache_salt", cache_salt)) > MAX_CACHE_SALT_LENGTH:
        raise _check.refuse("cache_salt", salt, f"at most {MAX_CACHE_SALT_LENGTH:,} characters long")
    return salt


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, so that choice 1 of one seed is not choice 0 of the next."""
    digest = hashlib.blake2b(f"{seed % 2**64} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
