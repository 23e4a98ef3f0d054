"""What a model drafter gives the engine. Each method's file has a `DrafterSpec`, and the `Drafter` that it builds."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.config.speculative import SpeculativeConfig
from surefoot.errors import CheckpointError, ConfigError
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.limits import Capacity
from surefoot.graphs.program import Program
from surefoot.models.decoder import Decoder
from surefoot.models.loader import ModelSource, Placement, WeightSource
from surefoot.ops.needs import Needs
from surefoot.runner.io import Drafter
from surefoot.spec_decode.costs import DrafterCost
from surefoot.tokenizer.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

PICK_ANOTHER = "Pick a drafter made for this target, or leave it out."


class UnsupportedDrafterError(ConfigError):
    """A sound drafter, of a kind that is not implemented. The engine can start without it, to the same replies."""


class Target(NamedTuple):
    """What is known of the target before its weights load."""

    source: ModelSource
    tokenizer: Tokenizer
    dtype: str  # The option, which may be auto.


class LoadedModel(Protocol):
    """A target or a drafter, as far as start-up counts its memory."""

    needs: Needs


class CatchUp(NamedTuple):
    """Of a drafter that may fall behind the target, and compute later what it has left out."""

    max_num_batched_tokens: int  # In one pass.
    has_state: bool  # A snapshot of recurrent state is of no use if it was taken while the drafter lagged.


@dataclass(frozen=True)
class DrafterTraits:
    """All that the scheduler knows of a method."""

    catch_up: CatchUp | None = None
    splits_budget: bool = False  # Whether it gives some requests more drafts than the mean, and others fewer.


class DrafterSpec(ABC):
    """Start-up makes one, which refuses a drafter that does not fit the target, and calls its methods in order."""

    num_drafts: int
    weights: WeightSource  # Nodes compare these, and the next.
    model_config: object
    weight_bytes: int
    cost: DrafterCost  # Known once it has been loaded.

    def __init__(self, config: SpeculativeConfig, checkpoint: Checkpoint, target: Target) -> None:
        """`checkpoint` is that of `config.model`. No weights are read yet."""
        self.config = config

    @staticmethod
    def declared_method(checkpoint: Checkpoint, target: Target) -> str | None:
        """The method that the checkpoint's config names, if it is a drafter of this file's."""
        return None

    @abstractmethod
    def load(self, placement: Placement, target: Decoder) -> LoadedModel:
        """No buffers have been allocated yet, so it may ask the target for aux hidden states."""

    @abstractmethod
    def allocate(self, target: Program) -> Program:
        """Its buffers, all from the backend of `target`, and its step. It is also called just to count their bytes."""

    @abstractmethod
    def build(self, graphs: GraphRunner) -> Drafter:
        """`graphs` runs the program of `allocate`."""

    @abstractmethod
    def traits(self, capacity: Capacity) -> DrafterTraits: ...


def require_equal(what: str, drafter: WeightSource, drafters: int, target: Target, targets: int) -> None:
    if drafters != targets:
        raise ConfigError(
            f"The drafter {drafter.name} has {what.format(drafters)} and the target {target.source.name} has "
            f"{targets:,}. {PICK_ANOTHER}"
        )


def require_same_tokens(drafter: Checkpoint, target: Target, needs_tokenizer: bool = False) -> None:
    """A drafter that is made for one target seldom comes with a tokenizer, and then there is nothing to compare."""
    try:
        if drafter.name == target.source.name or not (needs_tokenizer or Tokenizer.is_in(drafter.files)):
            return
        tokenizer = Tokenizer(drafter.files)
    except CheckpointError as error:  # Offline, a cache may not know whether there is one.
        if needs_tokenizer:
            raise
        _log.warning("The tokens of the drafter %s were not compared with the target's. %s", drafter.name, error)
        return
    own, targets = (
        {token_id: token for token, token_id in each.vocabulary().items()} for each in (tokenizer, target.tokenizer)
    )
    # Fine-tunes add a few special tokens in spare ids, which does no harm.
    for token_id in sorted(own.keys() & targets.keys()):
        # A GGUF file spells some tokens with the spaces that the original marks.
        if own[token_id].replace("\u2581", " ") != targets[token_id].replace("\u2581", " "):
            raise ConfigError(
                f"The drafter {drafter.name} has another vocabulary: its token {token_id} is {own[token_id]!r} "
                f"where the target {target.source.name} has {targets[token_id]!r}. {PICK_ANOTHER}"
            )
