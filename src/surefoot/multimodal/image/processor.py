"""Turns the images of a prompt into features, within limits. Any thread may use it."""

import hashlib
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import RequestError
from surefoot.multimodal.image.config import ImageConfig, Layout, Tiles, UnfitImageError
from surefoot.multimodal.image.decoding import open_image, upright_rgb
from surefoot.multimodal.inputs import ImagePart, MultiModalFeature, TooMuchMediaError

MAX_PIXELS_OF_A_PROMPT = 1_000_000_000


class ProcessedImage(NamedTuple):
    layout: Layout
    features: list[MultiModalFeature]  # Each as if it began the prompt.


class ImageProcessor:
    def __init__(
        self, config: ImageConfig, max_model_len: int, known: dict[bytes, ProcessedImage] | None = None
    ) -> None:
        """`known` has what this `config` made of files before, and gains the new ones."""
        self._known = known
        self._config = config
        self._max_model_len = max_model_len

    def process(
        self, media: Sequence[ImagePart], token_budget: int, param: str, cancelled: threading.Event | None = None
    ) -> list[ProcessedImage]:
        """All the headers are checked before any image is decoded. That stops once `cancelled` is set."""
        config, sizing = self._config, self._config.sizing
        pixels = tokens = 0
        for part in media:
            with _blaming(part, param):
                size = open_image(part.source).size
                tokens += sum(map(config.tokens, sizing.feature_sizes(size, config.token_side)))
            pixels += math.prod(size)
        if pixels > MAX_PIXELS_OF_A_PROMPT:
            raise TooMuchMediaError(
                f"The images have {pixels:,} pixels, and a prompt may have {MAX_PIXELS_OF_A_PROMPT:,}. Shrink them.",
                param,
            )
        if tokens > token_budget:
            smaller = f", or set {' or '.join(sizing.kwargs)} in mm_processor_kwargs" * bool(sizing.kwargs)
            raise TooMuchMediaError(
                f"This model's maximum context length is {self._max_model_len} tokens, which leaves room for "
                f"{max(0, token_budget)}, and the images take {tokens}. Send fewer or shorten the text{smaller}.",
                param,
            )
        processed = []
        for part in media:
            if cancelled and cancelled.is_set():
                raise RequestError("The request was cancelled.", param)
            if self._known is None or not isinstance(part.source, bytes):
                processed.append(self._decoded(part, param))
                continue
            if part.source not in self._known:
                self._known[part.source] = self._decoded(part, param)
            processed.append(self._known[part.source])
        return processed

    def _decoded(self, part: ImagePart, param: str) -> ProcessedImage:
        config, sizing = self._config, self._config.sizing
        with _blaming(part, param):
            image = upright_rgb(part.source)  # Opened anew, so that only one is held decoded.
        features = [self.feature(np.asarray(each)) for each in sizing.cut(image, config.token_side, config.resample)]
        return ProcessedImage(sizing.layout(image.size, config.token_id), features)

    def feature(self, pixels: NDArray[np.uint8]) -> MultiModalFeature:
        """Of [height, width, 3], in a size that the model takes."""
        config, (height, width, _) = self._config, pixels.shape
        digest = hashlib.sha256(f"{width} {height} ".encode())
        digest.update(pixels.data)
        columns = 0 if isinstance(config.sizing, Tiles) else width // config.token_side
        return MultiModalFeature("image", range(config.tokens((width, height))), pixels, digest.digest(), columns)


@contextmanager
def _blaming(part: ImagePart, param: str) -> Iterator[None]:
    try:
        yield
    except UnfitImageError as error:
        raise RequestError(f"The image in {part.where} {error}.", param) from None
