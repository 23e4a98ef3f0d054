"""The transformer of every encoder, in which each row of a feature sees all the others, and the usual projector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from surefoot.layers.encoder import Chunk, Chunks, EncoderBuffers, Slices
from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part, fused
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.paged_attention import CAUSAL, KVCache, KVCacheSpec

# With more keys than this, a chunk has fewer rows, so that its attention stays a short slice.
_KEYS_OF_A_FULL_CHUNK = 4096
_FEWEST_ROWS = 96


@dataclass(frozen=True)
class EncoderConfig:
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    layer_norm_eps: float
    tanh_gelu: bool

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads


class LayerNames(NamedTuple):
    """Of the modules in a checkpoint."""

    layers: str
    attention_norm: str
    qkv: tuple[str, ...]  # Three matrices, or one that has them in turn.
    out_proj: str
    mlp_norm: str
    fc1: str
    fc2: str
    keys_have_bias: bool = True


class LayerNorm:
    def __init__(self, scope: Scope, width: int, epsilon: float) -> None:
        self.weight, self.bias = (scope.constant(scope.read(name, (width,))) for name in ("weight", "bias"))
        self._epsilon = epsilon
        self._out = scope.scratch("normed", width)

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step, out: Tensor | None = None) -> Tensor:
        """First adds `hidden`, if there is one, into `residual`."""
        out = step.scratch[self._out] if out is None else out
        step.ops.fused_add_layer_norm(hidden, residual, self.weight, self.bias, self._epsilon, out, step.live)
        return out


class Projector(Protocol):
    """From the rows of each token, side by side, to the decoder's embedding."""

    work: int  # Multiply-adds for a token.

    def __call__(self, joined: Tensor, out: Tensor, step: Step) -> None: ...


class MLPProjector:
    def __init__(self, scope: Scope, names: Sequence[str], widths: Sequence[int], bias: bool) -> None:
        """The widths are those of its inputs, its middle and its outputs."""
        self.first = GatheredLinear(scope, widths[0], names[0], widths[1], bias)
        self.second = GatheredLinear(scope, widths[1], names[1], widths[2], bias)
        self.work = widths[1] * (widths[0] + widths[2])

    def __call__(self, joined: Tensor, out: Tensor, step: Step) -> None:
        step.ops.gelu(hidden := self.first(joined, step), step.live)
        self.second(hidden, step, out)


def project(projector: Projector, chunks: Chunks, rows: Tensor, out: Tensor) -> Slices:
    joined = rows.view(len(out), -1)
    for chunk in chunks.of(len(out)):
        projector(joined[chunk.rows], out[chunk.rows], chunk.step)
        yield chunk.size * projector.work


@dataclass(frozen=True)
class Activations:
    """Of one feature. All the layers use them in turn."""

    chunks: list[Chunk]
    residual: Tensor
    spare: Tensor  # A layer's queries, and in the end the final norm's result.
    cache: KVCache
    block_table: Tensor
    last_position: Tensor  # For each row of a chunk. A causal query that stands there sees every key.


class EncoderTransformer:
    """A layer takes two passes over the chunks: one writes all the keys and values, and the other does the rest."""

    def __init__(self, scope: Scope, config: EncoderConfig, names: LayerNames) -> None:
        self.config = config
        self.needs = scope.needs
        self.layers = [_Layer(scope / f"{names.layers}.{index}", config, names) for index in range(config.num_layers)]

    def work(self, rows: int) -> int:
        return len(self.layers) * rows * sum(self._work_of_a_row(rows))

    def run(self, layer: int, own: Activations, rope_table: Tensor | None = None) -> Slices:
        first_pass, second_pass = self._work_of_a_row(len(own.residual))
        for chunk in own.chunks:
            self.layers[layer].write_cache(own, chunk, rope_table)
            yield chunk.size * first_pass
        for chunk in own.chunks:
            self.layers[layer].attend_and_mix(own, chunk)
            yield chunk.size * second_pass

    def _work_of_a_row(self, rows: int) -> tuple[int, int]:
        width = self.config.hidden_size
        return 3 * width * width, width * (2 * rows + width + 2 * self.config.intermediate_size)


