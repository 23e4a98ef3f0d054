"""How the front end reaches an engine core, and the client that steps one in the caller's own thread."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from surefoot.config.options import EngineOptions
from surefoot.engine.core import EngineCore
from surefoot.engine.messages import Stats
from surefoot.errors import RequestError
from surefoot.frontend.chat import blamed
from surefoot.frontend.input_processor import InputProcessor
from surefoot.frontend.lora import LoadedLoRA
from surefoot.frontend.output_processor import RequestState, Update
from surefoot.scheduler.request import Request


@dataclass(frozen=True, eq=False)
class Prepared:
    """Requests that the core has accepted and not begun. Dropping it withdraws them."""

    states: Sequence[RequestState]
    choices: Sequence[Request]  # The core's own. The front end only hands them back.
    grammar: object  # Stands for their compiled grammar, which other requests may share.
    grammar_bytes: int


class EngineClient:
    """What all clients have. Any thread may use these methods."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.options = core.options
        self.info = core.info
        self.tokenizer = core.tokenizer
        self.inputs = InputProcessor(self.info, self.tokenizer, self.options)

    @classmethod
    def open(cls, options: EngineOptions, aux_layers: Sequence[int] = ()) -> Self:
        return cls(EngineCore(options, aux_layers))

    def prepare(self, states: Iterable[RequestState]) -> Prepared:
        """Has the core compile their grammars, which may take seconds. It accepts all of them, or raises."""
        states = list(states)
        if not states:
            return Prepared([], [], None, 0)
        try:
            choices = self.core.prepare([state.request for state in states])
        except RequestError as error:
            self.inputs.return_seeds(states)
            raise blamed(error, states[0].grammar_field) from None
        matcher = choices[0].matcher
        return Prepared(states, choices, matcher and matcher.group, matcher.group_bytes if matcher else 0)

    def call(self, method: str, *arguments: object) -> Any:
        """One of the core's methods that any thread may call, with plain data in and out."""
        return getattr(self.core, method)(*arguments)

    def stats(self) -> Stats:
        stats: Stats = self.call("stats")
        return stats

    def graph_report(self) -> dict[str, Any]:
        return dict(self.call("graph_report"))

    def load_lora(self, path: object, param: str) -> LoadedLoRA:
        return LoadedLoRA(self.call, path, param)

    def close(self) -> None:
        self.core.close()


class InprocClient(EngineClient):
    """One thread at a time uses the methods that it adds."""

    def __init__(self, core: EngineCore) -> None:
        super().__init__(core)
        self._states: dict[int, RequestState] = {}
        self._unfinished: dict[int, int] = {}  # The number of each request's choices.

    def add(self, prepared: Prepared) -> None:
        for state in prepared.states:
            self._states[state.request.id], self._unfinished[state.request.id] = state, len(state.request.choices)
        for choice in prepared.choices:
            self.core.add(choice)

    def outputs(self) -> list[Update]:
        """Runs one step."""
        updates = []
        for output in self.core.step():
            updates.append(self._states[output.id].receive(output))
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
            while self.core.has_work:
                for update in self.outputs():
                    if update.error:
                        raise update.error
                    yield update
                top_up()
        except BaseException:
            self._states.clear()
            self._unfinished.clear()
            if not self.core.fatal_error:
                self.core.reset()
            raise
