"""Checks prompts and chats against the model, and makes the core's requests of them. Any thread may use it."""

import hashlib
import itertools
import random
import re
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from surefoot.config.checks import Checks
from surefoot.config.options import EngineOptions
from surefoot.engine.messages import Choice, EngineCoreRequest, EngineInfo
from surefoot.errors import RequestError
from surefoot.frontend.chat import ChatRequest, Constraint, ToolUse, blaming, plan_replies
from surefoot.frontend.lora import LoadedLoRA
from surefoot.frontend.media import MediaInputs
from surefoot.frontend.output_processor import RequestState
from surefoot.multimodal.inputs import ImagePart, Prompt
from surefoot.sampling_params import PARAM, Default, SamplingParams, checked_copy, grammar_source
from surefoot.tokenizer.absent import NoTokenizer, needs_tokenizer
from surefoot.tokenizer.chat import Chat
from surefoot.tokenizer.chat_format import check_unicode
from surefoot.tokenizer.tokenizer import Tokenizer

MAX_CACHE_SALT_LENGTH = 1024
MAX_SEEDED_SALTS = 1024

_check = Checks(RequestError)
_SURROGATE = re.compile("[\ud800-\udfff]")
_request_ids = itertools.count()


@dataclass(frozen=True)
class RequestOptions:
    """What a request has beside its prompt and its sampling."""

    priority: int = 0  # Lower goes first.
    cache_salt: str | None = None  # Only requests with the same one share prefixes.
    lora: LoadedLoRA | None = None
    cancelled: threading.Event | None = None  # Decoding its media stops once this is set.


_PLAIN = RequestOptions()


