"""The process of a replica: it starts an engine core, and steps it for the front end.

torch takes seconds to import, so that comes once the front end can watch the process, and the process its parent.
"""

import faulthandler
import json
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn

from surefoot.config.options import EngineOptions
from surefoot.engine import channel
from surefoot.engine.channel import Address, CoreChannel, CoreSetup, LoRAFactors, Method
from surefoot.engine.messages import EngineCoreOutput, EngineCoreRequest, Failure
from surefoot.errors import EngineError, RequestError, SurefootError, public_cause
from surefoot.host.children import exit_with_parent
from surefoot.host.memory import collect_rarely, importing_torch, tune_for_serving

if TYPE_CHECKING:
    from surefoot.engine.core import EngineCore
    from surefoot.scheduler.request import Request

_log = logging.getLogger("surefoot.engine")

# The front end drains on these, and a terminal or systemd sends them to all of a server's processes.
IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM)
STEP_TIMEOUT_STATUS = 1  # With which faulthandler exits.
_FAILED_STATUS = 70
_TICK_SECONDS = 1
_SECONDS_TO_BE_KILLED = 10


def main() -> NoReturn:
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    faulthandler.enable()
    parent = Connection(0)
    try:
        setup = CoreSetup(*json.loads(parent.recv_bytes()))
        os.environ.update(setup.environment)
        if setup.cpus:  # Before there is another thread, so that all inherit it.
            os.sched_setaffinity(0, setup.cpus)
        exit_with_parent(parent, thread_outlives_it=True)
        link = CoreChannel(setup.host)
        commands, events = link.endpoints
        address = Address(commands, events, link.key, setup.host or socket.gethostname(), os.getpid())
        parent.send_bytes(json.dumps(address).encode())
    except (ConnectionError, EOFError):
        os._exit(0)
    log = logging.getLogger("surefoot")
    log.handlers, log.propagate = [_ToFrontEnd(link)], False
    log.setLevel(setup.log_level)
    _stopping_on_error(link, partial(_run, link, setup))


def _run(link: CoreChannel, setup: CoreSetup) -> None:
    collect_rarely()
    with importing_torch():
        from surefoot.engine.core import EngineCore

    core = EngineCore(EngineOptions.from_keywords(setup.model, setup.keywords))
    tune_for_serving()
    digest = core.tokenizer.digests["tokenizer"] if setup.gives_tokenizer_digest else None
    link.send(channel.Ready.of(core.info, digest, core.idle_blocks))
    _CoreLoop(core, link).run()


def _stopping_on_error(link: CoreChannel, work: Callable[[], None]) -> NoReturn:
    """It never ends by a plain exit, which would wait for a device or for collectives."""
    try:
        work()
    except BaseException as error:
        if not isinstance(error, SurefootError):
            _log.exception("The engine's core has failed.")
        cause = str(error) if isinstance(error, SurefootError) else f"An internal error: {public_cause(error)}"
        link.send(channel.Stopped(_encodable(cause)))
        time.sleep(_SECONDS_TO_BE_KILLED)  # An exit would drop what has not been sent.
    finally:
        os._exit(_FAILED_STATUS)


