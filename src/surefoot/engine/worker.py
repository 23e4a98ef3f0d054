"""The process of a rank other than 0. The process that started it sends its place and options, and speaks for it."""

import json
import os
import signal
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from surefoot.config.options import EngineOptions
from surefoot.distributed.group import RankGroup
from surefoot.distributed.rendezvous import Place
from surefoot.engine.driver import CALLS, CheckAll, ExecuteModel, WriteMasks
from surefoot.errors import EngineError, SurefootError
from surefoot.host.memory import collect_rarely
from surefoot.runner.io import PendingStep
from surefoot.runner.model_runner import ModelRunner

_MOST_IN_FLIGHT = 2


def follow(runner: ModelRunner, group: RankGroup) -> None:
    """Until rank 0 closes, which it may do in the middle of a step."""
    try:
        _take_orders(runner, group)
    except Exception:
        if not group.closed:
            raise


def _take_orders(runner: ModelRunner, group: RankGroup) -> NoReturn:
    def take_masks() -> None:
        call = CALLS.decode(group.receive())
        assert isinstance(call, WriteMasks)
        for row, masks in call.rows:
            runner.write_masks(row, masks)

    in_flight: deque[PendingStep] = deque()
    while True:
        match CALLS.decode(group.receive()):
            case ExecuteModel(plan, masked):
                in_flight.append(runner.execute_model(plan, take_masks if masked else None))
            case CheckAll():
                runner.check_all()
            case _:
                raise EngineError("Rank 0 sent an order that this rank does not know. Run one version on every node.")
        # Rank 0 has the result, so this is only to learn of a failure.
        while len(in_flight) > _MOST_IN_FLIGHT or (in_flight and in_flight[0].finished()):
            in_flight.popleft().download.wait()


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    parent = Connection(sys.stdin.fileno())
    try:
        brief = json.loads(parent.recv_bytes())
    except (OSError, EOFError):
        os._exit(0)
    # Before the imports, which take seconds.
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    collect_rarely()
    from surefoot.backends.devices import open_backend
    from surefoot.distributed.group import RankGroup
    from surefoot.engine.startup import Sources, assemble_on

    place, group, failing = Place(**brief["place"]), None, threading.Lock()

    def fail(error: Exception) -> NoReturn:
        failing.acquire()  # The pulse's thread may come here too.
        cause = str((group and group.lost) or error)
        if not isinstance(error, SurefootError) and not (group and group.lost):
            traceback.print_exception(error)
            # Every client is told the cause, and this one's text may quote a request.
            cause = f"it failed with a {type(error).__name__}, which the log of its node has."
        if group:
            group.tell_failure(cause)
        with suppress(OSError):
            parent.send_bytes(json.dumps(f"rank {place.rank}: {cause}").encode())
        os._exit(1)

    try:
        options = EngineOptions.from_keywords(brief["model"], brief["options"])
        backend = open_backend(options.device, place.local_size)
        group = RankGroup(place, None, backend.device, fail)
        follow(assemble_on(backend, group, Sources(options)).runner, group)
    except Exception as error:
        fail(error)
    # Not a plain exit, which would wait for collectives that will never finish.
    os._exit(0)


def _end_with(parent: Connection) -> None:
    parent.poll(None)
    os._exit(0)


if __name__ == "__main__":
    main()