class InputProcessor:
    def __init__(self, info: EngineInfo, tokenizer: Tokenizer, options: EngineOptions) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._media = MediaInputs(info, options)
        self._max_logprobs = min(options.max_logprobs, info.vocab_size)
        self._seed = options.seed
        self._seeds = {"": random.Random(options.seed)}  # By cache salt, as are the next.
        self._returned_seeds: dict[str, list[int]] = {}

    def with_tokenizer(self, tokenizer: Tokenizer) -> "InputProcessor":
        """For one that differs in its chat template. The two draw their seeds from one sequence."""
        other = copy(self)
        other._tokenizer = tokenizer
        return other

    def remembering_images(self) -> "InputProcessor":
        """For the tries of one request, with the same mm_processor_kwargs. It decodes each file once."""
        other = copy(self)
        other._media = copy(self._media)
        other._media.known_images = {}
        return other

    def sampling_params(self, given: Mapping[str, Any], **fallbacks: Any) -> SamplingParams:
        """What was `given` wins over the checkpoint's defaults, and those over the caller's `fallbacks`."""
        defaults = self._info.defaults.sampling
        length = {"max_tokens": Default(defaults["max_tokens"])} if "max_tokens" in defaults else {}
        return SamplingParams(**{**fallbacks, **defaults, **length, **given})

    def tokenize(
        self,
        chat: Chat,
        add_special_tokens: bool = False,
        param: str = "messages",
        cancelled: threading.Event | None = None,
    ) -> Prompt:
        """Its text may be longer than the context. Its media may not."""
        if chat.images:
            return self._media.with_images(chat, self._tokenizer, add_special_tokens, param, cancelled)
        if chat.has_audio:
            return self._media.with_audio(chat, self._tokenizer, param, cancelled)
        return Prompt(self._tokenizer.encode_prompt(chat, add_special_tokens))

    def encode_with_images(
        self, given: str | Sequence[int], images: Sequence[ImagePart], kwargs: object, add_special_tokens: bool
    ) -> Prompt:
        """A text or ids, with the model's placeholder for each image."""
        if not isinstance(given, str):
            return self._media.ids_with_images(self._known_ids("prompt", given), images, kwargs, self._tokenizer)
        if isinstance(self._tokenizer, NoTokenizer):
            raise needs_tokenizer("A prompt of text", "prompt")
        check_unicode(given, "prompt")
        chat = Chat(given, self._tokenizer.markup.pieces(given), images, kwargs)
        return self.encode_chat(chat, add_special_tokens, "prompt")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._check_characters(text, "prompt")
        return self._tokenizer.encode(text, add_special_tokens)

    def encode_chat(
        self,
        chat: Chat,
        add_special_tokens: bool = False,
        param: str = "messages",
        cancelled: threading.Event | None = None,
    ) -> Prompt:
        """As `tokenize`, but a text that cannot fit is refused first."""
        self._check_characters(chat.text, param)
        return self.tokenize(chat, add_special_tokens, param, cancelled)

    def chat(
        self, chat: ChatRequest, params: SamplingParams, options: RequestOptions = _PLAIN, param: str = "messages"
    ) -> RequestState:
        """Its updates give the events of the replies."""
        use, rendered = ToolUse.of(chat), chat.render(self._tokenizer)
        plan = plan_replies(chat, use, rendered.text, self._tokenizer, params.skip_special_tokens)
        prompt = self.encode_chat(rendered, chat.add_special_tokens, param, options.cancelled)
        (state,) = self.requests([prompt], params, options, param, plan.constraint, plan.marker_ids)
        state.layout, state.prompt_text = plan.layout, rendered.text
        state.media_bytes = rendered.media_bytes
        return state

    def requests(
        self,
        prompts: Iterable[Sequence[int] | Prompt],
        params: SamplingParams,
        options: RequestOptions = _PLAIN,
        param: str = "prompt",
        constraint: Constraint | None = None,
        marker_ids: tuple[int, ...] = (),
    ) -> Iterator[RequestState]:
        """One for each prompt. A reply ends at the context's limit whatever `max_tokens` says.

        The options are checked once, as their lists of ids may be long.
        """
        grammar_field = constraint.field if constraint else PARAM
        with blaming(grammar_field):
            params = replace(params, structured_outputs=constraint.params) if constraint else checked_copy(params)
        priority = _check.integer("priority", options.priority, -(2**63), 2**63 - 1)
        cache_salt = _checked_salt(options.cache_salt)
        self._check_params(params)
        grammar = grammar_source(params.structured_outputs) if params.structured_outputs else None
        core_params = self._for_the_core(params)
        for given in prompts:
            prompt = given if isinstance(given, Prompt) else Prompt(given)
            if prompt.mm_features and params.truncate_prompt_tokens is not None:
                raise RequestError(
                    "A prompt with images or audio cannot be truncated. Shorten it.", "truncate_prompt_tokens"
                )
            token_ids = self._checked_prompt(self._truncated(prompt.token_ids, params), param)
            room = self._info.max_model_len - len(token_ids)
            if params.min_tokens > room:
                raise _check.refuse("min_tokens", params.min_tokens, f"at most {room:,}, the room left in the context")
            max_tokens = room if params.max_tokens is None else min(int(params.max_tokens), room)
            max_tokens = min(max_tokens, self._info.defaults.max_tokens_cap or room)
            seed = self._draw_seed(cache_salt) if params.seed is None else params.seed
            request = EngineCoreRequest(
                id=next(_request_ids),
                prompt_token_ids=token_ids,
                mm_features=tuple(prompt.mm_features),
                params=core_params,
                choices=[Choice(index, _choice_seed(seed, index)) for index in range(params.n)],
                max_tokens=max_tokens,
                min_tokens=min(max_tokens, self._min_tokens(params, len(token_ids))),
                grammar=grammar,
                grammar_after_token=constraint.after_token if constraint else None,
                marker_ids=marker_ids,
                lora_id=options.lora.id if options.lora else None,
                priority=priority,
                cache_salt=cache_salt.encode("unicode_escape").decode(),  # The codec takes no lone surrogate.
            )
            yield RequestState(
                request, self._tokenizer.token_text, grammar_field, options.lora, seed, params.seed is None
            )

    def return_seeds(self, refused: Sequence[RequestState]) -> None:
        """The next requests get them, so that what the core refuses leaves the engine's `seed` where it was."""
        for state in reversed(refused):
            salt = state.request.cache_salt.encode().decode("unicode_escape")
            if state.is_seed_drawn and self._seed is not None and salt in self._seeds:
                self._returned_seeds.setdefault(salt, []).append(state.seed)

    def _for_the_core(self, params: SamplingParams) -> SamplingParams:
        """With the checkpoint's defaults filled in, and only plain values that fit in 64 bits."""
        defaults, plain = self._info.defaults, copy(params)
        is_greedy = params.top_p == 0 or (defaults.greedy and isinstance(params.temperature, Default))
        plain.temperature, plain.top_p = 0.0 if is_greedy else float(params.temperature), params.top_p or 1.0
        # They stand for the end of sequence, and would cut a structured reply short.
        if params.stop is None and not (params.ignore_eos or params.structured_outputs):
            plain.stop = defaults.stop_strings
        plain.stop = [stop for stop in plain.stop or () if not _SURROGATE.search(stop)]  # No reply can hold one.
        plain.top_k, plain.min_tokens = min(params.top_k, self._info.vocab_size), int(params.min_tokens)
        plain.seed = plain.max_tokens = plain.truncate_prompt_tokens = plain.structured_outputs = None
        return plain

    def _min_tokens(self, params: SamplingParams, prompt_len: int) -> int:
        """The checkpoint's gives way to rules that might leave nothing but the end."""
        if not isinstance(params.min_tokens, Default) or params.structured_outputs or params.allowed_token_ids:
            return int(params.min_tokens)
        return max(self._info.defaults.min_new_tokens, self._info.defaults.min_length - prompt_len)

    def _draw_seed(self, cache_salt: str) -> int:
        """With the engine's `seed`, each salt has a sequence of its own, which no other can follow or advance."""
        if self._seed is None or (cache_salt not in self._seeds and len(self._seeds) > MAX_SEEDED_SALTS):
            return secrets.randbits(53)  # A reply reports it, and many readers of JSON hold no more.
        if cache_salt not in self._seeds:
            key = f"{self._seed} {cache_salt}".encode(errors="surrogatepass")
            self._seeds.setdefault(cache_salt, random.Random(key))
        with suppress(KeyError, IndexError):
            return self._returned_seeds[cache_salt].pop()
        return self._seeds[cache_salt].getrandbits(64)

    def _check_characters(self, text: str, param: str) -> None:
        """Before tokenizing, which would take long on a huge text."""
        if len(text) > self._info.max_model_len * self._tokenizer.max_token_chars:
            raise self._too_long(f"{len(text):,} characters", param)

    def _truncated(self, token_ids: Sequence[int], params: SamplingParams) -> Sequence[int]:
        if (kept := params.truncate_prompt_tokens) is None:
            return token_ids
        reply_tokens = params.max_tokens or 1
        if isinstance(reply_tokens, Default) and reply_tokens >= self._info.max_model_len:
            reply_tokens = params.min_tokens or 1
        if kept == -1 and (kept := self._info.max_model_len - reply_tokens) < 1:
            raise _check.refuse(
                "max_tokens", params.max_tokens, f"below {self._info.max_model_len:,}, the context's length"
            )
        return token_ids[-kept:] if params.truncation_side == "left" else token_ids[:kept]

    def _checked_prompt(self, token_ids: Sequence[int], param: str) -> list[int]:
        if len(token_ids) == 0:
            raise RequestError("The prompt is empty. Give at least one token.", param)
        if len(token_ids) >= self._info.max_model_len:
            raise self._too_long(f"{len(token_ids)} tokens > {self._info.max_model_len - 1} maximum", param)
        return self._known_ids(param, token_ids)

    def _check_params(self, params: SamplingParams) -> None:
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            self._known_ids(name, getattr(params, name) or ())
        if isinstance(self._tokenizer, NoTokenizer):
            for name in ("stop", "bad_words", "structured_outputs"):
                if getattr(params, name):
                    raise needs_tokenizer(name, name)
        for word in params.bad_words or ():
            check_unicode(word, "bad_words")
        for name in ("prompt_logprobs",) if params.logprob_token_ids else ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._max_logprobs:
                raise _check.refuse(name, getattr(params, name), f"at most {self._max_logprobs} (see max_logprobs)")

    def _known_ids(self, name: str, token_ids: Iterable[int]) -> list[int]:
        check = Checks(lambda message, _: RequestError(message, name))
        size = self._info.vocab_size
        return [
            token if type(token) is int and 0 <= token < size else check.integer(f"An id in {name}", token, 0, size - 1)
            for token in token_ids
        ]

    def _too_long(self, length: str, param: str) -> RequestError:
        """Clients look for these words, and read the numbers, before they shorten a conversation."""
        return RequestError(
            f"This model's maximum context length is {self._info.max_model_len} tokens, reply included, and the "
            f"prompt is too long: {length}. Shorten it.",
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
