"""The part of start-up that concerns audio and images: whether a tower loads, and what runs the encoders."""

import logging
from collections.abc import Sequence
from functools import cache, partial

from surefoot.backends.interface import Backend
from surefoot.config.options import EngineOptions
from surefoot.errors import CheckpointError, ConfigError
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.layers.audio_encoder import AudioEncoder
from surefoot.layers.encoder import Encoder
from surefoot.models.decoder import Decoder
from surefoot.models.loader import ModelSource
from surefoot.multimodal.audio import decoding as audio_decoding
from surefoot.multimodal.image import decoding as image_decoding
from surefoot.runner.encoder import EncoderRunner
from surefoot.scheduler import encoder_cache
from surefoot.spec_decode.drafter import PICK_ANOTHER, LoadedModel

_log = logging.getLogger(__name__)


def add_vision_tower(options: EngineOptions, target: ModelSource) -> str | None:
    """If it is wanted and can be run. Otherwise the model serves text, and this gives what to tell a client."""
    kwargs = options.json("mm_processor_kwargs")
    reason = _add_tower(options, target) if "vision_config" in target.checkpoint.config else None
    used = target.config.vision.images.sizing.kwargs if target.config.vision else ()
    if unused := sorted(kwargs.keys() - used):
        _log.warning("No effect: %s in mm_processor_kwargs. This model has no use for that.", ", ".join(unused))
    return reason


def _add_tower(options: EngineOptions, target: ModelSource) -> str | None:
    if options.most_media("image") == 0:
        return "The engine was started with language_model_only, or with no images in limit_mm_per_prompt."
    if not target.has_vision_tower:
        reason = f"The vision tower of {target.checkpoint.config.architecture} is not supported."
        _log.info("Only text will be taken. %s", reason)
        return reason
    if remedy := image_decoding.missing_extra():
        _log.warning("Only text will be taken. %s", remedy)
        return remedy
    try:
        target.add_vision_tower(options.json("mm_processor_kwargs"))
    except CheckpointError as error:
        _ = target.shape_only  # So that a fault in the decoder is not blamed on the tower.
        _log.warning("Only text will be taken, as the vision tower cannot be loaded. %s", error)
        return "Its vision tower cannot be loaded. The log of the engine's start has the cause."  # Which has paths.
    return None


class Encoders:
    """A draft model with an encoder gets the features too. One without drafts from the text around them."""

    def __init__(self, models: Sequence[LoadedModel], backend: Backend, context: int, token_work: int) -> None:
        """The target comes first. `token_work` is its multiply-adds for a token."""
        decoders = {
            name: each for name, each in zip(("target", "drafter"), models, strict=False) if isinstance(each, Decoder)
        }
        self.runners: dict[str, dict[str, EncoderRunner]] = {}  # By modality, then by graph runner.
        self.traits: dict[str, encoder_cache.EncoderTraits] = {}
        for modality, own in decoders["target"].encoders.items():
            encoders = {
                name: model.encoders[modality] for name, model in decoders.items() if modality in model.encoders
            }
            rows = max(own.most_tokens, min(context, encoder_cache.CACHED_TOKENS))
            self.runners[modality] = {
                name: EncoderRunner(encoder, backend, rows, decoders[name].loras is not None)
                for name, encoder in encoders.items()
            }
            work = cache(partial(_work, list(encoders.values()), token_work))
            self.traits[modality] = encoder_cache.EncoderTraits(rows, work)
        self.buffer_bytes = sum(each.buffer_bytes for runners in self.runners.values() for each in runners.values())
        audio = [
            each.config for model in decoders.values() if isinstance(each := model.encoders.get("audio"), AudioEncoder)
        ]
        self.audio = audio[0] if "audio" in self.runners else None
        if len({config.interface for config in audio}) > 1:
            raise ConfigError(f"The drafter and the target cut audio into tokens in different ways. {PICK_ANOTHER}")
        if self.audio and (remedy := audio_decoding.missing_extra()):
            _log.warning("Only text will be taken. %s", remedy)

    def attach(self, graphs: GraphRunner) -> None:
        for modality, runners in self.runners.items():
            if encoder := runners.get(graphs.name):
                encoder.attach(graphs.buffers.kv_caches)
                size = encoder.buffer_bytes / 2**20
                _log.info("%s: its %s encoder runs outside graphs, in %.0f MiB of buffers", graphs.name, modality, size)


def _work(encoders: Sequence[Encoder], token_work: int, tokens: int) -> float:
    return sum(encoder.work(tokens) for encoder in encoders) / token_work
