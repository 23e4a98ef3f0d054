"""A matmul against one or more of the checkpoint's matrices, joined along their outputs."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.distributed.sharding import Shard
from surefoot.layers.lora import Cut, Factors, Shape
from surefoot.layers.scope import Scope
from surefoot.layers.step import Rows, Step
from surefoot.quantization.matrix import Matrix, join
from surefoot.quantization.shape_only import rows_of
from surefoot.quantization.weight import Weight


class Gather:
    """With one rank it does nothing."""

    def __init__(self, scope: Scope, shard: Shard) -> None:
        self.shard = shard
        self._ranks = scope.ranks
        if scope.ranks.support:
            scope.needs.supports.add(scope.ranks.support)

    def dtype_for(self, reader: "Linear | StackedLinear") -> torch.dtype:
        """Of the whole, if nothing else reads it. Ranks exchange float32."""
        return reader.input_dtype if self._ranks.size == 1 else torch.float32

    def own(self, whole: Tensor) -> Tensor:
        return whole[..., self.shard.own]

    def __call__(self, whole: Tensor, rows: Rows | Step, own: Tensor | None = None) -> Tensor:
        """This rank's columns are in place already, unless `own` has them."""
        if self._ranks.size > 1:
            part = self.own(whole) if own is None else own
            rows.breakable("all-gather", lambda: self._ranks.all_gather(part, whole, self.shard, rows.live))
        return whole


