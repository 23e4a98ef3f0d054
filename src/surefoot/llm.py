"""The Python way in."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from types import TracebackType
from typing import Any, Self

from tqdm import tqdm

from surefoot.checkpoint.lora import LoRAAdapter
from surefoot.config.options import EngineOptions
from surefoot.engine.core import EngineCore
from surefoot.engine.lora import KnownLoRAs, LoRARequest
from surefoot.engine.streaming import stream_updates
from surefoot.errors import EngineError, RequestError
from surefoot.multimodal.inputs import Prompt as EncodedPrompt
from surefoot.outputs import CompletionOutput, RequestOutput, append_delta
from surefoot.sampling_params import SamplingParams
from surefoot.scheduler.request import Request

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRAs = LoRARequest | Sequence[LoRARequest | None] | None
_Encoded = Sequence[int] | EncodedPrompt


class LLM:
    """A loaded model. The keywords are the flags of `surefoot serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = EngineCore(EngineOptions.from_keywords(model, options))
        self._close = weakref.finalize(self, self._engine.close)
        self._known_loras = KnownLoRAs(self._engine.loras)
        self._turn = threading.Lock()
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
        return self._run(encoded, sampling_params, use_tqdm, lora_request, priority)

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
        prompts = []
        for conversation in conversations:
            chat = self._engine.tokenizer.read_chat(
                conversation, add_generation_prompt, continue_final_message, chat_template_kwargs
            )
            prompts.append((chat.text, self._engine.intake.encode_chat(chat)))
        return self._run(prompts, sampling_params, use_tqdm, lora_request)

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
            return prompt, self._engine.intake.encode(prompt)
        if isinstance(prompt, list | tuple):
            return None, prompt
        raise RequestError(
            f"A prompt must be a string, a list of ids, or a dict with only 'prompt' or 'prompt_token_ids', "
            f"not a {type(prompt).__name__} like this one.",
            "prompt",
        )

    def _run(
        self,
        prompts: Sequence[tuple[str | None, _Encoded]],
        params: Params,
        progress: bool,
        lora_request: LoRAs,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        if os.getpid() != self._process:
            raise EngineError("This LLM was made before a fork, which its threads did not survive. Make a new one.")
        results = []
        homes: dict[Request, RequestOutput] = {}
        requests = self._requests(
            [ids for _, ids in prompts], params, priority, self._loras(lora_request, len(prompts))
        )
        for (text, _), choices in zip(prompts, requests, strict=True):
            outputs = [CompletionOutput(choice.reply.index) for choice in choices]
            first = choices[0]
            results.append(RequestOutput(text, first.prompt_token_ids, outputs, prompt_logprobs=first.prompt_logprobs))
            homes |= dict.fromkeys(choices, results[-1])
        with self._turn, tqdm(total=len(homes), unit="reply", disable=not progress) as bar:
            for update in stream_updates(self._engine, list(homes)):
                result, delta = homes[update.request], update.delta
                append_delta(result.outputs[delta.index], delta)
                if delta.index == 0:
                    result.num_cached_tokens = update.request.cached_tokens
                bar.update(update.final)
        return results

    def _loras(self, given: LoRAs, count: int) -> list[LoRAAdapter | None]:
        each: Sequence[Any] = given if isinstance(given, list | tuple) else [given] * count
        if len(each) != count or not all(request is None or isinstance(request, LoRARequest) for request in each):
            raise RequestError(
                f"lora_request must be a LoRARequest, or a list of {count} with None for the base.", "lora_request"
            )
        paths = [request.lora_path if request else None for request in each]
        read = {path: self._known_loras.read(path, "lora_request") for path in dict.fromkeys(paths) if path is not None}
        return [None if path is None else read[path] for path in paths]

    def _requests(
        self,
        prompts: Sequence[_Encoded],
        params: Params,
        priority: Sequence[int] | None,
        loras: Sequence[LoRAAdapter | None],
    ) -> Iterable[list[Request]]:
        if params is None:
            params = SamplingParams(**self._engine.sampling_defaults)
        if priority is None:
            if not isinstance(params, Sequence) and len(set(loras)) == 1:
                return self._engine.intake.requests_for_each(prompts, params, lora=loras[0])
            priority = [0] * len(prompts)
        if not isinstance(priority, Sequence) or len(priority) != len(prompts):
            raise RequestError(f"priority must be a list of {len(prompts)} integers, one for each prompt.", "priority")
        if not isinstance(params, Sequence):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(
                f"There are {len(prompts)} prompts and {len(params)} sampling_params. Give one for all, or one each.",
                "sampling_params",
            )
        return [
            self._engine.intake.requests(prompt, own_params, priority=own_priority, lora=lora)
            for prompt, own_params, own_priority, lora in zip(prompts, params, priority, loras, strict=True)
        ]


def _each_prompt(prompts: object) -> Sequence[object]:
    if not isinstance(prompts, list | tuple) or (prompts and isinstance(prompts[0], Integral)):
        return [prompts]
    return prompts
