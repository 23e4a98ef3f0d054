"""The architectures that are served, and what a family's module gives for each. It is imported on first use."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles
from surefoot.checkpoint.gguf.checkpoint import GgufCheckpoint
from surefoot.checkpoint.gguf.file import quoted
from surefoot.checkpoint.gguf.files import GgufFiles
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.checkpoint.keys import refuse_common_options
from surefoot.checkpoint.lora import SplitGateUp
from surefoot.checkpoint.overrides import Overrides
from surefoot.checkpoint.weights import AS_STORED, WeightsMapper
from surefoot.errors import CheckpointError
from surefoot.layers.scope import Scope
from surefoot.layers.vision_encoder import VisionConfig
from surefoot.models.decoder import Decoder, DecoderConfig

if TYPE_CHECKING:
    from surefoot.models.chain.model import Wiring
    from surefoot.models.dflash.config import BlockDrafterConfig
    from surefoot.models.dflash.model import BackboneBuilder

# By the name in config.json: a module of this package, and its Family.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama:LLAMA",
    "MistralForCausalLM": "mistral:MISTRAL",
    "MinistralForCausalLM": "mistral:MISTRAL",
    "MixtralForCausalLM": "mistral:MIXTRAL",
    "Ministral3ForCausalLM": "mistral:MINISTRAL3",
    "Mistral3ForConditionalGeneration": "mistral:MISTRAL3",
    "Phi3ForCausalLM": "phi3:PHI3",
    "SmolLM3ForCausalLM": "smollm3:SMOLLM3",
    "Qwen2ForCausalLM": "qwen3:QWEN2",
    "Qwen3ForCausalLM": "qwen3:QWEN3",
    "Qwen3MoeForCausalLM": "qwen3:QWEN3_MOE",
    "Qwen3VLForConditionalGeneration": "qwen3_vl:QWEN3_VL",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl:QWEN3_VL_MOE",
    "DeepseekV2ForCausalLM": "deepseek_v2:DEEPSEEK_V2",
    "DeepseekV3ForCausalLM": "deepseek_v3:DEEPSEEK_V3",
    "Glm4MoeLiteForCausalLM": "deepseek_v3:GLM4_MOE_LITE",
    "Glm4MoeForCausalLM": "glm4_moe:GLM4_MOE",
    "Qwen3NextForCausalLM": "qwen3_next:QWEN3_NEXT",
    "Qwen3_5ForCausalLM": "qwen3_5:QWEN3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5:QWEN3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5:QWEN3_5_MOE",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5:QWEN3_5_MOE",
    "VoxtralForConditionalGeneration": "voxtral:VOXTRAL",
    "Idefics3ForConditionalGeneration": "smolvlm:SMOLVLM",
    "SmolVLMForConditionalGeneration": "smolvlm:SMOLVLM",
    "KimiLinearForCausalLM": "kimi.model:KIMI",
    "KimiK3ForConditionalGeneration": "kimi.model:KIMI",
    "InklingForCausalLM": "inkling.model:INKLING",
    "InklingForConditionalGeneration": "inkling.model:INKLING",
    "DeepseekV4ForCausalLM": "deepseek_v4.model:DEEPSEEK_V4",
    "GraniteForCausalLM": "granite:GRANITE",
    "GraniteMoeHybridForCausalLM": "granite:GRANITE_HYBRID",
    "GptOssForCausalLM": "gpt_oss:GPT_OSS",
    "Gemma3ForCausalLM": "gemma.model:GEMMA3",
    "Gemma3ForConditionalGeneration": "gemma.model:GEMMA3",
    "Gemma4ForCausalLM": "gemma.model:GEMMA4",
    "Gemma4ForConditionalGeneration": "gemma.model:GEMMA4",
    "Gemma4UnifiedForCausalLM": "gemma.model:GEMMA4_UNIFIED",
    "Gemma4UnifiedForConditionalGeneration": "gemma.model:GEMMA4_UNIFIED",
}

# By a GGUF file's general.architecture: a module, and its function that completes a `Translation`.
GGUF_ARCHITECTURES = {
    "llama": "llama:from_gguf",
    "mistral3": "mistral:from_gguf",
    "phi3": "phi3:from_gguf",
    "smollm3": "smollm3:from_gguf",
    "qwen2": "qwen3:qwen2_from_gguf",
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), "qwen3:from_gguf"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen3_5:from_gguf"),
    "qwen3next": "qwen3_next:from_gguf",
    "deepseek2": "deepseek_v3:from_gguf",
    "glm4moe": "glm4_moe:from_gguf",
    "granite": "granite:from_gguf",
    "gpt-oss": "gpt_oss:from_gguf",
    "gemma3": "gemma.gguf:gemma3_from_gguf",
    "gemma4": "gemma.gguf:gemma4_from_gguf",
}

_Config = TypeVar("_Config", bound=DecoderConfig)


@dataclass(frozen=True)
class OwnDrafter:
    """A block drafter inside the target's checkpoint."""

    read_config: Callable[[Config], "BlockDrafterConfig | None"]  # None if this checkpoint lacks it.
    build: "BackboneBuilder"
    weights_mapper: WeightsMapper


