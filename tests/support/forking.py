"""Runs `surefoot` in a fork of a process that has imported its libraries, which is most of a start."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

_context = multiprocessing.get_context("forkserver")
# None of Surefoot's own, so that a prelude can set a constant before another module copies it.
_context.set_forkserver_preload(["torch", "fastapi", "uvicorn", "rich.table", "jinja2", "prometheus_client"])


class _Fork(_context.Process):
    """With as much of Popen as a running server needs. It skips Python's own exit, so it cannot test that."""

    def poll(self):
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


@contextmanager
def forked(*arguments, prelude, log_file):
    process = _Fork(target=_run, args=(list(map(str, arguments)), prelude, log_file, dict(os.environ)))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _run(arguments, prelude, log_file, environment):
    from surefoot.cli import main

    os.environ.clear()
    os.environ.update(environment)
    log = os.open(log_file, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv[1:] = arguments
    exec(prelude or "", {})
    main()
