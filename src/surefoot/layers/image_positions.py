"""The two ways in which a decoder's attention may treat an image. Each runs once in a step, before the layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.input_batch import InputBatch
from surefoot.ops.paged_attention import AttentionMask


class MRope:
    """Qwen's interleaved M-RoPE: frequencies take turns at time, height and width, until the last two have their share.

    A token's position is then no longer its place in the KV cache. Text resumes after the longer side of an image.
    """

    def __init__(self, scope: Scope, table: Tensor, mrope_section: Sequence[int]) -> None:
        frequencies = range(table.shape[1] // 2)
        axes = [index % 3 if index // 3 < mrope_section[index % 3] else 0 for index in frequencies]
        self._table, self._axes = table, scope.table(torch.tensor(axes), torch.int32)
        self._angles, self._rows = scope.scratch("M-RoPE's angles", table.shape[1]), scope.scratch("M-RoPE's rows", 1)

    def __call__(self, step: Step) -> None:
        assert step.features is not None
        angles, batch = self.table_and_batch(step, step.batch)
        step.ops.mrope(step.batch, step.features.images, self._table, self._axes, angles, batch.positions)

    def table_and_batch(self, step: Step, batch: InputBatch) -> tuple[Tensor, InputBatch]:
        """What `rope_cache` takes."""
        return step.scratch[self._angles], replace(batch, positions=step.scratch[self._rows].view(torch.int32)[:, 0])


class BidirectionalImages:
    """Gemma 3's: the tokens of an image see each other. So no chunk of a prefill may end inside one."""

    def __init__(self, scope: Scope, tokens: int) -> None:
        scope.needs.unsplit_tokens = tokens
        self._last_keys = scope.scratch("last keys", 1)

    def __call__(self, step: Step) -> None:
        assert step.features is not None
        step.ops.image_last_keys(step.batch, step.features.images, self._last_keys_in(step))

    def widened(self, mask: AttentionMask, step: Step) -> AttentionMask:
        return mask._replace(last_keys=self._last_keys_in(step))

    def _last_keys_in(self, step: Step) -> Tensor:
        return step.scratch[self._last_keys].view(torch.int32)[:, 0]
