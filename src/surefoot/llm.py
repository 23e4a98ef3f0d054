"""The Python way in."""

import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from numbers import Integral
from types import SimpleNamespace, TracebackType
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from surefoot.config.checks import Checks
from surefoot.config.options import EngineOptions
from surefoot.errors import EngineError, RequestError, warn_once
from surefoot.frontend.chat import ChatRequest
from surefoot.frontend.inproc_client import InprocClient
from surefoot.frontend.input_processor import InputProcessor, RequestOptions
from surefoot.frontend.lora import KnownLoRAs, LoadedLoRA, LoRARequest
from surefoot.frontend.output_processor import RequestState
from surefoot.frontend.prompts import Prompt, encode_prompt, tokenization
from surefoot.frontend.weights.updates import NewWeights, WeightUpdates
from surefoot.multimodal import inputs as multimodal
from surefoot.outputs import RequestOutput, append_delta
from surefoot.sampling_params import SamplingParams, checked_copy
from surefoot.tokenizer.pretrained import PreTrainedTokenizer
from surefoot.tokenizer.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRAs = LoRARequest | Sequence[LoRARequest | None] | None
Priority = int | Sequence[int] | None
Progress = bool | Callable[..., Any]  # A function makes the bar, as `tqdm` does.

_log = logging.getLogger(__name__)
_check = Checks(RequestError)


class _Request(NamedTuple):
    prompt: Sequence[int] | multimodal.Prompt
    params: SamplingParams
    options: RequestOptions


