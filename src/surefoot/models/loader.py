"""A model from its config to its weights on the device. All that can be refused without the weights comes first."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from surefoot.backends.interface import Backend, attention_backend
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.checksums import Piece
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.checkpoint.keys import report_unread
from surefoot.checkpoint.packer import Packer, UpdatingPacker
from surefoot.checkpoint.quant_methods import QuantMethod
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES
from surefoot.checkpoint.weight_cache import WeightCache
from surefoot.checkpoint.weights import AS_STORED, Weights, WeightsMapper
from surefoot.distributed.sharding import Ranks
from surefoot.errors import CheckpointError, ConfigError
from surefoot.host.memory import reusing_memory
from surefoot.layers.lora import LoRABank
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, DecoderConfig
from surefoot.models.registry import family_of
from surefoot.multimodal.image.config import ImageConfig, read_preprocessor
from surefoot.ops import ReferenceOps
from surefoot.quantization.ggml_types import BlockType
from surefoot.quantization.integer import INTEGERS
from surefoot.quantization.matrix import Matrix
from surefoot.quantization.shape_only import shape_only
from surefoot.quantization.weight import FLOATS, Weight, WeightFormat

_log = logging.getLogger(__name__)
_Model = TypeVar("_Model")


class MemoryCounter:
    """As much of a backend as it takes to build a model. It keeps nothing but the size."""

    device = torch.device("cpu")
    ops = ReferenceOps()

    def __init__(self) -> None:
        self.bytes = 0
        self.formats: set[str] = set()  # Of the matrices that are stored quantized.
        self.bytes_by_bits = Counter[int]()  # Of all the matrices.

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return shape_only(shape, dtype)

    weight_zeros = zeros

    def pack(self, matrix: Matrix, format: WeightFormat) -> Weight:
        return self.pack_stack([matrix], 1, format)

    def pack_stack(self, matrices: Iterable[Matrix], count: int, format: WeightFormat) -> Weight:
        (matrix,) = deque(matrices, maxlen=1)  # Reading each one checks it. They are all alike.
        outputs, inputs = matrix.shape
        if not isinstance(matrix, Tensor):
            self.formats.add(format.name)
        self.bytes += count * outputs * (width := format.row_bytes(inputs))
        self.bytes_by_bits[format.bits] += count * outputs * width
        return Weight(shape_only((outputs, width), torch.uint8), outputs, inputs, format)


@dataclass(frozen=True)
class CountingScope(Scope):
    def table(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        cast(MemoryCounter, self.backend).bytes += values.numel() * dtype.itemsize
        return shape_only(values.shape, dtype)


class _FirstRank(Ranks):
    """Cuts layers as it would among others, and talks to none."""

    def __init__(self, size: int) -> None:
        self.size = size


@dataclass(frozen=True)
class Placement:
    """What a target and its drafter are both built for."""

    backend: Backend
    ranks: Ranks
    positions: int


class Build(NamedTuple):
    """What it takes to build a loaded model again."""

    placement: Placement
    attention: str
    make: Callable[[Scope], object]
    packer: Packer
    rope_tables: dict[object, Tensor]
    has_loras: bool


class WeightSource:
    _built: Build

    def __init__(
        self, checkpoint: Checkpoint, dtype: str, quantization: str, mapper: WeightsMapper = AS_STORED
    ) -> None:
        method = checkpoint.stated_quant_method
        if quantization == "fp8" and not (method and method.fp8):
            raise ConfigError(
                f"quantization is fp8, but {checkpoint.name} is not stored in FP8, and nothing is rounded to it at "
                "load. Use the model's FP8 release, or quantization int8."
            )
        self.checkpoint = checkpoint
        self.name = checkpoint.name
        self.quantization = INTEGERS.get(quantization)
        self.weights_mapper = mapper
        self._dtype = dtype

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.checkpoint.stored_dtype() if self._dtype == "auto" else getattr(torch, self._dtype)

    @property
    def quant_method(self) -> QuantMethod | None:
        return self.checkpoint.quant_method

    def require_backend(self, backend: Backend) -> None:
        """From the headers, and so before any download."""
        if backend.takes_gguf_blocks:
            return
        if types := {header.dtype for header in self.checkpoint.headers.values()} & BlockType.__members__.keys():
            raise ConfigError(
                f"{self.name} has weights in GGUF's {', '.join(sorted(types))}, which only the CPU runs. "
                "Give device cpu, or use the model's safetensors."
            )

    def weights(self) -> Weights:
        return self.checkpoint.weights(self.weights_mapper)

    def pieces_read(self) -> list[Piece]:
        return list(self.checkpoint.read_log.pieces)

    def first_differing(self, pieces: Iterable[Sequence[Any]]) -> str | None:
        """The first tensor whose bytes here are not those of another node's `pieces_read`."""
        if not (ordered := sorted(pieces, key=tuple)):
            return None
        with self.weights() as weights:
            return weights.first_differing(ordered)

    def count_memory(self, build: Callable[[Scope], _Model], ranks: int = 1) -> tuple[_Model, MemoryCounter]:
        """Builds a shape-only model from the headers, which refuses any tensor that loading would.

        With several `ranks`, it is the shard of the first.
        """
        counter, weights = MemoryCounter(), self._shape_only_weights()
        kernel = attention_backend("torch", counter.ops)
        scope = CountingScope(cast(Backend, counter), kernel, weights, self.dtype, 1, self.quantization)
        model = build(replace(scope, ranks=_FirstRank(ranks), keeps_floats=self._keeps_floats(weights)))
        weights.finish()
        return model, counter

    def build(
        self,
        placement: Placement,
        attention: str,
        make: Callable[[Scope], _Model],
        packer: Packer | None = None,
        loras: LoRABank | None = None,
    ) -> _Model:
        """`make` runs again for each update of the weights, and what it then returns is dropped."""
        packer = packer or Packer()
        with self._scope(placement, attention) as scope:
            model = make(replace(scope, packer=packer, loras=loras))
            packer.finish(scope.weights)
        self._built = Build(placement, attention, make, packer, scope.rope_tables, loras is not None)
        return model

    def take_build(self) -> Build:
        """It may refer to this source. Such a cycle would keep the weights in memory after their engine."""
        build = self._built
        del self._built
        return build

    def updated_from(self, checkpoint: Checkpoint, build: Build) -> "WeightSource":
        """The source of other weights for what this has built. It refuses what their headers show to be wrong."""
        source = WeightSource(checkpoint, self._dtype, "none", self.weights_mapper)
        source.quantization, source._built = self.quantization, build
        if source.quant_method != self.quant_method:
            raise CheckpointError(
                f"{source.name} is not quantized as {self.name} is. Restart the engine to change that."
            )
        if source.dtype != self.dtype:
            theirs, own = (str(each.dtype).removeprefix("torch.") for each in (source, self))
            raise CheckpointError(
                f"{source.name} is in {theirs}, and the engine took {own} from its first weights. Send {own}, or start "
                f"it with dtype {own} to have any floats rounded."
            )
        source.count_memory(build.make)
        return source

    def rebuild(self, writes: bool) -> None:
        """On every rank, for a source from `updated_from`. Unless it `writes`, it only refuses what would not fit."""
        placement, attention, make, first, rope_tables, has_loras = self._built
        # A build may differ with LoRAs. The loaded ones stay, so these slots take no memory.
        loras = LoRABank(cast(Backend, MemoryCounter()), 1, 1, self.dtype) if has_loras else None
        packer = UpdatingPacker(
            first, self.name, None if writes else self.checkpoint.shape_only_weights(self.weights_mapper)
        )
        with self._scope(placement, attention) as scope:
            make(replace(scope, packer=packer, rope_tables=rope_tables, loras=loras))
            packer.finish(scope.weights)

    @contextmanager
    def _scope(self, placement: Placement, attention: str) -> Iterator[Scope]:
        """By its end, every tensor must have been read."""
        with self.weights() as weights, reusing_memory():
            yield self._scope_on(weights, placement, attention)
            weights.finish()

    def _shape_only_weights(self) -> Weights | DummyWeights:
        return self.checkpoint.shape_only_weights(self.weights_mapper)

    def _scope_on(self, weights: Weights | DummyWeights, placement: Placement, attention: str) -> Scope:
        backend, kernel = placement.backend, attention_backend(attention, placement.backend.ops)
        scope = Scope(backend, kernel, weights, self.dtype, placement.positions, self.quantization)
        return replace(scope, ranks=placement.ranks, keeps_floats=self._keeps_floats(weights))

    def _keeps_floats(self, weights: Weights | DummyWeights) -> bool:
        return weights.mixes_types and self._dtype == "auto"


