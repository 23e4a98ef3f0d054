"""A conversation as a prompt, before it is tokenized."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Marker(NamedTuple):
    """A special token, by its name."""

    name: str


@dataclass(frozen=True)
class Clip:
    """An audio file."""

    data: bytes = field(repr=False)
    where: str  # Its place in the request, for an error to name.


Piece = str | Marker | Clip
AUDIO = Marker("[AUDIO]")


@dataclass(frozen=True)
class Chat:
    """Text among `pieces` is never a marker. Without them, markers are found in `text` by their names."""

    text: str
    pieces: Sequence[Piece] = ()

    @property
    def has_audio(self) -> bool:
        return any(isinstance(piece, Clip) for piece in self.pieces)

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Chat":
        shown = (AUDIO if isinstance(piece, Clip) else piece for piece in pieces)
        return cls("".join(piece if isinstance(piece, str) else piece.name for piece in shown), pieces)
