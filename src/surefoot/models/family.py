"""What a family's file gives for each architecture that it serves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.configs.block import BlockDrafterConfig
from surefoot.checkpoint.configs.decoder import DecoderConfig
from surefoot.checkpoint.configs.keys import refuse_common_options
from surefoot.checkpoint.weights import AS_STORED, WeightsMapper
from surefoot.layers.scope import Scope
from surefoot.models.block_drafter import BackboneBuilder
from surefoot.models.decoder import Decoder

_Shape = TypeVar("_Shape", bound=DecoderConfig)


@dataclass(frozen=True)
class OwnDrafter:
    """A block drafter inside the target's checkpoint."""

    read_config: Callable[[Config], BlockDrafterConfig | None]  # None if this checkpoint lacks it.
    build: BackboneBuilder
    names: WeightsMapper


@dataclass(frozen=True)
class Family(Generic[_Shape]):
    read_config: Callable[[Config], _Shape]
    build: Callable[[Scope, _Shape], Decoder]
    model_types: tuple[str, ...]  # transformers picks its code by this, and vLLM by the architecture.
    names: WeightsMapper = AS_STORED
    drafter: OwnDrafter | None = None

    def read(self, config: Config) -> _Shape:
        config.require("model_type", *self.model_types)
        refuse_common_options(config)
        return self.read_config(config)
