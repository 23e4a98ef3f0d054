"""Gets a model's matrices to its backend: from its checkpoint, or as an earlier start packed them."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.checkpoint.weights import Weights
from surefoot.errors import CheckpointError
from surefoot.host.cache_folder import LIMIT_VARIABLE
from surefoot.quantization.matrix import Matrix
from surefoot.quantization.weight import Weight, WeightFormat


class Packed(NamedTuple):
    description: str
    data: Tensor


class Packer:
    """It notes what it made and decided, in order."""

    def __init__(self) -> None:
        self.packed: list[Packed] = []
        self.decisions: list[bool] = []

    def source(self, weights: Weights | DummyWeights) -> Weights | DummyWeights:
        """What to read the matrices from."""
        return weights

    def pack(self, backend: Backend, matrix: Matrix, format: WeightFormat) -> Weight:
        return self._noted(backend.pack(matrix, format))

    def pack_stack(self, backend: Backend, matrices: Iterable[Matrix], count: int, format: WeightFormat) -> Weight:
        return self._noted(backend.pack_stack(matrices, count, format))

    def decide(self, look: Callable[[], bool]) -> bool:
        """For a question about the values of matrices."""
        self.decisions.append(answer := look())
        return answer

    def finish(self, weights: Weights | DummyWeights) -> None:
        """Before `weights` is checked for tensors that nothing has used."""

    def _noted(self, weight: Weight) -> Weight:
        self.packed.append(Packed(_describe(weight.outputs, weight.inputs, weight.format), weight.data))
        return weight


class ReplayingPacker(Packer):
    """For the same build of the same checkpoint. Its matrices are shape-only, and so are never read."""

    def __init__(self, shape_only: Weights, packed: Sequence[Packed], decisions: Sequence[bool]) -> None:
        super().__init__()
        self._shape_only = shape_only
        self._packed, self._decisions = iter(packed), iter(decisions)

    def source(self, weights: Weights | DummyWeights) -> Weights:
        return self._shape_only

    def pack(self, backend: Backend, matrix: Matrix, format: WeightFormat) -> Weight:
        outputs, inputs = matrix.shape
        wanted, packed = _describe(outputs, inputs, format), next(self._packed, None)
        if packed is None or packed.description != wanted:
            raise CheckpointError(
                f"The model asks for a matrix that it did not pack the last time ({wanted}). "
                f"This is a fault in its family; {LIMIT_VARIABLE}=0 starts without the weight cache."
            )
        return Weight(packed.data, outputs, inputs, format)

    def pack_stack(self, backend: Backend, matrices: Iterable[Matrix], count: int, format: WeightFormat) -> Weight:
        (last,) = deque(matrices, maxlen=1)  # A reader may keep something from one for another.
        return self.pack(backend, last, format)

    def decide(self, look: Callable[[], bool]) -> bool:
        return next(self._decisions)

    def finish(self, weights: Weights | DummyWeights) -> None:
        weights.skip_all("")  # They passed that check when they were packed.


def _describe(outputs: int, inputs: int, format: WeightFormat) -> str:
    return f"{outputs} x {inputs} in {format!r}"
