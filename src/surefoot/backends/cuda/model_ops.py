"""Launches the matmul and the kernels that go row by row. No tile's size depends on the batch."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.buffers import Weight
from surefoot.backends.cuda.kernels import linear, quantized, rowwise
from surefoot.backends.cuda.launch import Launcher, require_shape, tile_depth

_TILE_ROWS = _TILE_COLUMNS = 64
# A matmul with few rows is split until it has about this many programs, or its splits would be shallower than this.
_FULL_GRID = 384
_SHALLOWEST_SPLIT = 512


class ModelOps(Launcher):
    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        if table.bits is None:
            self.gather(table.data, token_ids, out, live)
            return
        require_shape("out", out, len(token_ids), table.inputs)
        tensors = {"table": table.data, "token_ids": token_ids, "out": out, "live": live}
        self._launch_on_rows(quantized.embed_quantized, out, **tensors, table_rows=table.outputs, BITS=table.bits)

    def gather(self, source: Tensor, indices: Tensor, out: Tensor, live: Tensor) -> None:
        require_shape("out", out, len(indices), source.shape[1])
        self._launch_on_rows(
            rowwise.gather, out, source=source, source_rows=len(source), indices=indices, out=out, live=live
        )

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
            BITS=weight.bits,
            stages=2 if torch.version.hip else 3,
            **shared,
        )
        if apart:
            self._launch_on_rows(linear.add_splits, out, partials=self._workspace, **shared)

    def add_norm(
        self, hidden: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float, out: Tensor, live: Tensor
    ) -> None:
        for name, tensor in (("hidden", hidden), ("residual", residual)):
            require_shape(name, tensor, len(out), len(weight))
        tensors = {"hidden": hidden, "residual": residual, "weight": weight, "out": out, "live": live}
        block = next_power_of_2(len(weight))
        self._launch(rowwise.add_norm, (len(out),), **tensors, epsilon=epsilon, WIDTH=len(weight), BLOCK=block, warps=8)

    def head_norm(self, heads: Tensor, weight: Tensor, epsilon: float, live: Tensor) -> None:
        grid, block = (len(heads), heads.shape[1] // len(weight)), next_power_of_2(len(weight))
        tensors = {"heads": heads, "weight": weight, "live": live}
        self._launch(rowwise.head_norm, grid, **tensors, epsilon=epsilon, WIDTH=len(weight), BLOCK=block, warps=1)

    def add(self, first: Tensor | None, second: Tensor, scale: float, out: Tensor, live: Tensor) -> None:
        for name, tensor in (("first", first), ("second", second)):
            require_shape(name, tensor, *out.shape)
        self._launch_on_rows(rowwise.add, out, first=first, second=second, scale=float(scale), out=out, live=live)

    def gated_silu(self, gate_up: Tensor, out: Tensor, live: Tensor) -> None:
        require_shape("gate_up", gate_up, len(out), 2 * out.shape[1])
        self._launch_on_rows(rowwise.gated_silu, out, gate_up=gate_up, out=out, live=live)

    def gate(self, values: Tensor, gates: Tensor, silu: bool, live: Tensor) -> None:
        one_gate = gates.shape[1] == 1
        require_shape("gates", gates, len(values), 1 if one_gate else values.shape[1])
        self._launch_on_rows(rowwise.gate, values, values=values, gates=gates, live=live, SILU=silu, ONE_GATE=one_gate)