class ModelSource(WeightSource):
    _is_worth_keeping = True  # In the weight cache.
    preprocessor: Mapping[str, Any] | None = None  # The config of that, once there is a vision tower.

    def __init__(self, checkpoint: Checkpoint, dtype: str, quantization: str = "none") -> None:
        self.family = family_of(checkpoint)
        super().__init__(checkpoint, dtype, quantization, self.family.weights_mapper)
        self.config: DecoderConfig = self.family.read(checkpoint.config)
        _ = checkpoint.generation  # Refused now rather than after the weights, if it is at fault.
        if checkpoint.files.at_hand("adapter_config.json"):
            _log.warning("%s also holds a LoRA adapter. As in vLLM, only a request for it applies it.", self.name)
        report_unread(self.name, checkpoint.config)

    @property
    def has_vision_tower(self) -> bool:
        """By its config, and of a kind that can be run."""
        return self.family.read_vision is not None and "vision_config" in self.checkpoint.config

    def add_vision_tower(self, sizing: Mapping[str, Any] | ImageConfig) -> None:
        """Before it is loaded, with mm_processor_kwargs or for the images of a target.

        After a `CheckpointError` it is still a model of text.
        """
        assert self.family.read_vision is not None
        preprocessor = read_preprocessor(self.checkpoint.files)
        vision = self.family.read_vision(self.checkpoint.config, preprocessor)
        if (token_id := vision.images.token_id) >= self.config.vocab_size:
            raise CheckpointError(
                f"The image token of {self.name}, {token_id}, is past its vocabulary. Fix config.json."
            )
        images = sizing if isinstance(sizing, ImageConfig) else vision.images.with_kwargs(sizing)
        if not vision.images.takes_features_of(images):
            raise CheckpointError(f"{self.name} and its target cut images into tokens in different ways.")
        config = replace(self.config, vision=replace(vision, images=images))
        vars(self)["_counted"] = self.count_memory(lambda scope: self.family.build(scope, config))
        self.config, self.preprocessor = config, preprocessor.fields

    def leave_out_audio_encoder(self) -> None:
        """Before it is counted or loaded."""
        self.config = replace(self.config, audio=None)

    def resize_vocabulary(self, size: int) -> None:
        """Before it is counted or loaded. Its embeddings and head lose their last rows, or gain rows of zeros."""
        stored = self.config.vocab_size + self.config.padding_tokens
        self.config = replace(self.config, vocab_size=size, padding_tokens=stored - size)

    @property
    def shape_only(self) -> Decoder:
        """For counting the memory of a drafter that reads its hidden states."""
        return self._counted[0]

    @property
    def weight_bytes(self) -> int:
        return self._counted[1].bytes

    @property
    def usual_bits(self) -> int:
        """Of a weight, in the format that takes the most memory."""
        return self.quantization.bits if self.quantization else self._counted[1].bytes_by_bits.most_common(1)[0][0]

    @property
    def formats(self) -> str:
        """In words, what its matrices are held in."""
        plain = (self.quantization or FLOATS[self.dtype]).name
        return " and ".join([*sorted(self._counted[1].formats), plain])

    def load(self, placement: Placement, attention: str, loras: LoRABank | None = None) -> Decoder:
        """Only the values show whether a stored head is tied, so `config` and `weight_bytes` may change here."""
        if placement.ranks.size > 1 and self._must_download():  # A layer may have too few heads for the ranks.
            self.count_memory(lambda scope: self.family.build(scope, self.config), placement.ranks.size)
        cache = self._weight_cache(placement)
        packer = cache.packer(self.weights_mapper)
        build, config = self.family.build, self.config
        model = self.build(placement, attention, lambda scope: build(scope, config), packer, loras)
        cache.keep(packer)
        if self.config.tie_word_embeddings and model.lm_head.vocabulary is not model.embed_tokens.vocabulary:
            if "tie_word_embeddings" in self.checkpoint.config.with_defaults(
                self.checkpoint.config.text_model().fields
            ):
                _log.warning("%s has tie_word_embeddings, but its lm_head.weight differs, so that is used.", self.name)
            model.config = self.config = replace(self.config, tie_word_embeddings=False)
            vars(self).pop("_counted", None)
        return model

    def _weight_cache(self, placement: Placement) -> WeightCache:
        ranks, config = placement.ranks, self.config
        settings = {
            "formats": [self._dtype, self.quantization],
            "vocabulary": [config.vocab_size, config.padding_tokens, config.tie_word_embeddings],
            "rank": [ranks.tp_rank, ranks.size],
            "images": config.vision is not None,
            "audio": config.audio is not None,
        }
        files = placement.backend.weight_files if self._is_worth_keeping else None
        return WeightCache(self.checkpoint, files, self.weight_bytes // ranks.size, settings)

    def _must_download(self) -> bool:
        return not self.checkpoint.weights_at_hand()

    @cached_property
    def _counted(self) -> tuple[Decoder, MemoryCounter]:
        return self.count_memory(lambda scope: self.family.build(scope, self.config))


class DummySource(ModelSource):
    """Needs only the config, and so takes the dtype from that."""

    _is_worth_keeping = False

    @cached_property
    def dtype(self) -> torch.dtype:
        config = self.checkpoint.config.text_model()
        stated = config.text("dtype", config.text("torch_dtype", "bfloat16")) if self._dtype == "auto" else self._dtype
        for dtype in FLOAT_DTYPES.values():
            if str(dtype) == f"torch.{stated}":
                return dtype
        raise config.error(
            "dtype" if "dtype" in config else "torch_dtype", "which is not supported. Give the option dtype."
        )

    @property
    def quant_method(self) -> QuantMethod | None:
        return self.checkpoint.stated_quant_method

    def require_backend(self, backend: Backend) -> None:
        """Any will do."""

    @contextmanager
    def _scope(self, placement: Placement, attention: str) -> Iterator[Scope]:
        with reusing_memory():
            yield self._scope_on(DummyWeights(placement.backend.device, self.quant_method), placement, attention)

    def _must_download(self) -> bool:
        return False

    def _shape_only_weights(self) -> DummyWeights:
        return DummyWeights(None, self.quant_method)
