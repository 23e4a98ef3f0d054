"""The ops of layers that keep a state for each request. A slot is laid out as csrc/kernels/state_args.h says."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from surefoot.ops.input_batch import InputBatch, RequestTable
from surefoot.ops.linear_attention import DeltaGates, State, StateMarks
from surefoot.ops.reference.attention_ops import request_spans


class StateOps:
    def mark_state(self, requests: RequestTable, step: InputBatch, marks: StateMarks, lag: int) -> None:
        for row, tokens in request_spans(step):
            held = marks.held[row] = int(marks.settled[row])
            marks.settled[row] = max(
                held, min(int(step.positions[tokens[-1]]) + 1, int(requests.num_tokens[row]) - lag)
            )

    def causal_conv1d(
        self, inputs: Tensor, taps: Tensor, silu: bool, state: State, step: InputBatch, out: Tensor
    ) -> None:
        for row, tokens in request_spans(step):
            ring = state.slots[row].view(-1, inputs.shape[1])
            for token in tokens:
                position = int(step.positions[token])
                earlier = range(1, min(len(taps), position + 1))
                total = taps[-1] * inputs[token]
                total += sum(taps[-1 - back] * ring[(position - back) % len(ring)] for back in earlier)
                out[token] = total * total.sigmoid() if silu else total
                ring[position % len(ring)] = inputs[token]

    def gated_delta_rule(
        self, qkv: Tensor, gates: DeltaGates, key_dim: int, state: State, step: InputBatch, out: Tensor
    ) -> None:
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
