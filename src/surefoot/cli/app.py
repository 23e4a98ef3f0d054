"""The list of commands, and what they share: the log, and errors as one line."""

import errno
import io
import logging
import os
import sys
from typing import Annotated

import typer

from surefoot import __version__
from surefoot.cli.bench import bench
from surefoot.cli.chat import chat
from surefoot.cli.engine_flags import add_model_command
from surefoot.cli.generate import generate
from surefoot.cli.serve import serve
from surefoot.cli.train_drafter import train_drafter
from surefoot.cli.verify import verify
from surefoot.errors import SurefootError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Plain help, as the tables of the rich kind cut long flags short.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
add_model_command(app, generate)
add_model_command(app, chat)
add_model_command(app, serve)
add_model_command(app, verify, ignoring=serve)  # A line that serves can be verified by changing one word.
add_model_command(app, bench)
app.command("train-drafter")(train_drafter)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"surefoot {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A language-model server whose fast paths never change the answer."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("surefoot")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A reply may hold characters that the locale lacks.


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    try:
        try:
            return int(app(arguments or ["--help"], prog_name="surefoot", standalone_mode=False) or 0)
        finally:
            print(end="", flush=True)  # At Python's exit it would be too late to report a failure.
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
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