class LLM:
    """A loaded model. The keywords are the flags of `surefoot serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = InprocClient.open(EngineOptions.from_keywords(model, options))
        self._updates = WeightUpdates(self._engine)
        (parts := ExitStack()).callback(self._updates.close)
        parts.callback(self._engine.close)
        self._close = weakref.finalize(self, parts.close)
        self._known_loras = KnownLoRAs(self._engine.load_lora)
        self._with_chat_format = lru_cache(maxsize=4)(self._engine.tokenizer.with_chat_format)
        self._request_ids = itertools.count()
        self._lock = threading.Lock()
        self._process = os.getpid()
        self.model_config = self._engine.model_config
        self.llm_engine = SimpleNamespace(model_config=self.model_config)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = False,
        lora_request: LoRAs = None,
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: a string, a list of ids, a `TextPrompt` or a `TokensPrompt`."""
        self._check_processor_kwargs(mm_processor_kwargs)
        add_special_tokens, truncation = tokenization(tokenization_kwargs, add_special_tokens=True)
        encode = partial(encode_prompt, self._engine.inputs)
        encoded = [encode(prompt, add_special_tokens, mm_processor_kwargs) for prompt in _each_prompt(prompts)]
        settings = self._settings(len(encoded), sampling_params, lora_request, priority)
        requests = [
            _Request(each.prompt, params, replace(options, cache_salt=each.cache_salt))
            for each, (params, options) in zip(encoded, settings, strict=True)
        ]
        states: list[RequestState] = []
        # Neighbours with the same settings have them checked once.
        for _, (first, *rest) in itertools.groupby(requests, lambda each: (id(each.params), each.options)):
            alike, params = [each.prompt for each in (first, *rest)], checked_copy(first.params, **truncation)
            states += self._engine.inputs.requests(alike, params, first.options)
        return self._run(states, [prompt.text for prompt in encoded], use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: Progress = False,
        lora_request: LoRAs = None,
        *,
        priority: Priority = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of a list of them. A call of a tool is part of the reply's text."""
        self._check_processor_kwargs(mm_processor_kwargs)
        add_special_tokens, truncation = tokenization(tokenization_kwargs, add_special_tokens=False)
        tokenizer, inputs = self._chat_format(chat_template, chat_template_content_format)
        common = ChatRequest(
            messages=(),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            add_special_tokens=add_special_tokens,
            template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        if tools:
            common = replace(common, tools=_checked_tools(tools), tool_choice="auto")
        common = common.with_parsers(tokenizer)
        several = isinstance(messages, list | tuple) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        settings = self._settings(len(conversations), sampling_params, lora_request, priority)
        states, are_parsed = [], []
        for conversation, (params, options) in zip(conversations, settings, strict=True):
            chat, params = replace(common, messages=conversation), checked_copy(params, **truncation)
            if params.structured_outputs:  # It holds the whole text. A strict tool's grammar would take its place.
                chat = replace(chat, tool_choice="none", reasoning_parser=None)
            states.append(inputs.chat(chat, params, options))
            # A family whose parser is always on cannot be read with its markers merely skipped.
            are_parsed.append(chat.reasoning_parser is not None and params.skip_special_tokens and not tools)
        results = self._run(states, [state.prompt_text for state in states], use_tqdm)
        for state, result in itertools.compress(zip(states, results, strict=True), are_parsed):
            for reply in result.outputs:
                state.split_reasoning(reply)
        return results

    def get_tokenizer(self) -> PreTrainedTokenizer:
        """It acts as transformers' does."""
        return self._engine.pretrained_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses."""
        return self._engine.inputs.sampling_params({})

    def graph_report(self) -> dict[str, Any]:
        """What was captured and why, and by which path the steps so far ran."""
        return self._engine.graph_report()

    def update_weights(self, request: NewWeights, weight_version: str | None = None) -> None:
        """Takes a folder, a state dict, (name, tensor) pairs, or `{"update_info": ...}` for tensors that are broadcast.

        They must be all of the model's, unless `start_weight_update` has opened an update for them to join. After a
        `RequestError` the weights are as they were.
        """
        with self._turn():
            self._updates.update(request, weight_version)

    def start_weight_update(self) -> None:
        self._updates.start()

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        with self._turn():
            self._updates.finish(weight_version)

    def init_weight_transfer_engine(self, request: Mapping[str, Any]) -> None:
        """Joins the group of torch.distributed that `request["init_info"]` names, and waits until that is whole."""
        self._updates.init_transfer(request.get("init_info"))

    def shutdown_weight_transfer_engine(self) -> None:
        self._updates.shutdown_transfer()

    def update_weight_version(self, new_version: str) -> None:
        self._updates.set_version(new_version)

    def get_weight_version(self) -> str:
        return self._engine.weights.label

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """The only method is "reload_weights", from `weights_path` or from the model's own files."""
        with self._turn():
            return self._updates.collective_rpc(method, args, kwargs or {})

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """No answer changes by it, and an update of the weights does it anyway."""
        with self._turn():
            return self._engine.reset_prefix_cache(preempt=True)

    def close(self) -> None:
        """Stops the engine's threads. It also happens when the object is collected."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise EngineError("This LLM was made before a fork, which its threads did not survive. Make a new one.")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._check_process()
        with self._lock:
            yield

    def _chat_format(self, template: str | None, content_format: str) -> tuple[Tokenizer, InputProcessor]:
        content_format = _check.choice("chat_template_content_format", content_format, ("auto", "string", "openai"))
        if (template is None and content_format == "auto") or self._engine.options.skip_tokenizer_init:
            return self._engine.tokenizer, self._engine.inputs
        source = None if template is None else _check.text("chat_template", template)
        tokenizer = self._with_chat_format(source, None if content_format == "auto" else content_format)
        return tokenizer, self._engine.inputs.with_tokenizer(tokenizer)

    def _check_processor_kwargs(self, given: object) -> None:
        if given and not self._engine.info.images:
            warn_once(_log, "mm_processor_kwargs has no effect, as this model takes no images.")

    def _run(
        self, states: Sequence[RequestState], texts: Sequence[str | None], progress: Progress
    ) -> list[RequestOutput]:
        prepared = self._engine.prepare(states)
        replies = {state: state.empty_replies() for state in states}
        make_bar = progress if callable(progress) else partial(tqdm, disable=not progress)
        with self._turn(), closing(make_bar(total=sum(map(len, replies.values())), unit="reply")) as bar:
            for update in self._engine.run([prepared]):
                append_delta(replies[update.state][update.delta.index], update.delta)
                bar.update(update.final)
        pairs = zip(states, texts, strict=True)
        return [state.output(text, replies[state], str(next(self._request_ids))) for state, text in pairs]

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
        self, count: int, params: Params, lora_request: LoRAs, priority: Priority
    ) -> list[tuple[SamplingParams, RequestOptions]]:
        """For each prompt."""
        self._check_process()
        loras = self._loras(lora_request, count)
        if params is None:
            params = self.get_default_sampling_params()
        if priority is None or isinstance(priority, Integral):
            priority = [0 if priority is None else int(priority)] * count
        if not isinstance(priority, Sequence) or len(priority) != count:
            raise RequestError(f"priority must be an integer, or a list of {count}: one for each prompt.", "priority")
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


def _checked_tools(tools: Any) -> list[Mapping[str, Any]]:
    """As the server gives them to a template: in OpenAI's form and order, without nulls. A bare function is taken."""

    def ordered(fields: Mapping[str, Any], *first: str) -> dict[str, Any]:
        return {name: value for name, value in {**dict.fromkeys(first), **fields}.items() if value is not None}

    checked: list[Mapping[str, Any]] = []
    each: Sequence[Any] = tools if isinstance(tools, list | tuple) else [None]
    for given in each:
        tool: Any = given if isinstance(given, Mapping) and "function" in given else {"function": given}
        if not isinstance(function := tool["function"], Mapping) or not isinstance(function.get("name"), str):
            raise _check.refuse("tools", tools, 'a list of {"type": "function", "function": {"name": ...}}')
        function = ordered(function, "name", "description", "parameters", "strict")
        checked.append(ordered({"type": "function", **tool, "function": function}, "type", "function"))
    return checked


def _each_prompt(prompts: object) -> Sequence[object]:
    if not isinstance(prompts, list | tuple) or (prompts and isinstance(prompts[0], Integral)):
        return [prompts]
    return prompts
