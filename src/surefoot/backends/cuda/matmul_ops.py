"""Launches the matmuls. No tile's size depends on the batch."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.cuda.kernels import grouped, linear, quantized, rowwise
from surefoot.backends.cuda.launch import Launcher, require_shape, tile_depth, triton_dtype
from surefoot.quantization.weight import Weight

_TILE_ROWS = _TILE_COLUMNS = 64
# A matmul with few rows is split until it has about this many programs, or its splits would be shallower than this.
_FULL_GRID = 384
_SHALLOWEST_SPLIT = 512
_FEW_PAIRS = 128
_PAIRS_BLOCK = 1024
_SUM_BLOCK = 256


def _format_of(weight: Weight) -> dict[str, Any]:
    if weight.scaled and weight.input_dtype:
        return {"BITS": weight.scaled.bits, "GROUP": weight.scaled.group, "DTYPE": triton_dtype(weight.input_dtype)}
    return {"BITS": weight.bits, "GROUP": None, "DTYPE": None}


class MatmulOps(Launcher):
    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        require_shape("out", out, len(token_ids), table.inputs)
        if table.scaled:
            raise ValueError("embed: table must not be FP8 or MXFP4")
        if table.bits is None:
            rows = {"source": table.data, "source_rows": table.outputs, "indices": token_ids}
            self._launch_on_rows(rowwise.gather, out, **rows, out=out, live=live)
            return
        tensors = {"table": table.data, "token_ids": token_ids, "out": out, "live": live}
        self._launch_on_rows(quantized.embed_quantized, out, **tensors, table_rows=table.outputs, BITS=table.bits)

    def linear(self, inputs: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, live: Tensor) -> None:
        require_shape("inputs", inputs, len(out), weight.inputs)
        require_shape("out", out, len(inputs), weight.outputs)
        depth = tile_depth(weight)
        column_tiles = cdiv(weight.outputs, _TILE_COLUMNS)
        unsharded_tiles = cdiv(weight.unsharded_outputs or weight.outputs, _TILE_COLUMNS)
        wanted_splits = max(1, min(_FULL_GRID // unsharded_tiles, weight.inputs // _SHALLOWEST_SPLIT))
        split_depth = depth * cdiv(weight.inputs, wanted_splits * depth)
        splits = cdiv(weight.inputs, split_depth)
        apart = splits > 1 and len(inputs) <= _TILE_ROWS
        shared = {
            "bias": bias,
            "out": out,
            "live": live,
            "OUTPUTS": weight.outputs,
            "SPLITS": splits,
            "TILE_ROWS": _TILE_ROWS,
        }
        self._launch(
            linear.matmul,
            (cdiv(len(inputs), _TILE_ROWS), column_tiles, splits if apart else 1),
            inputs=inputs,
            weight=weight.data,
            partials=self._room_for(splits * _TILE_ROWS * weight.outputs, "A matmul") if apart else None,
            INPUTS=weight.inputs,
            SPLIT_DEPTH=split_depth,
            TILE_COLUMNS=_TILE_COLUMNS,
            TILE_DEPTH=depth,
            **_format_of(weight),
            stages=2 if torch.version.hip else 3,
            **shared,
        )
        if apart:
            self._launch_on_rows(linear.add_splits, out, partials=self._workspace, **shared)

    def grouped_gemm(self, inputs: Tensor, stack: Weight, chosen: Tensor, out: Tensor, live: Tensor) -> None:
        require_shape("inputs", inputs, *chosen.shape, stack.inputs)
        require_shape("out", out, *chosen.shape, stack.outputs)
        pairs, matrices = chosen.numel(), len(stack.data)
        depth = tile_depth(stack)
        # The splits depend on the inputs alone, so any range of a stack's outputs has the same bits.
        split_depth = depth * cdiv(stack.inputs, max(1, stack.inputs // _SHALLOWEST_SPLIT) * depth)
        splits = cdiv(stack.inputs, split_depth)
        few = pairs <= _FEW_PAIRS
        apart = few and splits > 1 and pairs * splits * stack.outputs <= len(self._workspace)
        shared = {
            # With a last axis of its own, `chosen` may have any strides.
            **{"chosen": chosen[..., None], "choices": chosen.shape[1], "matrices": matrices, "live": live},
            **{"out": out, "outputs": stack.outputs, "splits": splits, "partials": self._workspace if apart else None},
            **{"counts": None, "lists": None},
        }
        if not few:
            room = self._room_for(matrices + 1 + pairs, "The list of chosen experts").view(torch.int32)
            shared |= {"counts": room[-matrices - 1 :], "lists": room}
            self._launch(grouped.list_pairs, (matrices + 1,), **shared, BLOCK=_PAIRS_BLOCK)
        row_tiles = pairs if few else pairs // _TILE_ROWS + min(pairs, matrices + 1)
        self._launch(
            grouped.grouped_matmul,
            (row_tiles, cdiv(stack.outputs, _TILE_COLUMNS), splits if apart else 1),
            inputs=inputs,
            stack=stack.data,
            depth=stack.inputs,
            split_depth=split_depth,
            TILE_ROWS=_TILE_ROWS,
            TILE_COLUMNS=_TILE_COLUMNS,
            TILE_DEPTH=depth,
            **_format_of(stack),
            BLOCK=_FEW_PAIRS if few else max(_PAIRS_BLOCK, next_power_of_2(matrices + 1)),
            stages=2 if torch.version.hip else 3,
            **shared,
        )
        if apart:
            self._launch(
                grouped.add_grouped_splits, (pairs, cdiv(stack.outputs, _SUM_BLOCK)), **shared, BLOCK=_SUM_BLOCK
            )
