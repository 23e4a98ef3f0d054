"""The ops of layers that keep a state for each request."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.ops.input_batch import InputBatch, RequestTable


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
    """All float32. The log of a token's decay is -rate * softplus(logit + bias), unless it has a bound."""

    beta_logits: Tensor  # [tokens, heads]
    decay_logits: Tensor  # [tokens, heads], or [tokens, heads * key_dim] for a decay for each channel
    decay_bias: Tensor  # One for each column of those
    decay_rates: Tensor  # [heads]
    decay_bound: float | None = None  # Below zero. The log is then bound * sigmoid(rate * (logit + bias)).


class StateOps(Protocol):
    def mark_state(self, requests: RequestTable, step: InputBatch, marks: StateMarks, lag: int) -> None:
        """Lets the state take in this step's tokens, except drafts and the last `lag` tokens before them."""

    def causal_conv1d(
        self, inputs: Tensor, taps: Tensor, silu: bool, state: State, step: InputBatch, out: Tensor
    ) -> None:
        """A convolution of each channel along the request, or its SiLU. The last of `taps` is for the token itself."""

    def gated_delta_rule(
        self, qkv: Tensor, gates: DeltaGates, key_dim: int, state: State, step: InputBatch, out: Tensor
    ) -> None:
        """The gated delta rule, token by token, with queries and keys normalised.

        The updates of unsettled tokens are kept aside, and the next step replays those that were accepted.
        """
