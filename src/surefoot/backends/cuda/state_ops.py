"""Launches the kernels of layers that keep a state for each request."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.kernels import recurrent
from surefoot.backends.cuda.launch import Launcher, require_shape
from surefoot.ops.input_batch import InputBatch, RequestTable
from surefoot.ops.linear_attention import DeltaGates, State, StateMarks

# Narrow strips, so that one request has enough programs to fill the GPU.
_CONV_STRIP = 64
_DELTA_STRIP = 16
_CONV_TOKENS = 16


class StateOps(Launcher):
    def mark_state(self, requests: RequestTable, step: InputBatch, marks: StateMarks, lag: int) -> None:
        given = {**marks._asdict(), "table_rows": len(marks.held), "lag": lag}
        self._launch(recurrent.mark_state, (len(step.request_rows),), requests, step, **given, warps=1)

    def causal_conv1d(
        self, inputs: Tensor, taps: Tensor, silu: bool, state: State, step: InputBatch, out: Tensor
    ) -> None:
        channels = inputs.shape[1]
        require_shape("taps", taps, len(taps), channels)
        require_shape("out", out, *inputs.shape)
        ring = state.slots.shape[2] // channels
        if not 0 < len(taps) - 1 <= ring:
            raise ValueError("state must hold the inputs of every tap")
        self._launch(
            recurrent.causal_conv,
            (len(step.request_rows), cdiv(channels, _CONV_STRIP)),
            step,
            inputs=inputs,
            taps=taps,
            state=state.slots,
            table_rows=len(state.slots),
            out=out,
            TAPS=len(taps),
            SILU=silu,
            RING=ring,
            CHANNELS=channels,
            TILE_TOKENS=_CONV_TOKENS,
            STRIP=_CONV_STRIP,
        )

    def gated_delta_rule(
        self, qkv: Tensor, gates: DeltaGates, key_dim: int, state: State, step: InputBatch, out: Tensor
    ) -> None:
        """As many requests at a time as the workspace has room for the updates of their drafts."""
        entries, heads = len(step.request_rows), len(gates.decay_rates)
        value_dim, key_heads = out.shape[1] // heads, (qkv.shape[1] - out.shape[1]) // (2 * key_dim)
        decays = 1 if len(gates.decay_bias) == heads else key_dim
        require_shape("out", out, len(qkv), heads * value_dim)
        require_shape("qkv", qkv, len(out), 2 * key_heads * key_dim + heads * value_dim)
        require_shape("beta_logits", gates.beta_logits, len(qkv), heads)
        require_shape("decay_logits", gates.decay_logits, len(qkv), heads * decays)
        require_shape("decay_bias", gates.decay_bias, heads * decays)
        update = key_dim + value_dim + decays + 1
        ring = (state.slots.shape[2] - key_dim * value_dim) // update
        if ring < 0 or state.slots.shape[1] != heads or len(state.slots) < len(state.marks.held):
            raise ValueError("state must hold a matrix for each head of each request")
        shared = {"state": state.slots, **state.marks._asdict(), "table_rows": len(state.marks.held)}
        shared |= {"KEY_DIM": key_dim, "VALUE_DIM": value_dim, "UPDATE": update, "RING": ring}
        each = heads * ring * update
        shared["staged"] = staged = self._room_for(each, "The state of a request's drafts")
        at_once = len(staged) // max(1, each)
        for first in range(0, entries, at_once):
            count = min(at_once, entries - first)
            shared |= {"request_rows": step.request_rows[first:], "query_starts": step.query_starts[first:]}
            self._launch(
                recurrent.delta_rule,
                (count, heads, cdiv(value_dim, _DELTA_STRIP)),
                step,
                qkv=qkv,
                **gates._asdict(),
                out=out,
                KEY_HEADS=key_heads,
                DECAYS=decays,
                KEY_BLOCK=next_power_of_2(key_dim),
                DECAY_BLOCK=next_power_of_2(decays),
                STRIP=_DELTA_STRIP,
                warps=1,
                **shared,
            )
            if ring:
                self._launch(recurrent.keep_updates, (count, heads), step, **shared, BLOCK=next_power_of_2(update))
