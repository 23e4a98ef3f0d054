"""The model families, by the architecture that config.json names."""

from collections.abc import Callable
from dataclasses import dataclass

from surefoot.checkpoint import Checkpoint, Config, DecoderConfig
from surefoot.errors import CheckpointError
from surefoot.layers.scope import Scope
from surefoot.models import deepseek_v2, llama, qwen3, qwen3_5
from surefoot.models.decoder import Decoder


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Config], DecoderConfig]
    build: Callable[[Scope, DecoderConfig], Decoder]


FAMILIES = {
    "LlamaForCausalLM": Family(DecoderConfig.read, llama.build),
    "Qwen2ForCausalLM": Family(qwen3.read_qwen2, llama.build),
    "Qwen3ForCausalLM": Family(qwen3.read_dense, llama.build),
    "Qwen3MoeForCausalLM": Family(qwen3.read_moe, llama.build),
    "DeepseekV2ForCausalLM": Family(deepseek_v2.read_deepseek, deepseek_v2.build),
    "Glm4MoeLiteForCausalLM": Family(deepseek_v2.read_glm, deepseek_v2.build_glm),
    "Qwen3_5ForCausalLM": Family(qwen3_5.read_dense, qwen3_5.build),
    "Qwen3_5ForConditionalGeneration": Family(qwen3_5.read_dense, qwen3_5.build),
    "Qwen3_5MoeForCausalLM": Family(qwen3_5.read_moe, qwen3_5.build),
    "Qwen3_5MoeForConditionalGeneration": Family(qwen3_5.read_moe, qwen3_5.build),
}


def family_of(checkpoint: Checkpoint) -> Family:
    architecture = checkpoint.config.architecture
    if architecture not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {architecture!r}, which is not supported. "
            f"Use a model of {', '.join(FAMILIES)}."
        )
    return FAMILIES[architecture]