class TransformerBuffers:
    def __init__(self, transformer: EncoderTransformer, buffers: EncoderBuffers, most_rows: int) -> None:
        self.chunks = Chunks(buffers, most_rows, transformer.needs)
        self._backend = buffers.backend
        self._residual, self._spare = (buffers.zeros(most_rows, transformer.config.hidden_size) for _ in range(2))
        self._cache = buffers.kv_cache(transformer.layers[0].cache_spec, most_rows)
        self._last_position = buffers.integers([0] * self.chunks.size)

    def begin(self, rows: int) -> Activations:
        self._backend.upload(self._last_position, np.full(self.chunks.size, rows - 1, np.int32))
        chunks = self.chunks.of(rows, max(_FEWEST_ROWS, self.chunks.size * _KEYS_OF_A_FULL_CHUNK // rows))
        return Activations(chunks, self._residual[:rows], self._spare[:rows], *self._cache, self._last_position)


def final_norm(norm: LayerNorm, own: Activations) -> Tensor:
    for rows, step in own.chunks:
        norm(None, own.residual[rows], step, own.spare[rows])
    return own.spare


class _Layer:
    def __init__(self, scope: Scope, config: EncoderConfig, names: LayerNames) -> None:
        width, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        heads = scope.ranks.shard_heads(config.num_heads, config.num_heads).heads
        self._gather = Gather(scope, heads.times(dim))
        parts = [Part(name, width, self._gather.shard.own) for name in names.qkv]
        parts = fused(names.qkv[0], 3 * parts) if len(parts) == 1 else parts
        self.attention_norm = LayerNorm(scope / names.attention_norm, width, config.layer_norm_eps)
        self.qkv_proj = Linear(scope, width, *parts, bias=names.keys_have_bias)
        if not names.keys_have_bias:
            query_bias, value_bias = (part.read(scope, "bias").float() for part in parts[::2])
            self.qkv_proj.biases = [scope.constant(torch.cat([query_bias, torch.zeros_like(query_bias), value_bias]))]
        self.out_proj = GatheredLinear(scope, width, names.out_proj, width, bias=True)
        self.mlp_norm = LayerNorm(scope / names.mlp_norm, width, config.layer_norm_eps)
        self.fc1 = GatheredLinear(scope, width, names.fc1, inner, bias=True)
        self.fc2 = GatheredLinear(scope, inner, names.fc2, width, bias=True)
        self.cache_spec = KVCacheSpec(heads.size, dim)
        self._scale, self._tanh_gelu = 1 / math.sqrt(dim), config.tanh_gelu
        self._kernel = scope.attention.ops.paged_attention
        self._attended = scope.scratch("attended", width)

    def write_cache(self, own: Activations, chunk: Chunk, rope_table: Tensor | None) -> None:
        (rows, step), width = chunk, self._gather.shard.size
        qkv = self.qkv_proj(self.attention_norm(None, own.residual[rows], step), step)
        step.ops.rope_cache(qkv, rope_table, own.cache, step.batch)
        step.ops.add(None, qkv[:, :width], 1, own.spare[rows, :width], step.live)

    def attend_and_mix(self, own: Activations, chunk: Chunk) -> None:
        (rows, step), residual = chunk, own.residual[chunk.rows]
        queries, attended = own.spare[rows, : self._gather.shard.size], step.scratch[self._attended]
        batch, out = replace(step.batch, positions=own.last_position[: chunk.size]), self._gather.own(attended)
        step.breakable(
            "attention", lambda: self._kernel(queries, own.cache, batch, own.block_table, self._scale, CAUSAL, out)
        )
        hidden = self.out_proj(self._gather(attended, step), step)
        hidden = self.fc1(self.mlp_norm(hidden, residual, step), step)
        step.ops.gelu(hidden, step.live, self._tanh_gelu)
        step.ops.add(self.fc2(hidden, step), residual, 1, residual, step.live)
