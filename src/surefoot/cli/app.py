"""The list of commands, and what they share: the log, and errors as one line."""

import io
import logging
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
        return int(app(arguments or ["--help"], prog_name="surefoot", standalone_mode=False) or 0)
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
    except SurefootError as error:
        message, status = str(error), 1
    print("error:", *message.splitlines(), file=sys.stderr)
    return status
