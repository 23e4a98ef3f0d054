"""The layers that keep a recurrent state for each request: the short convolution and the gated delta rule.

A state's slot is laid out as csrc/ops/linear_attention.h says.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus

from surefoot.ops.input_batch import InputBatch, RequestTable, request_spans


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


class LinearAttentionOps(Protocol):
    def mark_state(self, requests: RequestTable, step: InputBatch, marks: StateMarks, lag: int) -> None:
        """Lets the state take in this step's tokens, except drafts and the last `lag` tokens before them."""
        for row, tokens in request_spans(step):
            held = marks.held[row] = int(marks.settled[row])
            marks.settled[row] = max(
                held, min(int(step.positions[tokens[-1]]) + 1, int(requests.num_tokens[row]) - lag)
            )

    def causal_conv1d(
        self, inputs: Tensor, weight: Tensor, silu: bool, state: State, step: InputBatch, out: Tensor
    ) -> None:
        """A convolution of each channel along the request, or its SiLU. The last row of `weight` is the token's own."""
        for row, tokens in request_spans(step):
            ring = state.slots[row].view(-1, inputs.shape[1])
            for token in tokens:
                position = int(step.positions[token])
                earlier = range(1, min(len(weight), position + 1))
                total = weight[-1] * inputs[token]
                total += sum(weight[-1 - back] * ring[(position - back) % len(ring)] for back in earlier)
                out[token] = total * total.sigmoid() if silu else total
                ring[position % len(ring)] = inputs[token]

    def gated_delta_rule(
        self, qkv: Tensor, gates: DeltaGates, key_dim: int, state: State, step: InputBatch, out: Tensor
    ) -> None:
        """The gated delta rule, token by token, with queries and keys normalised.

        The updates of unsettled tokens are kept aside, and the next step replays those that were accepted.
        """
        heads = len(gates.decay_rates)
        sizes = (key_dim, out.shape[1] // heads, len(gates.decay_bias) // heads, 1)
        for row, tokens in request_spans(step):
            stored = state.slots[row, :, : sizes[0] * sizes[1]].view(heads, *sizes[:2])
            ring = state.slots[row, :, sizes[0] * sizes[1] :].view(heads, -1, sum(sizes))
            held, settled, first = (int(n) for n in (*(m[row] for m in state.marks), step.positions[tokens[0]]))
            matrix = stored.clone() if held else stored.zero_().clone()
            for position in range(held, first + len(tokens)):
                if position < first:
                    query, update = None, ring[:, position % ring.shape[1]]
                else:
                    query, update = _read_token(qkv, gates, tokens[position - first], *sizes[:2])
                key, value, decay, beta = torch.split(update, list(sizes), dim=1)
                matrix = matrix * decay[:, :, None]
                matrix += key[:, :, None] * ((value - torch.einsum("hk,hkv->hv", key, matrix)) * beta)[:, None]
                if position < settled:
                    stored[:] = matrix
                else:
                    ring[:, position % ring.shape[1]] = update.clone()
                if query is not None:
                    out[tokens[position - first]] = torch.einsum("hk,hkv->hv", query, matrix).flatten()


def _read_token(qkv: Tensor, gates: DeltaGates, token: int, key_dim: int, value_dim: int) -> tuple[Tensor, Tensor]:
    """For each head: the query, and the key, value, decays and beta side by side."""
    heads = len(gates.decay_rates)
    both = qkv[token, : -heads * value_dim].view(2, -1, key_dim)
    both = both * (both.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    query, key = both.repeat_interleave(heads // both.shape[1], dim=1)
    logits, rates = (gates.decay_logits[token] + gates.decay_bias).view(heads, -1), gates.decay_rates[:, None]
    logs = -rates * softplus(logits) if gates.decay_bound is None else gates.decay_bound * (rates * logits).sigmoid()
    value, decay = qkv[token, -heads * value_dim :].view(heads, -1), logs.exp()
    return query * key_dim**-0.5, torch.cat([key, value, decay, gates.beta_logits[token, :, None].sigmoid()], 1)
