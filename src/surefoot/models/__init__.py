"""The model families, by the architecture that config.json names."""

from typing import Any

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.errors import CheckpointError
from surefoot.models import deepseek_v2, deepseek_v4, inkling, kimi, llama, qwen3, qwen3_5, voxtral
from surefoot.models.family import Family

FAMILIES: dict[str, Family[Any]] = {
    **llama.FAMILIES,
    **qwen3.FAMILIES,
    **deepseek_v2.FAMILIES,
    **qwen3_5.FAMILIES,
    **voxtral.FAMILIES,
    **kimi.FAMILIES,
    **inkling.FAMILIES,
    **deepseek_v4.FAMILIES,
}


def family_of(checkpoint: Checkpoint) -> Family[Any]:
    architecture = checkpoint.config.architecture
    if architecture not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {architecture!r}, which is not supported. "
            f"Use a model of {', '.join(FAMILIES)}."
        )
    return FAMILIES[architecture]