class Part(NamedTuple):
    name: str
    outputs: int
    kept: slice | None = None  # The range of its outputs to load; all by default.
    order: Tensor | None = None  # Which of those outputs it has, if not all in the checkpoint's order.

    @property
    def own(self) -> range:
        return range(self.outputs)[self.kept or slice(None)]

    @property
    def width(self) -> int:
        return len(self.own if self.order is None else self.order)

    def read(self, scope: Scope, kind: str, *inputs: int) -> Tensor:
        return self._ordered(scope.read(f"{self.name}.{kind}", (self.outputs, *inputs), self.kept))

    def matrix(self, scope: Scope, inputs: int) -> Matrix:
        """Fit only for picking rows, `Scope.pack` and `Scope.stack`."""
        return self.in_order(scope.read_matrix(f"{self.name}.weight", (self.outputs, inputs), self.kept))

    def in_order(self, matrix: Matrix) -> Matrix:
        if isinstance(matrix, Tensor):
            return self._ordered(matrix)
        return matrix if self.order is None else matrix[self.order]

    def cut(self, _matrix: int, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return down, self._ordered(up[self.kept or slice(None)])

    def _ordered(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows_of(rows, self.order)


def fused(name: str, parts: Sequence[Part]) -> list[Part]:
    """The same rows, from the one tensor `name` that has those parts in turn."""
    *starts, outputs = accumulate((part.outputs for part in parts), initial=0)
    return [
        Part(name, outputs, slice(start + part.own.start, start + part.own.stop), part.order)
        for start, part in zip(starts, parts, strict=True)
    ]


# From a scope, some parts and their inputs, to the parts' matrices.
PartsReader = Callable[[Scope, Sequence[Part], int], list[Matrix]]


class _PartsSite:
    """Neighbouring parts of one shape, such as gate and up, are a stack to a LoRA, and so take one call."""

    def __init__(self, scope: Scope, parts: Sequence[Part], inputs: int) -> None:
        def cut(matrix: int, down: Tensor, up: Tensor) -> Factors:
            return parts[matrix].cut(matrix, down, up)

        shape, own_shape = (parts[0].outputs, inputs), (parts[0].width, inputs)
        self.width = len(parts) * parts[0].width
        self._site = scope.lora_site([part.name for part in parts], shape, own_shape, cut)
        self._each = scope.constant(torch.arange(len(parts)), torch.int32)
        self._by_part = len(parts), parts[0].width

    def __call__(self, inputs: Tensor, out: Tensor, step: Step) -> None:
        count = self._by_part[0]
        chosen = self._each.expand(len(out), -1) if count > 1 else None
        self._site(inputs[:, None].expand(-1, count, -1), chosen, torch.unflatten(out, 1, self._by_part), step)


def _unsharded(parts: Sequence[Part]) -> int:
    return sum({part.name: part.outputs for part in parts}.values())


def runs_of_one_type(matrices: Sequence[Matrix]) -> list[slice]:
    """Each is a GEMM of its own, as joining them all would make floats of them."""

    def is_like(one: Matrix, other: Matrix) -> bool:
        return isinstance(other, Tensor) and one.dtype == other.dtype if isinstance(one, Tensor) else one.is_like(other)

    starts = [index for index, matrix in enumerate(matrices) if not index or not is_like(matrices[index - 1], matrix)]
    return [slice(start, stop) for start, stop in pairwise([*starts, len(matrices)])]


class Linear:
    def __init__(
        self,
        scope: Scope,
        inputs: int,
        *parts: Part,
        bias: bool = False,
        exact: bool = False,
        read: PartsReader | None = None,
    ) -> None:
        if read:
            matrices = read(scope, parts, inputs)
        else:
            matrices = [part.read(scope, "weight", inputs) if exact else part.matrix(scope, inputs) for part in parts]
        runs = runs_of_one_type(matrices) if scope.weights.mixes_types else [slice(None)]
        packing = scope.without_rounding(*(part.name for part in parts)) if exact else scope
        self.weights = [packing.pack(join(matrices[run]), exact).cut_from(_unsharded(parts[run])) for run in runs]
        self.biases = [
            scope.constant(torch.cat([part.read(scope, "bias") for part in parts[run]])) if bias else None
            for run in runs
        ]
        scope.needs.token_bytes += sum(weight.matrix_bytes for weight in self.weights)
        self._reordering = None
        if (order := scope.weights.input_order(f"{scope.prefix}{parts[0].name}.weight")) is not None:
            self._reordering = scope.constant(order, torch.int32), scope.scratch("reordered inputs", inputs)
        self.input_dtype = torch.float32 if self._reordering else scope.input_dtype(self.weights)
        self.widths = [part.width for part in parts]
        alike = groupby(parts if scope.loras else (), lambda part: (part.outputs, part.width))
        self._sites = [_PartsSite(scope, list(run), inputs) for _, run in alike]
        self._out = scope.scratch("+".join(part.name for part in parts), self._out_width())

    def __call__(self, inputs: Tensor, step: Step, out: Tensor | None = None) -> Tensor:
        out = step.scratch[self._out] if out is None else out
        ordered = inputs
        if self._reordering:
            order, ordered = self._reordering[0], step.scratch[self._reordering[1]]
            step.ops.scatter_columns(inputs, order, ordered, step.live)  # Every column is filled.
        outs = out.split_with_sizes([weight.outputs for weight in self.weights], 1) if self.weights[1:] else [out]
        for weight, bias, columns in zip(self.weights, self.biases, outs, strict=True):
            step.ops.linear(ordered, weight, bias, columns, step.live)
        if step.lora_rows:
            first = 0
            for site in self._sites:
                site(inputs, out[:, first : first + site.width], step)
                first += site.width
        return out

    def _out_width(self) -> int:
        return sum(weight.outputs for weight in self.weights)


class GatheredLinear(Linear):
    """Each rank computes a range of the outputs, and ends with them all."""

    def __init__(self, scope: Scope, inputs: int, name: str, outputs: int, bias: bool = False) -> None:
        self._gather = Gather(scope, scope.ranks.shard(outputs))
        super().__init__(scope, inputs, Part(name, outputs, self._gather.shard.own), bias=bias)

    def __call__(self, inputs: Tensor, step: Step, out: Tensor | None = None) -> Tensor:
        whole = step.scratch[self._out] if out is None else out
        super().__call__(inputs, step, self._gather.own(whole))
        return self._gather(whole, step)

    def _out_width(self) -> int:
        return self._gather.shard.total


class StackedLinear:
    """Each part of a row goes through the matrix that it chose."""

    def __init__(
        self,
        scope: Scope,
        stack: Weight,
        projections: Sequence[Sequence[str]],
        shape: Shape,
        cut: Cut,
        choices: int | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """Each of a stack's matrices has the `projections` in turn. A row uses `choices` matrices, or else all.

        A projection is its name in each matrix for a LoRA, to which it has this `shape`.
        """
        scope.needs.token_bytes += (choices or len(projections[0])) * stack.matrix_bytes
        self.stack = stack
        self.input_dtype = scope.input_dtype([stack])
        self.bias = None if bias is None else scope.constant(bias.contiguous())
        own_shape = stack.outputs // len(projections), stack.inputs
        self._sites = [scope.lora_site(modules, shape, own_shape, cut) for modules in projections]

    def __call__(self, inputs: Tensor, chosen: Tensor, out: Tensor, step: Step) -> None:
        step.ops.grouped_gemm(inputs, self.stack, chosen, out, step.live, self.bias)
        if step.lora_rows:
            for site, columns in zip(self._sites, out.chunk(len(self._sites), dim=2), strict=True):
                site(inputs, chosen, columns, step)
