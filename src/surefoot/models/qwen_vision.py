"""The vision tower of Qwen3-VL and Qwen3.5, and the RoPE that their decoders have with it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.layers.attention import ImageAttention
from surefoot.layers.encoder import Encoder
from surefoot.layers.encoder_transformer import LayerNames, LayerNorm, MLPProjector
from surefoot.layers.rope import load_rope, read_rope_theta
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.layers.vision_encoder import Normalization, TowerNames, VisionConfig, VisionEncoder, read_encoder
from surefoot.models.llama import LlamaConfig
from surefoot.multimodal.image.config import DynamicSize, ImageConfig, read_resample
from surefoot.ops.input_batch import InputBatch

_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
_DEFAULTS |= {"spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304}
_PREPROCESSOR_DEFAULTS = {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3
_EPSILON = 1e-6
_LAYERS = LayerNames("blocks", "norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
_NAMES = TowerNames("patch_embed.proj", "pos_embed", "merger.norm", _LAYERS)


def read_qwen_vision(
    config: Config, preprocessor: Config, first_id: int, mrope_section: list[int], deepstack: list[int] | None
) -> VisionConfig:
    """The last three are the family's defaults. Its ids are in turn: a beginning, an end, one unused, and an image."""
    vision = config.unreported("vision_config").with_defaults(_DEFAULTS)
    patch_size, frames = vision.integer("patch_size"), vision.integer("temporal_patch_size")
    preprocessor = preprocessor.with_defaults(_PREPROCESSOR_DEFAULTS)
    preprocessor.require("patch_size", patch_size)
    preprocessor.require("temporal_patch_size", frames)
    preprocessor.require("merge_size", merge_size := vision.integer("spatial_merge_size"))
    size = preprocessor.section("size")
    sizing = DynamicSize(
        preprocessor.integer("min_pixels", size.integer("shortest_edge", 56 * 56)),
        preprocessor.integer("max_pixels", size.integer("longest_edge", 28 * 28 * 1280)),
        config.integer("vision_start_token_id", first_id, minimum=0),
        config.integer("vision_end_token_id", first_id + 1, minimum=0),
    )
    token_id = config.integer("image_token_id", first_id + 3, minimum=0)
    rope = vision.section("rope_parameters")
    rope.require("rope_type", "axial", "default")
    return VisionConfig(
        ImageConfig(token_id, patch_size * merge_size, read_resample(preprocessor, _BICUBIC), sizing),
        Normalization.read(preprocessor, _CLIP_MEAN, _CLIP_STD),
        read_encoder(vision, "depth", "num_heads", _EPSILON, head_multiple=4),
        patch_size,
        math.isqrt(vision.integer("num_position_embeddings")),
        temporal_patch_size=frames,
        rope_theta=read_rope_theta(rope, vision),
        deepstack_visual_indexes=() if deepstack is None else _read_deepstack(vision, deepstack),
        mrope_section=_read_mrope_section(config.text_model(), mrope_section),
    )


def _read_deepstack(vision: Config, default: list[int]) -> tuple[int, ...]:
    vision = vision.with_defaults({(name := "deepstack_visual_indexes"): default})
    layers = vision.integers(name, minimum=0) if vision.raw(name) else []
    if layers != sorted(set(layers)) or max(layers, default=0) >= vision.integer("depth"):
        raise vision.error(name, "but it must list layers of the tower in their order. Fix the file.")
    return tuple(layers)


def _read_mrope_section(text: Config, default: list[int]) -> tuple[int, ...]:
    rope = text.section("rope_scaling").with_defaults(
        {"mrope_section": default, **text.section("rope_parameters").fields}
    )
    rope.require("mrope_interleaved", True)
    if len(section := rope.integers("mrope_section", minimum=0)) != 3:
        raise rope.error("mrope_section", "but it must have three numbers. Fix the file.")
    return tuple(section)


class _Merger(MLPProjector):
    def __init__(self, scope: Scope, vision: VisionConfig, hidden_size: int, has_norm: bool) -> None:
        """The last one's norm is of each patch, and so is the encoder's final norm."""
        width = vision.joined_size
        super().__init__(scope, ("linear_fc1", "linear_fc2"), (width, width, hidden_size), bias=True)
        self.norm = LayerNorm(scope / "norm", width, _EPSILON) if has_norm else None

    def __call__(self, joined: Tensor, out: Tensor, step: Step) -> None:
        super().__call__(self.norm(None, joined, step) if self.norm else joined, out, step)


def build_encoders(scope: Scope, config: LlamaConfig) -> dict[str, Encoder]:
    if (vision := config.vision) is None:
        scope.weights.skip_all("model.visual.")
        return {}

    def build_mergers(scope: Scope) -> Sequence[_Merger]:
        deepstack = [f"deepstack_merger_list.{index}" for index in range(len(vision.deepstack_visual_indexes))]
        return [_Merger(scope / name, vision, config.hidden_size, name != "merger") for name in ("merger", *deepstack)]

    return {"image": VisionEncoder(scope / "model.visual", vision, _NAMES, config.hidden_size, build_mergers)}


class MRope(ImageAttention):
    """Interleaved M-RoPE: frequencies take turns at time, height and width, until the last two have their share.

    A token's position is then no longer its place in the KV cache. Text resumes after the longer side of an image.
    """

    def __init__(self, scope: Scope, table: Tensor, mrope_section: Sequence[int]) -> None:
        frequencies = range(table.shape[1] // 2)
        axes = [index % 3 if index // 3 < mrope_section[index % 3] else 0 for index in frequencies]
        self._table, self._axes = table, scope.table(torch.tensor(axes), torch.int32)
        self._angles, self._rows = scope.scratch("M-RoPE's angles", table.shape[1]), scope.scratch("M-RoPE's rows", 1)

    def __call__(self, step: Step) -> None:
        """Once in a step, before the layers."""
        assert step.features is not None
        angles, batch = self.rotation(self._table, step.batch, step)
        step.ops.mrope(step.batch, step.features.images, self._table, self._axes, angles, batch.positions)

    def rotation(self, table: Tensor | None, batch: InputBatch, step: Step) -> tuple[Tensor, InputBatch]:
        return step.scratch[self._angles], replace(batch, positions=step.scratch[self._rows].view(torch.int32)[:, 0])


def build_rope(scope: Scope, config: LlamaConfig, vision: VisionConfig | None) -> tuple[Tensor, MRope | None]:
    """On text the three axes are one, so a model that takes no images needs only the table."""
    table = load_rope(scope, config.rope, config.head_dim)
    return table, MRope(scope, table, vision.mrope_section) if vision and vision.mrope_section else None
