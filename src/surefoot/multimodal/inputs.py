"""A prompt as the model takes it, and the media in it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from surefoot.errors import RequestError


class TooMuchMediaError(RequestError):
    """A prompt with less of it would be taken."""


@dataclass(frozen=True, eq=False)
class Media:
    source: Any = field(repr=False)  # A file's bytes, or a URL that `MediaLoader` has yet to read.
    where: str  # Its place in the request, for an error to name.

    @property
    def sent_bytes(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else 0


class Clip(Media):
    """An audio file."""


class ImagePart(Media):
    """An image file. From Python, its source may also be one of Pillow's images or an array."""


@dataclass(frozen=True, eq=False)
class MultiModalFeature:
    """What an encoder takes at once, such as a window of audio or a tile of an image."""

    modality: str
    positions: range  # Of its tokens in the prompt.
    data: NDArray[Any] = field(repr=False)
    hash: bytes  # Of the data.
    width: int = 0  # If the decoder is told that its tokens are a grid, the number in each row.


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    mm_features: Sequence[MultiModalFeature] = ()  # In the order of their positions.
    audio_seconds: float = 0.0  # Without the silence that fills each clip's last window.

    def __len__(self) -> int:
        return len(self.token_ids)

    @classmethod
    def join(cls, parts: Iterable["Prompt"]) -> "Prompt":
        token_ids: list[int] = []
        features, seconds = [], 0.0
        for part in parts:
            for feature in part.mm_features:
                start = len(token_ids) + feature.positions.start
                features.append(replace(feature, positions=range(start, start + len(feature.positions))))
            token_ids += part.token_ids
            seconds += part.audio_seconds
        return cls(token_ids, features, seconds)
