"""What the formats of tool calls share."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from surefoot.frontend.parsers.reader import Reader, Reading

OPENER, CLOSER = "<tool_call>", "</tool_call>"


@dataclass
class CallPiece:
    """What some text added to one call. Only its first piece has the id and the name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)


class Calls:
    """Collects the calls of one reply."""

    def __init__(self, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        self.schemas = schemas  # Of each tool's arguments, by its name.
        self.count = 0
        self._pieces: list[CallPiece] = []

    def begin(self, name: str) -> None:
        self._pieces.append(CallPiece(self.count, f"call_{uuid.uuid4().hex[:24]}", name))
        self.count += 1

    def add_arguments(self, text: str) -> None:
        if not self._pieces:
            self._pieces.append(CallPiece(self.count - 1))
        self._pieces[-1].arguments.append(text)

    def take(self) -> list[CallPiece]:
        pieces, self._pieces = self._pieces, []
        return pieces


@dataclass(frozen=True)
class ToolFormat:
    openers: tuple[str, ...]
    # Reads from an opener on. Returns None after a call, or else the text that turned out to be no call.
    read: Callable[[Reader, Calls], Reading[str | None]]
