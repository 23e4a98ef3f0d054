"""Gemma 3's images: SigLIP, a projector that averages the patches of each token, and the decoder's mask."""

import math

import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.layers.attention import ImageAttention
from surefoot.layers.norm import RMSNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.layers.vision_encoder import SIGLIP, VisionConfig, VisionEncoder, read_siglip
from surefoot.multimodal.image.config import FixedSize, ImageConfig, read_resample
from surefoot.ops.paged_attention import AttentionMask

_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_DEFAULTS |= {"image_size": 224, "patch_size": 16}
_BILINEAR = 2


def read_vision(config: Config, preprocessor: Config) -> VisionConfig:
    def token_id(name: str, default: int) -> int:
        return config.integer(config.spelling(f"{name}_token_id", f"{name}_token_index"), default, minimum=0)

    vision = config.unreported("vision_config").with_defaults(_DEFAULTS)
    vision.require("model_type", "siglip_vision_model")
    preprocessor.refuse("do_pan_and_scan")
    side, patch_size = vision.integer("image_size"), vision.integer("patch_size")
    size = preprocessor.section("size").with_defaults({"height": 224, "width": 224})
    size.require("height", side)
    size.require("width", side)
    tokens_on_a_side = math.isqrt(tokens := config.integer("mm_tokens_per_image", 256))
    if tokens_on_a_side**2 != tokens or side % (patch_size * tokens_on_a_side):
        raise config.error("mm_tokens_per_image", "which does not divide the patches into squares. Fix the file.")
    sizing = FixedSize(side, token_id("boi", 255999), token_id("eoi", 256000))
    images = ImageConfig(
        token_id("image", 262144), side // tokens_on_a_side, read_resample(preprocessor, _BILINEAR), sizing
    )
    return read_siglip(vision, preprocessor, images)


class _Projector:
    """It is small, and every rank has it whole."""

    def __init__(self, scope: Scope, vision: VisionConfig, hidden_size: int) -> None:
        width, patches = vision.encoder.hidden_size, vision.merge_size**2
        self.norm = RMSNorm(scope / "mm_soft_emb_norm", width, vision.encoder.layer_norm_eps, offset=1.0)
        self.weight = scope.pack(
            scope.read("mm_input_projection_weight", (width, hidden_size)).T.contiguous(), exact=True
        )
        self.work = width * hidden_size
        self._shares = scope.table(torch.full((1, patches), 1 / patches))
        self._pooled = scope.scratch("pooled", width)

    def __call__(self, joined: Tensor, out: Tensor, step: Step) -> None:
        pooled, shares = step.scratch[self._pooled], self._shares.expand(len(joined), -1)
        step.ops.moe_sum(torch.unflatten(joined, 1, (shares.shape[1], -1)), shares, None, pooled, step.live)
        step.ops.linear(self.norm(None, pooled, step), self.weight, None, out, step.live)


def build_encoder(scope: Scope, vision: VisionConfig, hidden_size: int) -> VisionEncoder:
    scope.weights.skip_all(f"{scope.prefix}head.")  # SigLIP's own pooling.

    def build_projectors(scope: Scope) -> list[_Projector]:
        return [_Projector(scope / "multi_modal_projector", vision, hidden_size)]

    return VisionEncoder(scope, vision, SIGLIP, hidden_size, build_projectors)


class BidirectionalImages(ImageAttention):
    """The tokens of an image see each other. So no chunk of a prefill may end inside one."""

    def __init__(self, scope: Scope, tokens: int) -> None:
        scope.needs.unsplit_tokens = tokens
        self._last_keys = scope.scratch("last keys", 1)

    def __call__(self, step: Step) -> None:
        """Once in a step, before the layers."""
        assert step.features is not None
        step.ops.image_last_keys(step.batch, step.features.images, self._last_keys_in(step))

    def mask(self, mask: AttentionMask, step: Step) -> AttentionMask:
        return mask._replace(last_keys=self._last_keys_in(step))

    def _last_keys_in(self, step: Step) -> Tensor:
        return step.scratch[self._last_keys].view(torch.int32)[:, 0]
