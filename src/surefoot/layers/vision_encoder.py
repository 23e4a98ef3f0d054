"""The one vision transformer. SigLIP's and Qwen's differ from each other only in its options and their projectors.

Its rows are patches, token by token, so that those of one token lie side by side.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.layers.encoder import Chunks, Encoder, EncoderBuffers, EncoderProgram, Slices, encoder_scope
from surefoot.layers.encoder_transformer import (
    Activations,
    EncoderConfig,
    EncoderTransformer,
    LayerNames,
    LayerNorm,
    Projector,
    TransformerBuffers,
    final_norm,
    project,
)
from surefoot.layers.rope import RopeConfig, rope_table
from surefoot.layers.scope import Scope
from surefoot.multimodal.image.config import ImageConfig

_CHANNELS = 3
_CORNERS = 4  # Of the learned positions around a patch's own.
_WARM_UP_TOKENS = 1024
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Normalization:
    rescale_factor: float
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]

    @classmethod
    def read(cls, preprocessor: Config, mean: Sequence[float], std: Sequence[float]) -> "Normalization":
        """`mean` and `std` are the defaults."""

        def by_channel(name: str, default: Sequence[float]) -> tuple[float, ...]:
            given: Any = preprocessor.raw(name) if name in preprocessor else list(default)
            values = given if isinstance(given, list) else [given] * _CHANNELS
            least = 0 if name == "image_mean" else 1e-6
            if len(values) != _CHANNELS or not all(
                type(each) in (int, float) and least <= each < 256 for each in values
            ):
                raise preprocessor.error(name, "but it must have a number for each of R, G and B. Fix the file.")
            return tuple(map(float, values))

        factor = preprocessor.number("rescale_factor", 1 / 255) if preprocessor.flag("do_rescale", True) else 1.0
        if not preprocessor.flag("do_normalize", True):
            return cls(factor, (0.0,) * _CHANNELS, (1.0,) * _CHANNELS)
        return cls(factor, by_channel("image_mean", mean), by_channel("image_std", std))

    def table(self) -> NDArray[np.float32]:
        """For each channel, the input for each value of a byte."""
        mean, std = (np.array(each, np.float32)[:, None] for each in (self.image_mean, self.image_std))
        table: NDArray[np.float32] = ((np.arange(256) * self.rescale_factor).astype(np.float32) - mean) / std
        return table


@dataclass(frozen=True)
class VisionConfig:
    images: ImageConfig
    normalization: Normalization
    encoder: EncoderConfig
    patch_size: int
    position_side: int  # Of the square of learned positions, which is stretched over an image's patches.
    temporal_patch_size: int = 0  # If the patches are of frames, an image stands for so many.
    rope_theta: float | None = None  # If it also rotates by a patch's row and column.
    deepstack_visual_indexes: tuple[int, ...] = ()  # The layers whose results also reach the decoder's first layers.
    mrope_section: tuple[int, ...] = ()  # If the decoder has M-RoPE.

    @property
    def merge_size(self) -> int:
        """The patches on a side of a token."""
        return self.images.token_side // self.patch_size

    @property
    def joined_size(self) -> int:
        """The width of all the patches of a token."""
        return self.merge_size**2 * self.encoder.hidden_size


def read_encoder(
    vision: Config, layers_field: str, heads_field: str, epsilon: float, head_multiple: int
) -> EncoderConfig:
    """`vision` has its defaults."""
    width, heads = vision.integer("hidden_size"), vision.integer(heads_field)
    if width % (head_multiple * heads):
        raise vision.error(
            "hidden_size", f"which does not make {heads} heads of a width that can be run. Fix the file."
        )
    vision.require("hidden_act", "gelu", *_TANH_GELUS)
    for name in ("num_channels", "in_channels"):
        vision.require(name, _CHANNELS)
    tanh = vision.text("hidden_act", _TANH_GELUS[0]) != "gelu"
    return EncoderConfig(width, vision.integer("intermediate_size"), vision.integer(layers_field), heads, epsilon, tanh)


def read_siglip(vision: Config, preprocessor: Config, images: ImageConfig) -> VisionConfig:
    """`vision` has its defaults."""
    epsilon, patch_size = vision.number("layer_norm_eps", 1e-6), vision.integer("patch_size")
    side = vision.integer("image_size") // patch_size
    if side * patch_size % images.token_side or not side:
        raise vision.error("image_size", "which does not make whole tokens. Fix the file.")
    encoder = read_encoder(vision, "num_hidden_layers", "num_attention_heads", epsilon, head_multiple=2)
    return VisionConfig(images, Normalization.read(preprocessor, [0.5] * 3, [0.5] * 3), encoder, patch_size, side)


class TowerNames(NamedTuple):
    patch_embedding: str
    position_embedding: str
    final_norm: str
    layers: LayerNames


SIGLIP = TowerNames(
    "embeddings.patch_embedding",
    "embeddings.position_embedding",
    "post_layernorm",
    LayerNames(
        layers="encoder.layers",
        attention_norm="layer_norm1",
        qkv=tuple(f"self_attn.{name}_proj" for name in "qkv"),
        out_proj="self_attn.out_proj",
        mlp_norm="layer_norm2",
        fc1="mlp.fc1",
        fc2="mlp.fc2",
    ),
)


class VisionEncoder(Encoder):
    """Its feature is an image or a tile of one, as bytes of [height, width, 3]."""

    unit = "images"

    def __init__(
        self,
        scope: Scope,
        config: VisionConfig,
        names: TowerNames,
        hidden_size: int,
        build_projectors: Callable[[Scope], Sequence[Projector]],
    ) -> None:
        """The first projector takes the final norm's result, and the others those of the deepstack's layers."""
        most_tokens = min(config.images.most_tokens, max(scope.positions, config.position_side**2))
        caches = 1 + len(config.deepstack_visual_indexes)
        super().__init__(scope, config.images.token_id, most_tokens, hidden_size, caches)
        self.config = config
        tower, projecting = encoder_scope(scope), encoder_scope(scope)
        self.embeddings = _Embeddings(tower, config, names)
        self.transformer = EncoderTransformer(tower, config.encoder, names.layers)
        self.final_norm = LayerNorm(tower / names.final_norm, config.encoder.hidden_size, config.encoder.layer_norm_eps)
        self.projectors = build_projectors(projecting)
        self._projector_needs = projecting.needs

    def work(self, tokens: int) -> int:
        patches, projecting = tokens * self.config.merge_size**2, sum(each.work for each in self.projectors)
        return patches * self.embeddings.work + self.transformer.work(patches) + tokens * projecting

    def blank(self) -> tuple[NDArray[Any], int]:
        tokens, side = min(self.most_tokens, _WARM_UP_TOKENS), self.config.images.token_side
        return np.zeros((side, tokens * side, _CHANNELS), np.uint8), tokens

    def allocate(self, buffers: EncoderBuffers) -> EncoderProgram:
        config, (final, *deepstack) = self.config, self.projectors
        most_patches = self.most_tokens * config.merge_size**2
        patches = TransformerBuffers(self.transformer, buffers, most_patches)
        tokens = Chunks(buffers, self.most_tokens, self._projector_needs)
        angles = None if config.rope_theta is None else buffers.zeros(most_patches, config.encoder.head_dim)

        def run(pixels: NDArray[Any], outs: Sequence[Tensor]) -> Slices:
            own = patches.begin(len(outs[0]) * config.merge_size**2)
            yield from self.embeddings(pixels, own, angles, buffers.backend.upload)
            taken = iter(zip(deepstack, outs[1:], strict=True))
            for layer in range(config.encoder.num_layers):
                yield from self.transformer.run(layer, own, angles)
                if layer in config.deepstack_visual_indexes:
                    projector, out = next(taken)
                    yield from project(projector, tokens, own.residual, out)
            yield from project(final, tokens, final_norm(self.final_norm, own), outs[0])

        return run


class _Embeddings:
    """Of patches and their positions. Every rank has them whole."""

    def __init__(self, scope: Scope, config: VisionConfig, names: TowerNames) -> None:
        width, side, frames = config.encoder.hidden_size, config.patch_size, config.temporal_patch_size
        shape = (width, _CHANNELS, *[frames] * bool(frames), side, side)
        kernel = scope.read(f"{names.patch_embedding}.weight", shape).flatten(1)
        self.weight = scope.pack(kernel, exact=True)
        self.bias = scope.constant(scope.read(f"{names.patch_embedding}.bias", (width,)))
        self.positions = scope.constant(
            scope.read(f"{names.position_embedding}.weight", (config.position_side**2, width))
        )
        self.work = kernel.numel()
        self._config = config
        self._inputs = config.normalization.table()
        self._scratch = (
            scope.scratch("patches", kernel.shape[1]),
            scope.scratch("embedded patches", width),
            scope.scratch("corners", _CORNERS, torch.int32),
            scope.scratch("corners' weights", _CORNERS),
            scope.scratch("corners' embeddings", _CORNERS * width),
        )

    def __call__(
        self, pixels: NDArray[Any], own: Activations, angles: Tensor | None, upload: Callable[[Tensor, Any], None]
    ) -> Slices:
        """It also writes each patch's row of RoPE's table, to `angles`."""
        config, side, merge = self._config, self._config.patch_size, self._config.merge_size
        height, width = (edge // side for edge in pixels.shape[:2])
        grid = pixels[: height * side, : width * side].reshape(height, side, width, side, _CHANNELS)
        by_axis = None
        if config.rope_theta:
            by_axis = rope_table(
                RopeConfig(config.rope_theta), config.encoder.head_dim // 2, max(height, width)
            ).numpy()
        for chunk in own.chunks:
            token, within = np.divmod(np.arange(chunk.rows.start, chunk.rows.stop), merge**2)
            rows = token // (width // merge) * merge + within // merge
            columns = token % (width // merge) * merge + within % merge
            step, (ys, y_weights), (xs, x_weights) = (
                chunk.step,
                self._around(rows, height),
                self._around(columns, width),
            )
            patches, embedded, corners, weights, gathered = (step.scratch[each] for each in self._scratch)
            upload(patches, self._normalized(grid[rows, :, columns]))
            upload(corners, (ys[:, :, None] * config.position_side + xs[:, None, :]).astype(np.int32))
            upload(weights, y_weights[:, :, None] * x_weights[:, None, :])
            if angles is not None and by_axis is not None:
                halves = [by_axis[axis].reshape(chunk.size, 2, -1) for axis in (rows, columns)]
                upload(angles[chunk.rows], np.concatenate(halves, axis=2))
            step.ops.linear(patches, self.weight, self.bias, embedded, step.live)
            by_corner = torch.unflatten(gathered, 1, (_CORNERS, -1))
            for corner in range(_CORNERS):
                step.ops.gather(self.positions, corners[:, corner], by_corner[:, corner], step.live)
            step.ops.moe_sum(by_corner, weights, embedded, own.residual[chunk.rows], step.live)
            yield chunk.size * self.work

    def _normalized(self, patches: NDArray[np.uint8]) -> NDArray[np.float32]:
        """From [patches, side, side, channels] to the order of the kernel's inputs."""
        channels = [table.take(patches[..., channel]) for channel, table in enumerate(self._inputs)]
        return np.stack([each for each in channels for _ in range(self._config.temporal_patch_size or 1)], axis=1)

    def _around(self, places: Indices, length: int) -> tuple[Indices, NDArray[np.float32]]:
        """On one axis, the two learned positions around each place, and their weights. The ends meet the ends."""
        last = self._config.position_side - 1
        exact = places.astype(np.float32) * np.float32(last) / np.float32(max(1, length - 1))
        below = np.floor(exact)
        beyond = exact - below
        return np.minimum(below.astype(np.int64)[:, None] + (0, 1), last), np.stack([1 - beyond, beyond], axis=1)