def _encodable(text: str) -> str:
    """It may name a path that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


class _ToFrontEnd(logging.Handler):
    def __init__(self, link: CoreChannel) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send(channel.Log(record.levelno, _encodable(self.format(record))))


class _CoreLoop:
    """The main thread steps. A second one takes the commands, and gives each slow one a thread of its own."""

    def __init__(self, core: "EngineCore", link: CoreChannel) -> None:
        self._core = core
        self._link = link
        self._armed_at = -math.inf  # The step timeout.
        self._for_the_loop: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._unadded: set[int] = set()  # The ids of the requests that have come, and have not been added or aborted.
        self._methods: dict[str, tuple[Method[Any, Any], Callable[[Any], object]]] = {
            method.name: (method, work)
            for method, work in (
                (channel.CHECK, self._check),
                (channel.READ_LORA, self._read_lora),
                (channel.STATUS, lambda _: core.status()),
                (channel.SYNCHRONIZE, lambda _: None),
                (channel.RESET_PREFIX_CACHE, core.reset_prefix_cache),
                (channel.CHECK_WEIGHTS, partial(core.update_weights, writes=False)),
                (channel.UPDATE_WEIGHTS, core.update_weights),
            )
        }

    def run(self) -> None:
        core = self._core
        self._in_a_thread(self._take_commands)
        core.runner.backend.adopt_host_thread()
        while True:
            if not core.has_work:
                with suppress(Empty):  # A rank may be lost while the core is idle. The next step then raises that.
                    self._for_the_loop.get(timeout=_TICK_SECONDS)()
            while not self._for_the_loop.empty():
                self._for_the_loop.get()()
            if core.options.engine_step_timeout and (now := time.monotonic()) - self._armed_at > _TICK_SECONDS:
                # Its thread needs no GIL, and it prints where every thread was.
                faulthandler.dump_traceback_later(core.options.engine_step_timeout + 2 * _TICK_SECONDS, exit=True)
                self._armed_at = now
            outputs = core.step()
            if core.fatal_error:  # Another core may get further with the requests that this step has failed.
                raise core.fatal_error
            if outputs:
                self._link.send(channel.Outputs(outputs))

    def _take_commands(self) -> None:
        while True:
            self._obey(self._link.receive())

    def _obey(self, command: channel.Command) -> None:
        match command:
            case channel.Add(request):
                self._unadded.add(request.id)
                self._do(partial(self._prepare, command), is_slow=request.has_rules)
            case channel.Abort(ids):
                self._unadded.difference_update(ids)
                self._for_the_loop.put(partial(self._core.abort, ids))
            case channel.AddLoRA(lora_id, lora):
                self._core.add_lora(lora_id, lora.factors, lora.digest)
            case channel.RemoveLoRA(lora_id):
                self._core.unload_lora(lora_id)
            case channel.Shutdown():
                self._core.close()
                os._exit(0)
            case channel.Call(_, method) if method in channel.BETWEEN_STEPS:
                self._for_the_loop.put(partial(self._answer_between_steps, command))
            case channel.Call(_, method):
                self._do(partial(self._answer, command), is_slow=method != channel.STATUS.name)

    def _do(self, work: Callable[[], None], is_slow: bool) -> None:
        if is_slow:
            threading.Thread(target=work, daemon=True).start()
        else:
            work()

    def _in_a_thread(self, work: Callable[[], None]) -> None:
        threading.Thread(target=_stopping_on_error, args=(self._link, work), daemon=True).start()

    def _prepare(self, command: channel.Add) -> None:
        request = command.request
        try:
            self._for_the_loop.put(partial(self._add, self._core.prepare([request]), command.rounds))
        except BaseException as error:  # A panic in llguidance is no Exception.
            if request.id in self._unadded:  # Or its adapter may be gone.
                self._unadded.discard(request.id)
                failure = _failure(error)
                outputs = [EngineCoreOutput(request.id, each.index, [], error=failure) for each in request.choices]
                self._link.send(channel.Outputs(outputs))

    def _add(self, choices: list["Request"], rounds: list[int]) -> None:
        if choices[0].id in self._unadded:
            self._unadded.discard(choices[0].id)
            for choice, round_ in zip(choices, rounds, strict=True):
                self._core.add(choice, round_)

    def _answer(self, call: channel.Call) -> None:
        method, work = self._methods[call.method]
        try:
            result: bytes | Failure = method.result.encode(work(method.argument.decode(call.argument)))
        except BaseException as error:
            result = _failure(error)
        self._link.send(channel.Reply(call.number, result))

    def _answer_between_steps(self, call: channel.Call) -> None:
        if call.method in (channel.CHECK_WEIGHTS.name, channel.UPDATE_WEIGHTS.name):  # As a start, it may take long.
            faulthandler.cancel_dump_traceback_later()
            self._armed_at = -math.inf
        self._answer(call)

    def _check(self, request: EngineCoreRequest) -> int:
        (choice,) = self._core.prepare([request])
        return choice.matcher.group_bytes if choice.matcher else 0

    def _read_lora(self, arguments: tuple[bytes, str]) -> LoRAFactors:
        path, param = arguments
        lora = self._core.loras.read(os.fsdecode(path), param)
        return LoRAFactors({name: (down.numpy(), up.numpy()) for name, (down, up) in lora.factors.items()}, lora.digest)


def _failure(error: BaseException) -> Failure:
    if not isinstance(error, EngineError | RequestError):
        _log.error("A request has failed.", exc_info=error)
        error = EngineError(f"The engine failed on this request: {public_cause(error)}")
    return (failure := Failure.of(error))._replace(message=_encodable(failure.message))


if __name__ == "__main__":
    main()
