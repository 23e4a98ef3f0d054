"""The `surefoot` command. Only a command that loads a model imports torch, and only `serve` the web packages."""

import signal
import sys
from typing import NoReturn

from surefoot.cli.signals import exit_interrupted
from surefoot.host.memory import collect_rarely


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, exit_interrupted)
    collect_rarely()
    from surefoot.cli.app import run

    sys.exit(run(sys.argv[1:]))
