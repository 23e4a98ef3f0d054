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
from surefoot.tokenizer.chat import Piece
from surefoot.tokenizer.tokenizer import Tokenizer

MAX_SECONDS = 40 * 60  # In one prompt.


class AudioProcessor:
    def __init__(self, config: AudioConfig, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._window_seconds = config.columns * HOP / SAMPLE_RATE

    def prompt(self, pieces: Sequence[Piece], param: str, cancelled: threading.Event | None = None) -> Prompt:
        spelled = [piece if isinstance(piece, Clip) else self._tokenizer.encode_pieces([piece]) for piece in pieces]
        text_tokens = sum(len(each) for each in spelled if isinstance(each, list))
        fitting = max(0, (self._max_model_len - 1 - text_tokens) // self._config.tokens)
        most = min(fitting, int(MAX_SECONDS / self._window_seconds))
        token_ids: list[int] = []
        windows: list[MultiModalFeature] = []
        seconds, budget = 0.0, Budget(cancelled)
        for each in spelled:
            if isinstance(each, list):
                token_ids += each
                continue
            try:
                samples = decode(each.data, SAMPLE_RATE, (most - len(windows)) * self._config.columns * HOP, budget)
            except TooLongError:
                raise self._too_long(most, most == fitting, param) from None
            except BadAudioError as error:
                raise RequestError(f"The audio in {each.where} {error}", param) from None
            seconds += len(samples) / SAMPLE_RATE
            windows += self.append(samples, token_ids)
        return Prompt(token_ids, windows, seconds)

    def append(self, samples: NDArray[np.float32], token_ids: list[int]) -> list[MultiModalFeature]:
        """Adds a clip's tokens to `token_ids`, and returns its windows."""
        config = self._config
        count = math.ceil(len(samples) / (config.columns * HOP))
        features = log_mel(samples, count * config.columns, config.mel_bins).reshape(count, config.columns, -1)
        starts = range(len(token_ids), len(token_ids) + count * config.tokens, config.tokens)
        token_ids += [config.token_id] * (count * config.tokens)
        return [
            MultiModalFeature(
                "audio", range(start, start + config.tokens), window, hashlib.sha256(window.data).digest()
            )
            for start, window in zip(starts, features, strict=True)
        ]

    def _too_long(self, windows: int, for_context: bool, param: str) -> RequestError:
        limit = f"the maximum context length of {self._max_model_len:,} tokens leaves room for"
        return RequestError(
            f"The audio is too long: {limit if for_context else 'a prompt may have'} "
            f"{windows * self._window_seconds:,g} s, and each clip counts as a multiple of {self._window_seconds:g} s. "
            "Send it in shorter parts.",
            param,
        )
