"""A prompt as the model takes it, and the media in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Clip:
    """An audio file."""

    data: bytes = field(repr=False)
    where: str  # Its place in the request, for an error to name.


@dataclass(frozen=True, eq=False)
class MultiModalFeature:
    modality: str
    positions: range  # Of its tokens in the prompt.
    data: NDArray[np.float32] = field(repr=False)
    hash: bytes  # Of the data.


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    audio: Sequence[MultiModalFeature] = ()  # In the order of their positions.
    audio_seconds: float = 0.0  # Without the silence that fills each clip's last window.

    def __len__(self) -> int:
        return len(self.token_ids)
