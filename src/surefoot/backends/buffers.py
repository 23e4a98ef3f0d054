"""The groups of tensors that ops take. All are int32 unless a comment says otherwise."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

NO_REQUEST = -1
NO_SLOT = -1
NO_ADAPTER = -1
NO_MATRIX = -1  # Of a stack. The output is left as it was.
NO_TOKEN = -1  # Sampled when the logits are not finite.
EXCLUDED = -1e30  # The logit of a token that cannot be drafted.


class AttentionMask(NamedTuple):
    causal: bool  # If not, a query sees up to the last token of its request in this step.
    window: int | None  # A query sees only the keys less than this far from it.


CAUSAL = AttentionMask(causal=True, window=None)


@dataclass(frozen=True)
class Weight:
    """A matrix of [outputs, inputs], or a stack of them, in whatever form its backend reads fastest."""

    data: Tensor
    outputs: int
    inputs: int
    bits: int | None = None  # Of each weight, if it is quantized.
    unsharded_outputs: int | None = None  # If ranks share the matrix. A kernel that splits its sums goes by this.

    def cut_from(self, outputs: int) -> "Weight":
        return replace(self, unsharded_outputs=outputs)


@dataclass(frozen=True)
class AdapterStack:
    """A matmul's LoRA factors, for each slot and then each of its matrices. Widths are rounded up to 16."""

    down: Tensor  # [slots * matrices, most ranks, inputs], in the model's dtype
    up: Tensor  # [slots * matrices, most ranks, outputs]
    ranks: Tensor  # [slots, matrices]; 0 where an adapter leaves the matrix alone


class AdaptedRows(NamedTuple):
    requests: Tensor  # [rows of the activations]: their rows in the request table
    slots: Tensor  # [rows of the table]: their adapters' slots, or NO_ADAPTER


@dataclass(frozen=True)
class PagedCacheSpec:
    """What an attention layer keeps for each token."""

    heads: int
    head_dim: int
    latent: bool = False  # Whether the start of a key is also its value, so that the values have no columns.

    @property
    def elements(self) -> int:
        return self.heads * self.head_dim * (1 if self.latent else 2)


@dataclass(frozen=True)
class PagedCache:
    """Both are [blocks, block_size, heads, head_dim] in the model's dtype, with strides of the backend's choice."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class StateSpec:
    """The floats that a recurrent layer keeps for each request, in equal parts."""

    parts: int
    fixed: int
    per_token: int  # For each token that may yet be taken back.

    def part_size(self, num_drafts: int) -> int:
        return self.fixed + self.per_token * (num_drafts + 1 if num_drafts else 0)


class StateMarks(NamedTuple):
    """For each row of the request table. State takes in only tokens that cannot be taken back."""

    held: Tensor  # The positions that it had taken in before this step
    settled: Tensor  # Those that it will have taken in after it


@dataclass(frozen=True)
class State:
    slots: Tensor  # [the table's rows and then snapshots, parts, size], float32
    marks: StateMarks


class DeltaGates(NamedTuple):
    """All float32. A token's decay is exp(-rate * softplus(logit + bias))."""

    beta_logits: Tensor  # [tokens, heads]
    decay_logits: Tensor  # [tokens, heads], or [tokens, heads * key_dim] for a decay for each channel
    decay_bias: Tensor  # One for each column of those
    decay_rates: Tensor  # [heads]


class Routing(NamedTuple):
    """How a token chooses its experts."""

    sigmoid: bool = False  # If not, the scores are a softmax.
    renormalize: bool = False
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # A group ranks by its best score, or by the sum of its best two.


@dataclass(frozen=True)
class RequestTable:
    """A row for each running request. The device advances it, and the next step is laid out from it."""

    tokens: Tensor  # [rows, max_model_len]: the prompt, the reply so far, then the drafts
    block_table: Tensor  # [rows, blocks]
    num_tokens: Tensor  # [rows], like all that follow unless noted. Drafts are not counted
    num_drafts: Tensor
    prompt_len: Tensor
    min_len: Tensor  # No stop id is sampled at a position before this
    max_len: Tensor  # Cut to the length reached when a stop id is sampled
    seed_low: Tensor
    seed_high: Tensor
    top_k: Tensor
    num_logprobs: Tensor  # Alternatives; -1 for no logprobs at all
    temperature: Tensor  # float32, as are the next five
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    num_biases: Tensor
    bias_ids: Tensor  # [rows, most biases]
    bias_values: Tensor  # The same, float32
    num_stops: Tensor
    stop_ids: Tensor  # [rows, most stops]
    bad_words_len: Tensor
    bad_words: Tensor  # [rows, room]: token sequences that a reply must not complete, each backwards and then NO_TOKEN
    survival: Tensor  # [rows, drafts], float32: a block drafter's estimate that each draft will be accepted
    masked: Tensor  # Whether `masks` applies
    masks: Tensor  # [rows, (1 + drafts) * words]: a bit for each allowed token, for each verified position


@dataclass(frozen=True)
class StepLayout:
    """Where each request's tokens lie in one step. The host writes the first three; `prepare` derives the rest."""

    request_rows: Tensor  # [requests]; NO_REQUEST for padding
    planned_lens: Tensor  # [requests]: at most this many tokens
    slot_limits: Tensor  # [requests]: positions from here on have no cache block
    computed: Tensor  # [table rows]: positions in this model's cache. It lasts from step to step
    query_starts: Tensor  # [requests + 1]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]; NO_SLOT for padding
    live_tokens: Tensor  # [1]
    logit_starts: Tensor  # [requests + 1]
    logit_tokens: Tensor  # [logit rows]: the tokens that are sampled from
    logit_requests: Tensor  # [logit rows]: their rows in the table
    logit_positions: Tensor  # [logit rows]: the positions that they predict
    live_logits: Tensor  # [slabs]


@dataclass(frozen=True)
class Samples:
    """Column 0 has the sampled token's logprob and rank, and the rest the likeliest tokens' logprobs and ids."""

    token_ids: Tensor  # [logit rows]
    logprobs: Tensor  # [logit rows, 1 + alternatives], float32; no columns if none are ever reported
    logprob_ids: Tensor  # The same shape

    def __getitem__(self, rows: slice) -> "Samples":
        return Samples(self.token_ids[rows], self.logprobs[rows], self.logprob_ids[rows])


@dataclass(frozen=True)
class DraftCursors:
    """For each block whose drafts are being chosen."""

    request_rows: Tensor
    positions: Tensor  # Of the next draft
    previous: Tensor  # The token before it

    def __getitem__(self, blocks: slice) -> "DraftCursors":
        return DraftCursors(self.request_rows[blocks], self.positions[blocks], self.previous[blocks])


@dataclass(frozen=True)
class BlockLayout:
    """Where the drafts of a block drafter's pass come from. The live blocks come first."""

    cursors: DraftCursors  # [requests]
    draft_rows: Tensor  # [requests * drafts]: the token of the pass that predicts each draft
    live_blocks: Tensor  # [slabs]
    live_drafts: Tensor  # [slabs]


class OutcomeColumn(IntEnum):
    """What `accept` writes for each request."""

    FIRST_LOGIT = 0
    EMITTED = 1
    DRAFTED = 2
    ACCEPTED = 3
