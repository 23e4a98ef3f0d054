"""The list of commands, and what they share: the log, and each error as one line."""

import errno
import inspect
import io
import logging
import os
import sys
from importlib import import_module

from surefoot import __version__
from surefoot.cli.args import add_vllm_arguments
from surefoot.cli.parser import CommandParser, FlagsError, Parser, UsageError
from surefoot.errors import SurefootError

# Each is a module with `add_arguments(parser)`, and `run(args)`, whose docstring is its help and which returns the exit
# status.
_COMMANDS = ("generate", "chat", "serve", "verify", "bench", "train-drafter")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def build_parser(first_word: str | None = None) -> Parser:
    """If the first word is a command, no other is imported."""
    parser = Parser(prog="surefoot", description="A language-model server whose fast paths never change the answer.")
    parser.add_argument("--version", action="version", version=f"surefoot {__version__}", help="Print the version.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=CommandParser)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        module = import_module(f"surefoot.cli.{name.replace('-', '_')}")
        about = inspect.getdoc(module.run) or ""
        usage = "%(prog)s MODEL [options]"
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about, usage=usage)
        command.set_defaults(run=module.run, vllm_flags=())
        module.add_arguments(command)
        if command.checks:
            add_vllm_arguments(command)
    return parser


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    _set_up_output()
    try:
        try:
            args = build_parser(*arguments[:1]).parse_args(arguments or ["--help"])
            return int(args.run(args))
        finally:
            print(end="", flush=True)  # At Python's exit it would be too late to report a failure.
    except KeyboardInterrupt:
        return 130
    except FlagsError as error:
        print(*(f"error: {line}" for line in error.lines), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except SurefootError as error:
        message, status = str(error), 1
    except OSError as error:
        if error.errno not in (errno.EPIPE, *_FULL):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would try again as it exits.
        if error.errno == errno.EPIPE:
            return 1
        message, status = f"Cannot write {error.filename or 'the output'}: {error.strerror}. Make room for it.", 1
    print("error:", *message.splitlines(), file=sys.stderr)
    return status


def _set_up_output() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("surefoot")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A reply may hold characters that the locale lacks.
