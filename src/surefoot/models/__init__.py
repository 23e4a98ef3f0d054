"""The model families, by the architecture that config.json names."""

from collections.abc import Callable
from dataclasses import dataclass

from surefoot.checkpoint import Checkpoint, Config, DecoderConfig
from surefoot.errors import CheckpointError
from surefoot.layers.scope import Scope
from surefoot.models import llama
from surefoot.models.decoder import Decoder


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Config], DecoderConfig]
    build: Callable[[Scope, DecoderConfig], Decoder]


FAMILIES = {"LlamaForCausalLM": Family(DecoderConfig.read, llama.build)}


def family_of(checkpoint: Checkpoint) -> Family:
    architecture = checkpoint.config.architecture
    if architecture not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {architecture!r}, which is not supported. "
            f"Use a model of {', '.join(FAMILIES)}."
        )
    return FAMILIES[architecture]
