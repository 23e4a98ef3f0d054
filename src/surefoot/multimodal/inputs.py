"""A prompt as the model takes it, and the media in it."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Clip:
    """An audio file."""

    data: bytes = field(repr=False)
    where: str  # Its place in the request, for an error to name.


@dataclass(frozen=True, eq=False)
class MultiModalFeature:
    """What an encoder takes at once, such as a window of audio."""

    modality: str
    positions: range  # Of its tokens in the prompt.
    data: NDArray[np.float32] = field(repr=False)
    hash: bytes  # Of the data.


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


class MultiModalProcessor(Protocol):
    def process(
        self, media: Sequence[Clip], token_budget: int, param: str, cancelled: threading.Event | None = None
    ) -> list[Prompt]:
        """Each item's placeholder tokens and features, as if it stood alone. Together they fit in `token_budget`.

        A refusal names `param`. The work may take seconds, and stops once `cancelled` is set.
        """
