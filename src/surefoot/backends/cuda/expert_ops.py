"""Launches the kernels of a mixture of experts. No tile's size depends on the batch."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from surefoot.backends.buffers import Routing, Weight
from surefoot.backends.cuda.kernels import experts, grouped
from surefoot.backends.cuda.launch import Launcher, require_shape, tile_depth

_TILE_ROWS = _TILE_COLUMNS = 64
_SHALLOWEST_SPLIT = 512
_FEW_PAIRS = 128
_PAIRS_BLOCK = 1024
_SUM_BLOCK = 256


class ExpertOps(Launcher):
    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, chosen: Tensor, weights: Tensor, live: Tensor
    ) -> None:
        (rows, count), choices = logits.shape, chosen.shape[1]
        require_shape("bias", bias, count)
        require_shape("weights", weights, rows, choices)
        if count % routing.groups or choices > count // routing.groups * min(routing.kept_groups, routing.groups):
            raise ValueError("routing must keep enough equal groups to choose from")
        tensors = {"logits": logits, "bias": bias, "chosen": chosen, "weights": weights, "live": live}
        options = {name.upper(): value for name, value in routing._asdict().items()}
        sizes = {"EXPERTS": count, "CHOICES": choices, "BLOCK": next_power_of_2(count)}
        self._launch(experts.route, (rows,), **tensors, **options, **sizes, scale=float(routing.scale), warps=1)

    def grouped_linear(self, inputs: Tensor, stack: Weight, chosen: Tensor, out: Tensor, live: Tensor) -> None:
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
            BITS=stack.bits,
            BLOCK=_FEW_PAIRS if few else max(_PAIRS_BLOCK, next_power_of_2(matrices + 1)),
            stages=2 if torch.version.hip else 3,
            **shared,
        )
        if apart:
            self._launch(
                grouped.add_grouped_splits, (pairs, cdiv(stack.outputs, _SUM_BLOCK)), **shared, BLOCK=_SUM_BLOCK
            )

    def mix(self, parts: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor, live: Tensor) -> None:
        require_shape("parts", parts, len(out), weights.shape[1], out.shape[1])
        require_shape("weights", weights, len(out), parts.shape[1])
        require_shape("shared", shared, *out.shape)
        tensors = {"parts": parts, "weights": weights, "shared": shared, "out": out, "live": live}
        self._launch_on_rows(experts.mix, out, **tensors, PARTS=parts.shape[1])
