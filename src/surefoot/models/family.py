"""What a family's file gives for each architecture that it serves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from surefoot.checkpoint import Config, DecoderConfig
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder

_Shape = TypeVar("_Shape", bound=DecoderConfig)


@dataclass(frozen=True)
class Family(Generic[_Shape]):
    read_config: Callable[[Config], _Shape]
    build: Callable[[Scope, _Shape], Decoder]
