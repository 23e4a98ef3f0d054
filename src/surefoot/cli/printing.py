"""Shows work as it goes: a reply, or a count."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TextIO, TypeVar

from tqdm import tqdm

from surefoot.frontend.parsers.base import text_and_reasoning

if TYPE_CHECKING:
    from surefoot.frontend.output_processor import Update

_Item = TypeVar("_Item")
_LOG_SECONDS = 30
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""  # It is mostly half of a line's end, and alone it would overwrite the line.


def print_text(text: str, file: TextIO | None = None) -> None:
    """A model's text cannot steer a terminal, where control characters are spelled out. A pipe gets it as it is."""
    file = file or sys.stdout
    print(text.translate(_CONTROLS) if file.isatty() else text, end="", file=file, flush=True)


class Piece(NamedTuple):
    """Of a reply."""

    text: str
    reasoning: str = ""
    finish_reason: str | None = None
    tokens: int = 0  # If they are known.

    @classmethod
    def of(cls, update: "Update") -> "Piece":
        text, reasoning = text_and_reasoning(update.events())
        return cls(text, reasoning, update.delta.finish_reason, len(update.delta.token_ids))


def printed(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Yields each piece, and then prints it: its text to standard output, and its reasoning to standard error."""
    is_reasoning = False
    for piece in pieces:
        yield piece
        if is_reasoning := is_reasoning or bool(piece.reasoning):
            is_reasoning = not (piece.text or piece.finish_reason)
            print_text(piece.reasoning + ("" if is_reasoning else "\n"), sys.stderr)
        print_text(piece.text)


def progress_bar(items: Iterable[_Item], title: str, total: int, done: int = 0) -> Iterator[_Item]:
    """On standard error. If that is a log and not a terminal, it is drawn only now and then."""
    pause = 0.1 if sys.stderr.isatty() else _LOG_SECONDS
    yield from tqdm(
        items, title, total, leave=False, initial=done, unit="prompt", mininterval=pause, maxinterval=pause, delay=pause
    )