@dataclass(frozen=True)
class Mtp(Generic[_Config]):
    """The multi-token prediction module that a family's checkpoints may hold."""

    prefix: Callable[[_Config], str]  # Of its tensors, after the family's `weights_mapper`.
    marker: str  # One of them, without that prefix, which no other drafter has.
    build: "Callable[[Scope, _Config, Decoder], Wiring]"  # From a scope with that prefix, and the target.


@dataclass(frozen=True)
class Family(Generic[_Config]):
    read_config: Callable[[Config], _Config]
    build: Callable[[Scope, _Config], Decoder]
    model_types: tuple[str, ...]  # transformers picks its code by this, and vLLM by the architecture.
    weights_mapper: WeightsMapper = AS_STORED
    drafters: Mapping[str, OwnDrafter] = field(default_factory=dict)  # By the method of speculative_config.
    mtp: Mtp[_Config] | None = None
    end_tokens: tuple[str, ...] = ()  # They end a reply even if the checkpoint's files do not list them.
    split_gate_up: SplitGateUp | None = None  # If a LoRA may target its stacks of experts.
    own_options: tuple[str, ...] = ()  # Keys that other families are refused for, and that its reader deals with.
    read_vision: Callable[[Config, Config], VisionConfig] | None = None  # From the config and the preprocessor's.

    def read(self, config: Config) -> _Config:
        config.require("model_type", *self.model_types)
        refuse_common_options(config, self.own_options)
        return self.read_config(config)


def load_family(architecture: str) -> Family[Any]:
    return cast(Family[Any], resolve_name(f"{__package__}.{ARCHITECTURES[architecture]}"))


def open_checkpoint(files: ModelFiles, only_drafts: bool = False, overrides: Overrides | None = None) -> Checkpoint:
    """In either format. Only its family can make a config of a GGUF file."""
    if not isinstance(files, GgufFiles):
        return Checkpoint(files, only_drafts, overrides)
    architecture = files.gguf.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in GGUF_ARCHITECTURES:
        raise CheckpointError(
            f"{files.name} has the architecture {quoted(architecture)}, which is not supported in GGUF. "
            f"Use the model's safetensors, or a GGUF file of {', '.join(sorted(GGUF_ARCHITECTURES))}."
        )
    translation = Translation(files, architecture)
    resolve_name(f"{__package__}.{GGUF_ARCHITECTURES[architecture]}")(translation)
    translation.finish()
    return GgufCheckpoint(files, translation, only_drafts, overrides)


def family_of(checkpoint: Checkpoint) -> Family[Any]:
    architecture = checkpoint.config.architecture
    if architecture not in ARCHITECTURES:
        nearest = _nearest(architecture)
        hint = f" The nearest that is supported is {nearest}." if nearest else ""
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {architecture!r:.100}, which is not supported.{hint} "
            f"Use a model of {', '.join(sorted(ARCHITECTURES))}."
        )
    return load_family(architecture)


def _nearest(architecture: str) -> str | None:
    """By the family's part of the name. What follows it is the task, which most have in common."""

    def family(name: str) -> str:
        return re.sub(r"(For[A-Z].*|LMHeadModel|Model)$", "", name[:100]).lower()

    names = {family(name): name for name in reversed(ARCHITECTURES)}
    return next((names[each] for each in get_close_matches(family(architecture), names, 1, 0.65)), None)
