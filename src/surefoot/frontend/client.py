"""How the front end reaches an engine core, wherever that runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from surefoot.config.options import EngineOptions
from surefoot.engine.messages import CoreStatus, EngineCoreOutput, EngineInfo, WeightFiles
from surefoot.errors import RequestError
from surefoot.frontend.chat import blamed
from surefoot.frontend.input_processor import InputProcessor
from surefoot.frontend.lora import LoadedLoRA
from surefoot.frontend.output_processor import RequestState, Update, WeightVersion
from surefoot.tokenizer.absent import needs_tokenizer
from surefoot.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from surefoot.tokenizer.pretrained import PreTrainedTokenizer


@dataclass(frozen=True, eq=False)
class Prepared:
    """Requests that the core has accepted and not begun. Dropping it withdraws them."""

    states: Sequence[RequestState]
    requests: Sequence[Any]  # In the form that its client adds them in.
    grammar: object  # Stands for their compiled grammar, which other requests may share.
    grammar_bytes: int


class EngineClient(ABC):
    """What all clients have. Any thread may use these methods."""

    restarts_cores = False

    def __init__(self, options: EngineOptions, info: EngineInfo, tokenizer: Tokenizer) -> None:
        self.options = options
        self.info = info
        self.tokenizer = tokenizer
        self.inputs = InputProcessor(info, tokenizer, options)
        self.weights = WeightVersion("default", info.fingerprint)
        # Where vLLM's programs look for the context's length.
        self.model_config = SimpleNamespace(model=options.model, max_model_len=info.max_model_len)

    @cached_property
    def pretrained_tokenizer(self) -> "PreTrainedTokenizer":
        from surefoot.tokenizer.pretrained import PreTrainedTokenizer  # It imports torch.

        if self.options.skip_tokenizer_init:
            raise needs_tokenizer("get_tokenizer", "tokenizer")
        return PreTrainedTokenizer(self.tokenizer)

    def prepare(self, states: Iterable[RequestState]) -> Prepared:
        """Has the core compile their grammars, which may take seconds. It accepts all of them, or raises."""
        states = list(states)
        if not states:
            return Prepared([], [], None, 0)
        try:
            return self._prepare(states)
        except RequestError as error:
            self.inputs.return_seeds(states)
            raise blamed(error, states[0].grammar_field) from None

    def load_lora(self, path: object, param: str) -> LoadedLoRA:
        return LoadedLoRA(self._load_lora, self._unload_lora, path, param)

    @abstractmethod
    def core_statuses(self) -> dict[int, CoreStatus]:
        """By the number of the engine, for those that are ready."""

    @abstractmethod
    def update_weights(self, files: WeightFiles, label: str) -> None:
        """One at a time. After a `RequestError` the weights are as they were."""

    @abstractmethod
    def reset_prefix_cache(self, preempt: bool) -> bool:
        """False if requests are running and may not be preempted."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _prepare(self, states: Sequence[RequestState]) -> Prepared: ...

    @abstractmethod
    def _load_lora(self, lora_id: int, path: str, param: str) -> str:
        """Gives its digest."""

    @abstractmethod
    def _unload_lora(self, lora_id: int) -> None: ...


class BlockingClient(EngineClient):
    """One thread at a time uses the methods that it adds."""

    def __init__(self, options: EngineOptions, info: EngineInfo, tokenizer: Tokenizer) -> None:
        super().__init__(options, info, tokenizer)
        self._states: dict[int, RequestState] = {}
        self._unfinished: dict[int, int] = {}  # The number of each request's choices.

    def add(self, prepared: Prepared) -> None:
        for state in prepared.states:
            self._states[state.request.id], self._unfinished[state.request.id] = state, len(state.request.choices)
        self._submit(prepared.requests)

    def outputs(self) -> list[Update]:
        """Those of one step."""
        updates = []
        for output in self._next_outputs():
            updates.append(self._states[output.id].receive(output, self.weights))
            if output.finished:
                self._unfinished[output.id] -= 1
                if not self._unfinished[output.id]:
                    del self._states[output.id], self._unfinished[output.id]
        return updates

    def run(
        self, work: Iterable[Prepared], width: int = 1, has_room: Callable[[], bool] = lambda: True
    ) -> Generator[Update, None, None]:
        """Runs all of `work` to its end, taking the next only while fewer than `width` requests are unfinished.

        While `has_room` says no, none is taken unless the core would go idle. An error, Ctrl-C or closing the iterator
        leaves the core idle and usable.
        """
        waiting = iter(work)

        def top_up() -> None:
            while len(self._states) < width and (not self._states or has_room()) and (more := next(waiting, None)):
                self.add(more)

        try:
            top_up()
            while self._has_work():
                for update in self.outputs():
                    if update.error:
                        raise update.error
                    yield update
                top_up()
        except BaseException:
            self._states.clear()
            self._unfinished.clear()
            self._drop_all()
            raise

    def _has_work(self) -> bool:
        return bool(self._states)

    @abstractmethod
    def _submit(self, requests: Sequence[Any]) -> None: ...

    @abstractmethod
    def _next_outputs(self) -> list[EngineCoreOutput]: ...

    @abstractmethod
    def _drop_all(self) -> None: ...
