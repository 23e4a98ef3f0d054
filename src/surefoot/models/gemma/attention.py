"""Gemma 4's attention. Its values are normed too, and its last layers may read the KV caches of earlier ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.layers.attention import PagedAttention
from surefoot.layers.linear import Linear, Part
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.models.gemma.config import LayerConfig
from surefoot.ops.paged_attention import HeadNorms
from surefoot.quantization.matrix import Matrix


class Gemma4Attention(PagedAttention):
    def __init__(
        self, scope: Scope, config: LayerConfig, hidden_size: int, epsilon: float, kv_source: PagedAttention | None
    ) -> None:
        attention, dim = config.attention, config.attention.head_dim
        self._angles = load_rope(scope, config.rope, dim)
        super().__init__(scope, attention, hidden_size, self._angles, kv_source)
        order = _rotated_first(dim, config.rope.rotary_dim(dim))
        parts = [_in_order(self._queries, order)]
        if kv_source:
            self._skip_keys_and_values(scope, hidden_size)
        else:
            values = self._keys if config.k_eq_v else self._values
            parts += [_in_order(self._keys, order), values]
        read = _read_keys_once if config.k_eq_v and not kv_source else None
        self.qkv_proj = Linear(scope, hidden_size, *parts, bias=attention.qkv_bias, read=read)
        self._query_weight, *key_weight = (
            scope.constant(scope.read(f"{name}_norm.weight", (dim,)).float()[order]) for name in "qk"[: len(parts)]
        )
        self._epsilon = epsilon
        if not kv_source:
            self.head_norms = HeadNorms(epsilon, self._query_weight, key_weight[0], scope.constant(torch.ones(dim)))

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        qkv = self.qkv_proj(hidden, step)
        if self.head_norms:
            return self._attend(qkv, step)
        step.ops.head_rms_norm(qkv, self._query_weight, self._epsilon, step.live)
        step.ops.rope(torch.unflatten(qkv, 1, (-1, len(self._query_weight))), self._angles, step.batch)
        self._attend_to_cache(qkv, step)
        return self._output(step)

    def _skip_keys_and_values(self, scope: Scope, hidden_size: int) -> None:
        """Releases store them, and LoRAs adapt them, though no code reads them."""
        for name in ("k_proj", "v_proj", "k_norm"):
            scope.weights.skip_all(f"{scope.prefix}{name}.")
        for part in (self._keys, self._values):
            scope.lora_site([part.name], (part.outputs, hidden_size), (part.width, hidden_size), part.cut)


def _read_keys_once(scope: Scope, parts: Sequence[Part], inputs: int) -> list[Matrix]:
    queries, keys, values = parts
    shared = values.matrix(scope, inputs)
    return [queries.matrix(scope, inputs), keys.in_order(shared), shared]


def _rotated_first(head_dim: int, rotary_dim: int) -> Tensor:
    """Proportional RoPE turns the start of each half of a head, and the kernels turn the start of the whole.

    Scores do not change if queries and keys are reordered alike, and the table needs no columns for the rest.
    """
    halves = torch.arange(head_dim).view(2, -1)
    return torch.cat([halves[:, : rotary_dim // 2].flatten(), halves[:, rotary_dim // 2 :].flatten()])


def _in_order(part: Part, order: Tensor) -> Part:
    return part._replace(order=torch.arange(part.width).view(-1, len(order))[:, order].flatten())
