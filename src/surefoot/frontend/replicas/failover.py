"""Gives each request a core, keeps what it has said, and has it go on elsewhere when that core is lost.

A crash makes suspects of all the core's requests. Each is then tried on a core whose other requests have all shown that
they are harmless, so a second crash names its cause.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from copy import copy

from msgspec.structs import replace

from surefoot.engine.channel import Add
from surefoot.engine.messages import EngineCoreOutput, EngineCoreRequest, Failure
from surefoot.frontend.replicas.routing import Load, choose

# Suspicion is counted in losses from outside, which a request causes only through some watcher of memory.
_CRASH = 4
_HARMLESS_STEPS = 3  # More than are in flight, so it has passed the place at which it may have crashed a core.
BROUGHT_DOWN = "This request has brought down two engine cores, so it is not tried again. The log has the causes."


class OpenRequest:
    def __init__(self, request: EngineCoreRequest, hashes: Sequence[int]) -> None:
        self.request = request
        self.hashes = hashes
        self.rounds = [0] * len(request.choices)  # Of its choices. It keeps them, and so its place in any queue.
        self.engine = 0  # That has it, or had it last.
        self.suspicion = 0
        self.has_begun = False  # Whether it has ever had a core.
        self.has_output = False  # From its present core.
        self.prompt_tokens = 0  # That its core has to compute, by a guess.
        self.replies = {choice.index: array("i") for choice in request.choices}  # Of those that have not ended.
        self._cached_tokens: dict[int, int] = {}
        self._has_prompt_logprobs = False

    def message(self) -> Add:
        """The core goes on from what has been said, as it would after a preemption."""
        request = self.request
        choices = [
            replace(request.choices[index], output_token_ids=tuple(said)) for index, said in self.replies.items()
        ]
        params = request.params
        if self._has_prompt_logprobs:
            (params := copy(params)).prompt_logprobs = None
        return Add(replace(request, choices=choices, params=params), [self.rounds[index] for index in self.replies])

    def note(self, output: EngineCoreOutput) -> None:
        self.has_output = True
        self._has_prompt_logprobs |= output.prompt_logprobs is not None
        output.num_cached_tokens = self._cached_tokens.setdefault(output.index, output.num_cached_tokens)
        if output.finished:
            del self.replies[output.index]
        else:
            self.replies[output.index].extend(output.new_token_ids)

    def aborted(self) -> list[EngineCoreOutput]:
        cached = self._cached_tokens
        return [
            EngineCoreOutput(self.request.id, index, [], finish_reason="abort", num_cached_tokens=cached.get(index, 0))
            for index in self.replies
        ]

    def failure(self, message: str) -> list[EngineCoreOutput]:
        return [EngineCoreOutput(self.request.id, index, [], error=Failure(message)) for index in self.replies]


class _Core:
    def __init__(self, load: Load) -> None:
        self.load = load
        self.requests: dict[int, OpenRequest] = {}
        self.unproven: dict[OpenRequest, int] = {}  # With the outputs that each still has to give.
        self.suspect: OpenRequest | None = None


class Dispatcher:
    """It sends nothing itself. After any change, `dispatch` gives what is to be sent."""

    def __init__(self) -> None:
        self._cores: dict[int, _Core] = {}  # Those that are ready.
        self._waiting: dict[int, OpenRequest] = {}
        self._suspects: dict[int, OpenRequest] = {}  # They wait too, and go first.
        # While there is any, no request begins. If one is true, those that have begun do not go on either.
        self.holds: dict[object, bool] = {}

    @property
    def is_busy(self) -> bool:
        """Whether any request runs, or may."""
        return any(core.requests for core in self._cores.values()) or any(map(self._may_run, self.unplaced()))

    def placed(self) -> list[OpenRequest]:
        return [request for core in self._cores.values() for request in core.requests.values()]

    def unplaced(self) -> list[OpenRequest]:
        return [*self._suspects.values(), *self._waiting.values()]

    def add_core(self, load: Load) -> None:
        self._cores[load.engine] = _Core(load)

    def forget_prefixes(self, engine: int) -> None:
        """Its prefix cache was emptied. Its open requests will fill it again."""
        core = self._cores[engine]
        core.load.forget_prompts()
        for request in core.requests.values():
            core.load.note_prompt(request.hashes)

    def add(self, request: OpenRequest) -> None:
        (self._suspects if request.suspicion >= _CRASH else self._waiting)[request.request.id] = request

    def abort(self, request: OpenRequest) -> bool:
        """Returns whether its engine has to be told."""
        self._waiting.pop(request.request.id, None)
        self._suspects.pop(request.request.id, None)
        if (core := self._cores.get(request.engine)) is None or request.request.id not in core.requests:
            return False
        self._remove(core, request)
        return True

    def engine_for(self, hashes: Sequence[int]) -> int | None:
        """For a call, if any core can take one."""
        loads = [core.load for core in self._cores.values() if core.suspect is None]
        return choose(loads, hashes).engine if loads else None

    def dispatch(self) -> Iterator[OpenRequest]:
        """Each has its `engine` set."""
        if any(self.holds.values()):
            return
        if self._suspects:
            for core in self._cores.values():
                if self._suspects and not core.unproven:
                    core.suspect = self._suspects.pop(next(iter(self._suspects)))
                    yield self._place(core.suspect, core)
        if self._waiting and not self._suspects and self.engine_for(()) is not None:
            for request in list(filter(self._may_run, self._waiting.values())):
                engine = self.engine_for(request.hashes)
                assert engine is not None
                yield self._place(self._waiting.pop(request.request.id), self._cores[engine])

    def receive(self, engine: int, outputs: Iterable[EngineCoreOutput]) -> list[EngineCoreOutput]:
        """Gives those whose request has not been aborted."""
        core, wanted = self._cores[engine], []
        for output in outputs:
            if (request := core.requests.get(output.id)) is None:
                continue
            request.note(output)
            wanted.append(output)
            core.load.choices -= output.finished
            if not request.replies:
                self._remove(core, request)
            elif request in core.unproven:
                core.load.prompt_tokens -= request.prompt_tokens
                request.prompt_tokens = 0
                core.unproven[request] -= 1
                if not core.unproven[request]:
                    self._clear(core, request)
        return wanted

    def lose_core(self, engine: int, is_crash: bool, had_calls: bool) -> tuple[int, OpenRequest | None]:
        """Gives the number of requests that will go on, and the one that has now brought down its second core."""
        core = self._cores.pop(engine)
        for request in core.requests.values():
            request.suspicion += _CRASH if is_crash else 1
        culprit = core.suspect if core.suspect and core.suspect.suspicion >= 2 * _CRASH and not had_calls else None
        moved = [request for request in core.requests.values() if request is not culprit]
        everyone = [*moved, *self._suspects.values(), *self._waiting.values()]
        self._suspects, self._waiting = {}, {}
        if culprit:
            for request in everyone:
                request.suspicion = 0
        # Most crashes come with a prompt, and finding the culprit clears the others.
        for request in sorted(
            everyone, key=lambda each: (each.suspicion >= _CRASH and each.has_output, each.request.id)
        ):
            self.add(request)
        return len(moved), culprit

    def _may_run(self, request: OpenRequest) -> bool:
        return not self.holds or (request.has_begun and not any(self.holds.values()))

    def _place(self, request: OpenRequest, core: _Core) -> OpenRequest:
        load, tokens = core.load, len(request.request.prompt_token_ids) + max(map(len, request.replies.values()))
        request.engine, request.has_begun, request.has_output = load.engine, True, False
        request.prompt_tokens = tokens - load.held_tokens(request.hashes)
        core.requests[request.request.id] = request
        core.unproven[request] = _HARMLESS_STEPS * len(request.replies)
        load.choices += len(request.replies)
        load.prompt_tokens += request.prompt_tokens
        load.note_prompt(request.hashes)
        return request

    def _clear(self, core: _Core, request: OpenRequest) -> None:
        core.unproven.pop(request, None)
        request.suspicion = 0
        if core.suspect is request:
            core.suspect = None

    def _remove(self, core: _Core, request: OpenRequest) -> None:
        self._clear(core, request)
        del core.requests[request.request.id]
        core.load.choices -= len(request.replies)
        core.load.prompt_tokens -= request.prompt_tokens
