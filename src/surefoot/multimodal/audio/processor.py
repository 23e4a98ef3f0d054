"""Turns the clips of a prompt into windows of features, within limits. Any thread may use it."""

import hashlib
import math
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import RequestError
from surefoot.multimodal.audio.config import AudioConfig
from surefoot.multimodal.audio.decoding import BadAudioError, Budget, TooLongError, decode
from surefoot.multimodal.audio.mel import HOP, SAMPLE_RATE, log_mel
from surefoot.multimodal.inputs import Clip, MultiModalFeature, Prompt

MAX_SECONDS = 40 * 60  # In one prompt.


class AudioProcessor:
    def __init__(self, config: AudioConfig, max_model_len: int) -> None:
        self._config = config
        self._max_model_len = max_model_len
        self._window_seconds = config.columns * HOP / SAMPLE_RATE

    def process(
        self, media: Sequence[Clip], token_budget: int, param: str, cancelled: threading.Event | None = None
    ) -> list[Prompt]:
        """Each clip's tokens and features, as if it stood alone. Together they fit in `token_budget`.

        A refusal names `param`. The work may take seconds, and stops once `cancelled` is set.
        """
        fitting = max(0, token_budget // self._config.tokens)
        most = left = min(fitting, int(MAX_SECONDS / self._window_seconds))
        parts, budget = [], Budget(cancelled)
        for clip in media:
            try:
                samples = decode(clip.source, SAMPLE_RATE, left * self._config.columns * HOP, budget)
            except TooLongError:
                raise self._too_long(most, most == fitting, param) from None
            except BadAudioError as error:
                raise RequestError(f"The audio in {clip.where} {error}", param) from None
            parts.append(self.from_samples(samples))
            left -= len(parts[-1].mm_features)
        return parts

    def from_samples(self, samples: NDArray[np.float32]) -> Prompt:
        """A feature for each window."""
        config = self._config
        count = math.ceil(len(samples) / (config.columns * HOP))
        windows = log_mel(samples, count * config.columns, config.mel_bins).reshape(count, config.columns, -1)
        starts = range(0, count * config.tokens, config.tokens)
        features = [
            MultiModalFeature("audio", range(start, start + config.tokens), data, hashlib.sha256(data.data).digest())
            for start, data in zip(starts, windows, strict=True)
        ]
        return Prompt([config.token_id] * (count * config.tokens), features, len(samples) / SAMPLE_RATE)

    def _too_long(self, windows: int, for_context: bool, param: str) -> RequestError:
        context = f"This model's maximum context length is {self._max_model_len} tokens, which leaves room for"
        return RequestError(
            f"The audio is too long. {context if for_context else 'A prompt may have'} "
            f"{windows * self._window_seconds:,g} s, and each clip counts as a multiple of {self._window_seconds:g} s. "
            "Send it in shorter parts.",
            param,
        )
