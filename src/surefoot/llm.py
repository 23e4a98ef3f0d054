"""The Python way in."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from itertools import groupby
from numbers import Integral
from types import TracebackType
from typing import Any, Self

from tqdm import tqdm

from surefoot.config.options import EngineOptions
from surefoot.errors import EngineError, RequestError
from surefoot.frontend.chat import ChatRequest
from surefoot.frontend.client import InprocClient
from surefoot.frontend.input_processor import RequestOptions
from surefoot.frontend.lora import KnownLoRAs, LoadedLoRA, LoRARequest
from surefoot.frontend.output_processor import RequestState
from surefoot.outputs import RequestOutput, append_delta
from surefoot.sampling_params import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRAs = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A loaded model. The keywords are the flags of `surefoot serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = InprocClient.open(EngineOptions.from_keywords(model, options))
        self._close = weakref.finalize(self, self._engine.close)
        self._known_loras = KnownLoRAs(self._engine.load_lora)
        self._lock = threading.Lock()
        self._process = os.getpid()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        priority: Sequence[int] | None = None,
        lora_request: LoRAs = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: a string, a list of ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`."""
        encoded = [self._encode(prompt) for prompt in _each_prompt(prompts)]
        each = zip(encoded, self._settings(len(encoded), sampling_params, lora_request, priority), strict=True)
        states: list[RequestState] = []
        # Neighbours with the same settings have them checked once.
        for _, alike in groupby(each, lambda pair: id(pair[1])):
            prompts_alike, settings = zip(*alike, strict=True)
            states += self._engine.inputs.requests([token_ids for _, token_ids in prompts_alike], *settings[0])
        return self._run(states, [text for text, _ in encoded], use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        lora_request: LoRAs = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of a list of them."""
        several = isinstance(messages, list | tuple) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        settings, states = self._settings(len(conversations), sampling_params, lora_request), []
        for conversation, (params, options) in zip(conversations, settings, strict=True):
            chat = ChatRequest(
                messages=conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_kwargs=chat_template_kwargs,
            )
            states.append(self._engine.inputs.chat(chat, params, options))
        return self._run(states, [state.prompt_text for state in states], use_tqdm)

    def graph_report(self) -> dict[str, Any]:
        """What was captured and why, and by which path the steps so far ran."""
        return self._engine.graph_report()

    def close(self) -> None:
        """Stops the engine's threads. It also happens when the object is collected."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _encode(self, prompt: object) -> tuple[str | None, Sequence[int]]:
        if isinstance(prompt, Mapping) and set(prompt) in ({"prompt"}, {"prompt_token_ids"}):
            (prompt,) = prompt.values()
        if isinstance(prompt, str):
            return prompt, self._engine.inputs.encode(prompt)
        if isinstance(prompt, list | tuple):
            return None, prompt
        raise RequestError(
            f"A prompt must be a string, a list of ids, or a dict with only 'prompt' or 'prompt_token_ids', "
            f"not a {type(prompt).__name__} like this one.",
            "prompt",
        )

    def _run(self, states: Sequence[RequestState], texts: Sequence[str | None], progress: bool) -> list[RequestOutput]:
        prepared = self._engine.prepare(states)
        replies = {state: state.empty_replies() for state in states}
        with self._lock, tqdm(total=sum(map(len, replies.values())), unit="reply", disable=not progress) as bar:
            for update in self._engine.run([prepared]):
                append_delta(replies[update.state][update.delta.index], update.delta)
                bar.update(update.final)
        return [
            RequestOutput(text, state.request.prompt_token_ids, outputs, state.num_cached_tokens, state.prompt_logprobs)
            for text, (state, outputs) in zip(texts, replies.items(), strict=True)
        ]

    def _loras(self, given: LoRAs, count: int) -> list[LoadedLoRA | None]:
        each: Sequence[Any] = given if isinstance(given, list | tuple) else [given] * count
        if len(each) != count or not all(request is None or isinstance(request, LoRARequest) for request in each):
            raise RequestError(
                f"lora_request must be a LoRARequest, or a list of {count} with None for the base.", "lora_request"
            )
        paths = [request.lora_path if request else None for request in each]
        read = {path: self._known_loras.load(path, "lora_request") for path in dict.fromkeys(paths) if path is not None}
        return [None if path is None else read[path] for path in paths]

    def _settings(
        self, count: int, params: Params, lora_request: LoRAs, priority: Sequence[int] | None = None
    ) -> list[tuple[SamplingParams, RequestOptions]]:
        """For each prompt. It is one object where all have the same."""
        if os.getpid() != self._process:
            raise EngineError("This LLM was made before a fork, which its threads did not survive. Make a new one.")
        loras = self._loras(lora_request, count)
        if params is None:
            params = self._engine.inputs.sampling_params({})
        if priority is None:
            if not isinstance(params, Sequence) and len(set(loras)) == 1:
                return [(params, RequestOptions(lora=loras[0]))] * count
            priority = [0] * count
        if not isinstance(priority, Sequence) or len(priority) != count:
            raise RequestError(f"priority must be a list of {count} integers, one for each prompt.", "priority")
        if not isinstance(params, Sequence):
            params = [params] * count
        if len(params) != count:
            raise RequestError(
                f"There are {count} prompts and {len(params)} sampling_params. Give one for all, or one each.",
                "sampling_params",
            )
        return [
            (own_params, RequestOptions(own_priority, lora=lora))
            for own_params, own_priority, lora in zip(params, priority, loras, strict=True)
        ]


def _each_prompt(prompts: object) -> Sequence[object]:
    if not isinstance(prompts, list | tuple) or (prompts and isinstance(prompts[0], Integral)):
        return [prompts]
    return prompts
