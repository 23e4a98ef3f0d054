"""The Python way in for a program with an event loop."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from surefoot.config.checks import Checks
from surefoot.config.options import EngineOptions
from surefoot.errors import EngineError, RequestError
from surefoot.frontend.async_client import AsyncEngineClient, EvictedError
from surefoot.frontend.client import Prepared
from surefoot.frontend.input_processor import RequestOptions
from surefoot.frontend.lora import KnownLoRAs, LoadedLoRA, LoRARequest
from surefoot.frontend.output_processor import Update
from surefoot.frontend.prompts import Prompt, encode_prompt, tokenization
from surefoot.frontend.weights.updates import NewWeights, WeightUpdates
from surefoot.host.threads import off_the_loop
from surefoot.outputs import CompletionOutput, RequestOutput, append_delta, snapshot
from surefoot.sampling_params import RequestOutputKind, SamplingParams, checked_copy

if TYPE_CHECKING:
    from surefoot.tokenizer.pretrained import PreTrainedTokenizer

_check = Checks(RequestError)


class AsyncEngineArgs(SimpleNamespace):
    """`model`, and the keywords of `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model=model, **options)


class AsyncLLM:
    """A model whose cores run in processes of their own, as a server's do. One event loop at a time may use it."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Waits until the model is loaded."""
        self._engine = AsyncEngineClient.open(EngineOptions.from_keywords(model, options))
        self._updates = WeightUpdates(self._engine)
        self._engine.pool.on_close = self._updates.close
        self._close = weakref.finalize(self, self._engine.close)
        self._known_loras = KnownLoRAs(self._engine.load_lora)
        self._added_loras: dict[int, LoadedLoRA] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._preparing: dict[object, str] = {}  # The ids of the requests that the engine has yet to get.
        self.model_config = self._engine.model_config

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields as `sampling_params.output_kind` says. Closing the generator aborts the request."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop = loop
            self._engine.start()
        request_id, ticket = _check.text("request_id", request_id), object()
        self._preparing[ticket] = request_id
        try:
            given = checked_copy(sampling_params)
            text, prepared = await asyncio.to_thread(
                self._prepare, prompt, given, lora_request, priority, tokenization_kwargs
            )
        finally:
            is_aborted = self._preparing.pop(ticket, None) is None
        (state,), kind = prepared.states, given.output_kind
        replies, output = state.empty_replies(), partial(state.output, text, request_id=request_id)

        def added(updates: Iterable[Update]) -> list[CompletionOutput]:
            for update in updates:
                append_delta(replies[update.delta.index], update.delta)
            return replies

        with self._engine.add(prepared, kind is not RequestOutputKind.FINAL_ONLY, ids=[request_id]) as queue:
            if is_aborted:
                self._engine.pool.finish(prepared.requests)
            try:
                if kind is RequestOutputKind.FINAL_ONLY:
                    yield output(added(await queue.whole()))
                    return
                unfinished = len(replies)
                async for batch in queue.batches():
                    if kind is RequestOutputKind.CUMULATIVE:
                        yield output(list(map(snapshot, added(batch))))
                        continue
                    unfinished -= sum(update.final for update in batch)
                    changed = {update.delta.index for update in batch}
                    yield replace(
                        output([each for each in added(batch) if each.index in changed]), finished=not unfinished
                    )
                    replies = state.empty_replies()
            except EvictedError as error:
                raise EngineError(f"The engine holds at most {error}. Run fewer at once.") from None

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their generators end with the `finish_reason` "abort". An unknown id is ignored."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        self._preparing = {ticket: own for ticket, own in self._preparing.items() if own not in ids}
        self._engine.abort(ids)

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """New requests wait. Those that are open end now (abort), run to their ends (wait), or wait too (keep)."""
        if mode == "abort":
            self._preparing = {}
        await off_the_loop(self._engine.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        self._engine.resume()

    async def is_paused(self) -> bool:
        return self._engine.is_paused

    async def wait_for_requests_to_drain(self, drain_timeout: float = 300) -> None:
        """Raises `TimeoutError` if some are still open after that many seconds."""
        async with asyncio.timeout(drain_timeout):
            while self._preparing or self._engine.has_requests:
                await asyncio.sleep(0.01)

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """False if requests are running and may not start again."""
        return await off_the_loop(self._engine.reset_prefix_cache, bool(reset_running_requests))

    async def update_weights(self, request: NewWeights, weight_version: str | None = None) -> None:
        """As `LLM.update_weights`. Unless the engine is paused, open requests first end on the old weights."""
        await off_the_loop(self._updates.update, request, weight_version)

    async def start_weight_update(self) -> None:
        await off_the_loop(self._updates.start)

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        await off_the_loop(self._updates.finish, weight_version)

    async def init_weight_transfer_engine(self, request: Mapping[str, Any]) -> None:
        await off_the_loop(self._updates.init_transfer, request.get("init_info"))

    async def shutdown_weight_transfer_engine(self) -> None:
        await off_the_loop(self._updates.shutdown_transfer)

    async def update_weight_version(self, new_version: str) -> None:
        await off_the_loop(self._updates.set_version, new_version)

    async def get_weight_version(self) -> str:
        return self._engine.weights.label

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """As `LLM.collective_rpc`."""
        return await off_the_loop(self._updates.collective_rpc, method, args, kwargs or {})

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads it now. Requests with its `lora_int_id` then get what was read, until it is removed or added again."""
        lora = await off_the_loop(self._engine.load_lora, _checked_lora(lora_request).lora_path, "lora_request")
        self._added_loras[lora_request.lora_int_id] = lora
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        return self._added_loras.pop(lora_id, None) is not None

    async def list_loras(self) -> set[int]:
        return set(self._added_loras)

    async def check_health(self) -> None:
        if self._engine.error:
            raise self._engine.pool.stopped()

    def get_tokenizer(self) -> "PreTrainedTokenizer":
        """It acts as transformers' does."""
        return self._engine.pretrained_tokenizer

    def shutdown(self) -> None:
        """Ends the engine's processes. It also happens when the object is collected."""
        self._close()

    def _prepare(
        self, prompt: Prompt, params: SamplingParams, lora_request: LoRARequest | None, priority: int, kwargs: object
    ) -> tuple[str | None, Prepared]:
        add_special_tokens, truncation = tokenization(kwargs, add_special_tokens=True)
        encoded, lora = encode_prompt(self._engine.inputs, prompt, add_special_tokens), None
        if lora_request is not None:
            lora = self._added_loras.get(_checked_lora(lora_request).lora_int_id)
            lora = lora or self._known_loras.load(lora_request.lora_path, "lora_request")
        options = RequestOptions(priority, encoded.cache_salt, lora)
        states = self._engine.inputs.requests([encoded.prompt], replace(params, **truncation), options)
        return encoded.text, self._engine.prepare(states)


def _checked_lora(given: object) -> LoRARequest:
    if not isinstance(given, LoRARequest):
        raise _check.refuse("lora_request", given, "a LoRARequest")
    return given
