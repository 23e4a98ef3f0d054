"""A model's weights, under our names and decoded from the way in which the files store them."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from torch import Tensor

from surefoot.checkpoint.checksums import ReadLog
from surefoot.checkpoint.dummy import counting_ids
from surefoot.checkpoint.quant_methods import QuantMethod
from surefoot.checkpoint.quant_methods.method import ACTIVATION_SCALES
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES, ID_DTYPES, SafetensorsFile, ShapeOnlyFile
from surefoot.checkpoint.stored_tensors import StoredTensors
from surefoot.quantization.matrix import Matrix

EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"
VISION_TOWERS = ("model.visual.", "model.vision_tower.")  # Where every family has the tensors that only images need.
USE_FLOATS = "Use a checkpoint in bfloat16, float16 or float32."


class WeightsMapper:
    def __init__(self, *rules: tuple[str, str]) -> None:
        """Each is a pattern and its replacement, applied in order. A matrix and its scales must stay siblings."""
        self._rules = [(re.compile(pattern), replacement) for pattern, replacement in rules]
        self._remembered = lru_cache(4096)(self._apply)

    def __call__(self, name: str) -> str:
        """Nearly all tensors are experts', so one expert's result serves the others. No rule may tell them apart."""
        block, _, inside = name.partition(".experts.")
        expert, _, rest = inside.partition(".")
        if not (rest and expert.isdigit()):
            return self._apply(name)
        return self._remembered(f"{block}.experts.0.{rest}").replace(".experts.0.", f".experts.{expert}.", 1)

    def _apply(self, name: str) -> str:
        for pattern, replacement in self._rules:
            name = pattern.sub(replacement, name)
        return name


AS_STORED = WeightsMapper()


def text_model_name(stored: str) -> str:
    """A multimodal checkpoint nests its language model."""
    return stored.replace("model.language_model.", "model.", 1)


class Weights(StoredTensors):
    mixes_types = False  # Whether each matrix has a type of its own, chosen on purpose.

    def __init__(
        self,
        model: str,
        shards: Sequence[SafetensorsFile | ShapeOnlyFile],
        method: QuantMethod | None,
        log: ReadLog,
        names: Callable[[str], str],
    ) -> None:
        def rename(stored: str) -> str:
            name = names(text_model_name(stored))
            return method.matrix_name(name) if method else name

        super().__init__(model, shards, log, rename)
        self._method = method
        if method:
            self._unused -= {name for name in self._unused if name.endswith(ACTIVATION_SCALES)}
            self.mixes_types = method.never_rounds

    def read(self, name: str, shape: tuple[int, ...], rows: slice | None = None) -> Tensor:
        """Return a fresh tensor in the stored dtype, or in float32 if it is stored quantized.

        `shape` is that of the whole tensor, `rows` a range of dim 0.
        """
        matrix = self.read_matrix(name, shape, rows)
        return matrix if isinstance(matrix, Tensor) else matrix.float().view(-1, *shape[1:])

    def read_matrix(
        self, name: str, shape: tuple[int, ...], rows: slice | None = None, index: int | None = None
    ) -> Matrix:
        """The same in its stored format. Of a stack, `index` picks a matrix, and `rows` are that one's."""
        if self._method and (matrix := self._method.read(self, name, shape, rows, index)) is not None:
            return matrix
        self.claim(name, shape, FLOAT_DTYPES, USE_FLOATS)
        return self.read_piece(name, rows, index)

    def must_stay_exact(self, name: str) -> bool:
        """Whether it is quantized by a method whose matrices are never rounded, even where they are expanded."""
        is_exact = self._method and self._method.never_rounds and name in self
        return bool(is_exact) and self.places[name].header.dtype not in FLOAT_DTYPES

    def input_order(self, name: str) -> Tensor | None:
        """If a matrix is stored with its inputs in another order, the column that has each."""
        return None

    def read_ids(self, name: str, *shape: int) -> Tensor:
        """Return whole numbers as int64."""
        shard = self.claim(name, shape, ID_DTYPES, "Store it as int64 or int32.").shard
        return counting_ids(shape) if isinstance(shard, ShapeOnlyFile) else self.read_piece(name, None).long()

    def table(self, module: str) -> str:
        """`EMBEDDINGS` or `HEAD`, or the other if only that is stored. Tied, either stands in for both."""
        other = HEAD if module == EMBEDDINGS else EMBEDDINGS
        return other if f"{other}.weight" in self and f"{module}.weight" not in self else module

    def leave_uncounted(self, name: str) -> None:
        """Keep a tensor that has been read out of the fingerprint."""
        self._log.uncounted |= self._parts(name)

    def skip(self, name: str) -> None:
        """Mark a tensor as knowingly unused, if it is there at all."""
        self._unused -= self._parts(name)

    def _parts(self, name: str) -> set[str]:
        return {name, *self._method.companions(name)} if self._method else {name}
