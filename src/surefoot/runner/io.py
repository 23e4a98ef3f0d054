"""What goes into a step and what comes out. It is all flat arrays, with no reference to a request's objects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice, takewhile
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from surefoot.backends.interface import Download
from surefoot.backends.request_table import RowContents, RowDrafts, RowMasks
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.key import Batch
from surefoot.layers.lora import Factors
from surefoot.ops.input_batch import NO_TOKEN
from surefoot.ops.lora import NO_LORA

# In `DraftOrder.catch_up`. With none to compute, a draft model only takes back the drafts that were rejected.
LEFT_OUT = -1


@dataclass(frozen=True)
class DraftOrder:
    """The drafts for a model drafter to make after a step, for the next one."""

    num_drafts: int
    drafting: NDArray[np.bool_]  # For each request of the batch, as is the next.
    catch_up: NDArray[np.int32] | None = None  # The most tokens for a draft model to compute, if it may fall behind.


class Drafter(Protocol):
    """Writes drafts into the request table, behind each request's tokens. The host need not see them.

    A drafter's KV cache, if it has one, lies in the target's blocks. It covers every position that the target has
    computed, so that a prefix hit serves both, unless its orders have told it to fall behind.
    """

    graphs: GraphRunner
    lookahead: int  # The KV cache slots that it wants beyond the target's step.

    def propose(self, batch: Batch, order: DraftOrder, before_sampling: Callable[[], None] | None = None) -> None:
        """Queues its work behind the target's step on `batch`. It calls `before_sampling` once in each pass."""


class Phase(Enum):
    """The places in a step where the host can write to the request table: just before each of these."""

    FORWARD = auto()
    SAMPLING = auto()
    DRAFTING = auto()  # By a model drafter.
    DRAFT_SAMPLING = auto()  # In each of its passes.


class RowWrites(NamedTuple):
    masks: Sequence[RowMasks] = ()
    drafts: Sequence[RowDrafts] = ()


Hooks = Mapping[Phase, Callable[[], RowWrites]]


class FinishedReply(NamedTuple):
    """Tokens that a row still has, for later lookups."""

    row: int
    positions: range
    owner: int
    start: int  # In the `ReplyCache`.


class NewRequestData(NamedTuple):
    row: int
    computed: int  # Positions found in the prefix cache.
    drafter_computed: int
    contents: RowContents


class NewBlocks(NamedTuple):
    row: int
    first: int  # The place of the first of `blocks` in the row's table.
    blocks: NDArray[np.int32]
    windowed: bool = False  # Whether that is the sliding-window group's.


class StateCopy(NamedTuple):
    destination: int
    source: int


class PromptLogprobsSpan(NamedTuple):
    """Tokens of a prompt whose logits give the logprob of the token after each."""

    row: int
    first_token: int  # In the step.
    first_position: int
    length: int


class LoRALoad(NamedTuple):
    slot: int
    factors: Mapping[str, Factors]


class EncoderInput(NamedTuple):
    """An encoder's part in a step, for one multimodal feature."""

    modality: str
    rows: range  # Those of its embeddings in the encoder cache.
    data: NDArray[Any] | None = None  # With the first of its steps.
    progress: float | None = None  # The fraction of its work that is done after this. None if it was cached.
    work: float = 0  # In this step, as a number of prompt tokens.
    lora: int = NO_LORA
    # Once it is done, the KV cache slot of each of its tokens: NO_SLOT for those that a prefix hit has.
    slots: NDArray[np.int32] | None = None


@dataclass(frozen=True)
class SchedulerOutput:
    batch: Batch  # Empty in a step that only admits or encodes.
    new_requests: list[NewRequestData]
    new_blocks: list[NewBlocks]
    drafts: DraftOrder | None
    restores: list[StateCopy]  # From snapshots, before the step.
    saves: list[StateCopy]  # Into snapshots, after it and the drafter's.
    prompt_logprobs: list[PromptLogprobsSpan]  # One for each of the batch's first requests.
    lora_loads: list[LoRALoad]
    encoder_inputs: list[EncoderInput]
    finished_replies: list[FinishedReply]  # Since the step before.


class SampledToken(NamedTuple):
    id: int
    logprobs: Sequence[float] = ()  # Its row of `Samples`, as is the next. Empty unless asked for.
    logprob_ids: Sequence[int] = ()


class Outcome(NamedTuple):
    """What a step gave one request."""

    tokens: list[SampledToken]
    drafted: int
    accepted: int
    looked_up: bool  # Whether the drafts were a lookup's.
    broken: bool  # After `tokens` came logits that are not finite.
    aux_hidden_states: NDArray[Any] | None = None  # A row for each token computed.
    prompt_logprobs: Sequence[SampledToken] = ()  # They end early at logits that are not finite.


class PendingPromptLogprobs(NamedTuple):
    slabs: list[Download]
    spans: list[tuple[int, int]]  # The length of each, and its number of alternatives.

    def wait(self) -> Iterator[list[SampledToken]]:
        slabs = (slab.wait() for slab in self.slabs)
        rows = ((token, row, arrays) for ids, *arrays in slabs for row, token in enumerate(ids.tolist()))
        for length, count in self.spans:
            finite = takewhile(lambda found: found[0] != NO_TOKEN, list(islice(rows, length)))
            yield [_with_logprobs(token, row, count, arrays) for token, row, arrays in finite]


@dataclass(frozen=True)
class PendingStep:
    download: Download
    num_logprobs: list[int]  # For each request; -1 for none.
    aux_hidden_states: Download | None
    prompt_logprobs: PendingPromptLogprobs | None

    def finished(self) -> bool:
        return self.download.finished()

    def wait(self) -> list[Outcome]:
        outcomes, sampled, *logprob_arrays = self.download.wait()
        if not self.num_logprobs:
            return []
        token_ids = sampled.tolist()
        results = []
        for columns, count in zip(outcomes.tolist(), self.num_logprobs, strict=True):
            first, emitted, drafted, accepted, looked_up = columns
            tokens = [
                _with_logprobs(token, row, count, logprob_arrays) if count >= 0 else SampledToken(token)
                for row in range(first, first + emitted)
                if (token := token_ids[row]) != NO_TOKEN
            ]
            results.append(Outcome(tokens, drafted, accepted, looked_up != 0, broken=len(tokens) < emitted))
        for index, tokens in enumerate(self.prompt_logprobs.wait() if self.prompt_logprobs else ()):
            results[index] = results[index]._replace(prompt_logprobs=tokens)
        if self.aux_hidden_states is None:
            return results
        starts, aux_hidden_states = self.aux_hidden_states.wait()
        return [
            result._replace(aux_hidden_states=aux_hidden_states[starts[i] : starts[i + 1]].copy())
            for i, result in enumerate(results)
        ]


def _with_logprobs(token: int, row: int, count: int, arrays: Sequence[NDArray[Any]]) -> SampledToken:
    return SampledToken(token, *(array[row, : 1 + count].tolist() for array in arrays))
