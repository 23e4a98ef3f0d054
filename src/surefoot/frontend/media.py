"""Makes a prompt of a chat that has audio or images, within the limits on those. Any thread may use it."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from surefoot.config.options import MAX_IMAGES, EngineOptions, processor_kwargs
from surefoot.engine.messages import EngineInfo
from surefoot.errors import ConfigError, RequestError, warn_once
from surefoot.multimodal.audio.processor import AudioProcessor
from surefoot.multimodal.image.config import ImageConfig, Layout
from surefoot.multimodal.image.decoding import missing_extra
from surefoot.multimodal.image.processor import ImageProcessor, ProcessedImage
from surefoot.multimodal.inputs import Clip, ImagePart, Prompt, TooMuchMediaError
from surefoot.multimodal.loading import MediaLoader
from surefoot.multimodal.parts import no_audio_encoder
from surefoot.tokenizer.chat import IMAGE, Chat, Marker, Piece
from surefoot.tokenizer.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_KWARGS = "mm_processor_kwargs"


class MediaInputs:
    def __init__(self, info: EngineInfo, options: EngineOptions) -> None:
        self._info = info
        self._options = options
        self._loader = MediaLoader(options.allowed_media_domains or (), options.allowed_local_media_path)
        self.known_images: dict[bytes, ProcessedImage] | None = None

    def with_audio(self, chat: Chat, tokenizer: Tokenizer, param: str, cancelled: threading.Event | None) -> Prompt:
        clips = [piece for piece in chat.pieces if isinstance(piece, Clip)]
        self._check_count(len(clips), self._options.most_media("audio"), "audio clips", param)
        if self._info.audio is None:
            raise no_audio_encoder(param)
        if chat.processor_kwargs:
            raise RequestError("Audio is always processed in one way. Leave out mm_processor_kwargs.", _KWARGS)
        texts = [Prompt(tokenizer.encode_pieces([each])) for each in chat.pieces if not isinstance(each, Clip)]
        token_budget = self._info.max_model_len - 1 - sum(map(len, texts))
        processor = AudioProcessor(self._info.audio, self._info.max_model_len)
        media = iter(processor.process(self._loader.load(clips, param, cancelled), token_budget, param, cancelled))
        text = iter(texts)
        return Prompt.join(next(media if isinstance(piece, Clip) else text) for piece in chat.pieces)

    def with_images(
        self, chat: Chat, tokenizer: Tokenizer, add_special_tokens: bool, param: str, cancelled: threading.Event | None
    ) -> Prompt:
        """The text is tokenized together with that around each image, as the two may merge."""
        config = self._image_config(len(chat.images), chat.processor_kwargs, param)
        before, placeholder, after = config.sizing.placeholder(config.token_id)

        def pieces_of(layout: Layout) -> list[Piece]:
            return [piece for item in layout for piece in _pieces(item, tokenizer)]

        def encode(pieces: Iterable[Piece]) -> list[int]:
            return tokenizer.encode_prompt(Chat.of(list(pieces)), add_special_tokens)

        (marker,), whole = pieces_of([placeholder]), pieces_of([*before, placeholder, *after])
        pieces = list(_replaced(chat.pieces, IMAGE, repeat(whole)))
        _require_places(pieces.count(marker), len(chat.images), tokenizer.token_text(placeholder), param)
        images = self._process(config, chat.images, len(encode(pieces)), param, cancelled)
        token_ids = encode(_replaced(pieces, marker, (pieces_of(image.layout) for image in images)))
        return _expanded(token_ids, config.token_id, images, param)

    def ids_with_images(
        self, token_ids: Sequence[int], parts: Sequence[ImagePart], kwargs: object, tokenizer: Tokenizer
    ) -> Prompt:
        """They have one placeholder for each image."""
        config = self._image_config(len(parts), kwargs, "prompt")
        _, placeholder, _ = config.sizing.placeholder(config.token_id)
        _require_places(token_ids.count(placeholder), len(parts), f"the id {placeholder}", "prompt")
        images = self._process(config, parts, len(token_ids), "prompt", None)

        def ids_of(layout: Layout) -> list[int]:
            return [
                each for item in layout for each in ([item] if isinstance(item, int) else tokenizer.encode(item, False))
            ]

        laid_out = _replaced(token_ids, placeholder, (ids_of(image.layout) for image in images))
        return _expanded(list(laid_out), config.token_id, images, "prompt")

    def _image_config(self, count: int, kwargs: object, param: str) -> ImageConfig:
        info = self._info
        if (config := info.images) is None:
            takes = "text and audio" if info.audio else "only text"
            remedy = info.no_images_reason or "Remove them, or serve a model such as SmolVLM, Qwen3.5 or Gemma 3."
            raise RequestError(f"This model takes {takes}, and no images. {remedy}", param)
        if missing := missing_extra():  # The core may be on another machine.
            raise RequestError(missing, param)
        self._check_count(count, self._options.most_media("image"), "images", param)
        if count > MAX_IMAGES:
            raise TooMuchMediaError(
                f"A prompt may have {MAX_IMAGES} images, and this has {count:,}. Send fewer.", param
            )
        own = config.with_kwargs(_checked_kwargs(kwargs, config)) if kwargs else config
        if own.most_tokens > config.most_tokens:
            raise RequestError(
                f"{_KWARGS} allows larger images than the engine was started for. Ask for fewer pixels, or start it "
                "with these --mm-processor-kwargs.",
                _KWARGS,
            )
        return own

    def _process(
        self,
        config: ImageConfig,
        parts: Sequence[ImagePart],
        other_tokens: int,
        param: str,
        cancelled: threading.Event | None,
    ) -> list[ProcessedImage]:
        """`other_tokens` counts a placeholder for each image."""
        context = self._info.max_model_len
        token_budget = context - 1 - other_tokens + len(parts)
        loaded = self._loader.load(parts, param, cancelled)
        return ImageProcessor(config, context, self.known_images).process(loaded, token_budget, param, cancelled)

    @staticmethod
    def _check_count(count: int, most: int | None, what: str, param: str) -> None:
        if most is not None and count > most:
            raise TooMuchMediaError(
                f"A prompt may have at most {most} {what}, by limit_mm_per_prompt or language_model_only, and this has "
                f"{count}. Send fewer.",
                param,
            )


def _checked_kwargs(given: object, config: ImageConfig) -> Mapping[str, Any]:
    try:
        kwargs, unused = processor_kwargs(given)
    except ConfigError as error:
        raise RequestError(str(error), _KWARGS) from None
    for name in (*unused, *kwargs.keys() - config.sizing.kwargs):  # Only names that the table of flags lists.
        warn_once(_log, f"A request has {name} in {_KWARGS}, which has no effect on this model.")
    return kwargs


def _pieces(item: int | str, tokenizer: Tokenizer) -> Sequence[Piece]:
    if isinstance(item, str):
        return tokenizer.markup.pieces(item)
    return [Marker(tokenizer.vocabulary_entry(item) or f"the token {item}")]


def _replaced(items: Iterable[Any], old: object, new: Iterator[Sequence[Any]]) -> Iterator[Any]:
    for item in items:
        yield from next(new) if item == old else (item,)


def _require_places(places: int, images: int, placeholder: str, param: str) -> None:
    if places != images:
        raise RequestError(
            f"The prompt has {places} placeholders for its {images} images. It must have {placeholder} once for each, "
            "and a chat's template writes those.",
            param,
        )


def _expanded(token_ids: Sequence[int], token_id: int, images: Sequence[ProcessedImage], param: str) -> Prompt:
    """Each `token_id` becomes all the tokens of a feature. A stray one would read embeddings that nothing wrote."""
    features = [feature for image in images for feature in image.features]
    places = [index for index, token in enumerate(token_ids) if token == token_id]
    if len(places) != len(features):
        raise RequestError(f"The prompt has the token {token_id} outside its images. Remove it.", param)
    parts, start = [], 0
    for place, feature in zip(places, features, strict=True):
        parts += [Prompt(token_ids[start:place]), Prompt([token_id] * len(feature.positions), [feature])]
        start = place + 1
    return Prompt.join([*parts, Prompt(token_ids[start:])])
