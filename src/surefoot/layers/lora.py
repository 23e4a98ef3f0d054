"""The places where a LoRA may add to a matmul. Each has fixed slots, so loading one recaptures nothing."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.host.torch_threads import single_threaded
from surefoot.layers.step import Rows, Step
from surefoot.ops.lora import LoRAStack

_LANES = 16
_MOST_PARTS = 3  # Of a dense matmul, as in q, k and v.

Shape = tuple[int, int]  # Outputs and inputs.
# The update of a matrix is up @ down: [outputs, lora_rank] and [lora_rank, inputs].
Factors = tuple[Tensor, Tensor]
# From a module's factors to those of what this rank computes. It is also told which of a stack's matrices that is.
Cut = Callable[[int, Tensor, Tensor], Factors]


def uncut(_matrix: int, down: Tensor, up: Tensor) -> Factors:
    return down, up


class LoRASite:
    """This one belongs to a model without LoRAs."""

    def __call__(self, inputs: Tensor | None, chosen: Tensor | None, out: Tensor, rows: Rows | Step) -> None:
        """Adds to `out`, which was just computed from `inputs`. See `Ops.lora`."""


class _Site(LoRASite):
    def __init__(self, modules: Sequence[str], cut: Cut, stack: LoRAStack) -> None:
        self.modules = modules
        self.cut = cut
        self.stack = stack

    def __call__(self, inputs: Tensor | None, chosen: Tensor | None, out: Tensor, rows: Rows | Step) -> None:
        if rows.lora_rows:
            rows.ops.lora(inputs, self.stack, rows.lora_rows, chosen, out, rows.live)


class LoRABank:
    def __init__(self, backend: Backend, slots: int, max_rank: int, dtype: torch.dtype) -> None:
        self.slots = slots
        self.shapes: dict[str, Shape] = {}  # Of every module that can be adapted.
        self._backend = backend
        self.max_rank = max_rank
        self._dtype = dtype
        self._sites: list[_Site] = []

    @property
    def total_bytes(self) -> int:
        return sum(site.stack.lora_a.nbytes + site.stack.lora_b.nbytes for site in self._sites)

    def add_site(self, modules: Sequence[str], shape: Shape, own_shape: Shape, cut: Cut) -> LoRASite:
        """`modules` has a name for each matrix of a stack."""
        self.shapes |= dict.fromkeys(modules, shape)
        count, zeros = self.slots * len(modules), self._backend.zeros
        # Few adapters touch the experts, whose slots are large, so those take memory only once they are written.
        room = self._backend.weight_zeros if len(modules) <= _MOST_PARTS else zeros
        up, down = (room((count, self.max_rank, size + -size % _LANES), self._dtype) for size in own_shape)
        self._sites.append(_Site(modules, cut, LoRAStack(down, up, zeros((self.slots, len(modules)), torch.int32))))
        return self._sites[-1]

    @single_threaded()
    def load(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """Queues the copies, so steps that are in flight still see the slot's last LoRA."""
        for site in self._sites:
            ranks = np.zeros(len(site.modules), np.int32)
            for matrix, module in enumerate(site.modules):
                if module in factors:
                    down, up = site.cut(matrix, *factors[module])
                    ranks[matrix], place = len(down), slot * len(ranks) + matrix
                    self._upload(site.stack.lora_a[place, : len(down)], down)
                    self._upload(site.stack.lora_b[place, : len(down)], up.T)
            self._backend.upload(site.stack.lora_ranks[slot], ranks)

    @single_threaded()
    def load_noise(self) -> None:
        """Into slot 0, for the self-check, which would prove nothing on empty slots. No step may be in flight."""
        generator = torch.Generator().manual_seed(0)
        for site in self._sites:
            for factor in (site.stack.lora_a, site.stack.lora_b):
                line = torch.randn(factor.shape[2], generator=generator) / factor.shape[2] ** 0.5
                factor[: len(site.modules), 0] = line.to(factor)
            site.stack.lora_ranks[0] = 1

    def _upload(self, destination: Tensor, values: Tensor) -> None:
        padded = torch.zeros(destination.shape, dtype=self._dtype)
        padded[:, : values.shape[1]] = values
        # numpy has no bfloat16.
        self._backend.upload(destination.view(torch.int32), padded.view(torch.int32).numpy())
