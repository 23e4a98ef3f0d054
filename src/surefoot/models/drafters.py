"""What the drafters that read a target's hidden states share: some fields of config.json, and their vocabulary."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.errors import CheckpointError
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.layers.vocabulary import Vocabulary

QWEN3_DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "head_dim": 128, "max_position_embeddings": 32768}


@runtime_checkable
class ContextWriter(Protocol):
    def write_context(self, features: Tensor, step: Step, /) -> None:
        """Writes the tokens' keys and values, and attends to nothing."""


def read_aux_layers(config: Config, name: str, depth: int, offset: int) -> tuple[int, ...]:
    """`offset` is 1 for a field that counts the layers' inputs rather than their outputs."""
    aux_layers = tuple(layer - offset for layer in config.integers(name, minimum=offset - 1))
    if max(aux_layers) >= depth:
        raise config.error(name, f"but the target has only {depth} layers. Use a drafter made for this target.")
    return aux_layers


def read_window(layers: Config) -> int:
    # Without this flag transformers drops a Qwen3's window, so it is not known what the drafter was trained with.
    if not layers.flag("use_sliding_window", layers.text("model_type", "qwen3") != "qwen3"):
        raise layers.error("use_sliding_window", "but some layers have a sliding window. Set it to true.")
    return layers.integer("sliding_window")


def own_or(targets: Vocabulary, scope: Scope, name: str, size: int, width: int) -> Vocabulary:
    fits = (targets.gather.shard.total, targets.shape[1]) == (size, width)  # Its file may have padding rows.
    return targets if fits and not scope.has(f"{name}.weight") else Vocabulary(scope, name, size, width)


def draft_token_ids(scope: Scope, size: int, vocab_size: int) -> Tensor | None:
    """The target's id for each row of a head with a reduced vocabulary."""
    scope.weights.skip("t2d")
    if size == vocab_size and "d2t" not in scope.weights:
        return None
    ids = scope.read_ids("d2t", size) + torch.arange(size)
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise CheckpointError(
            f"The drafter's tensor d2t leads outside the vocabulary of {vocab_size:,} tokens. Download it again."
        )
    return None if torch.equal(ids, torch.arange(vocab_size)) else scope.constant(ids, torch.int32)
