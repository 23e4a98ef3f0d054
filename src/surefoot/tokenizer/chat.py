"""A conversation as a prompt, before it is tokenized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.multimodal.inputs import Clip, ImagePart


class Marker(NamedTuple):
    """A special token, by its name."""

    name: str


Piece = str | Marker | Clip
AUDIO = Marker("[AUDIO]")
IMAGE = Marker("[IMAGE]")  # Where the template had no way to write the model's own placeholder.


@dataclass(frozen=True)
class Chat:
    """Text among `pieces` is never a marker. Without them, markers are found in `text` by their names."""

    text: str
    pieces: Sequence[Piece] = ()
    images: Sequence[ImagePart] = ()  # In the order of their placeholders.
    processor_kwargs: object = None  # Its mm_processor_kwargs, as they were given.

    @property
    def has_audio(self) -> bool:
        return any(isinstance(piece, Clip) for piece in self.pieces)

    @property
    def media_bytes(self) -> int:
        return sum(each.sent_bytes for each in (*self.pieces, *self.images) if isinstance(each, Clip | ImagePart))

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Chat":
        shown = (AUDIO if isinstance(piece, Clip) else piece for piece in pieces)
        return cls("".join(piece if isinstance(piece, str) else piece.name for piece in shown), pieces)
