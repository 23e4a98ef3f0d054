"""Idefics3 and SmolVLM: SigLIP ahead of a Llama."""

from dataclasses import replace

from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.linear import GatheredLinear
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.layers.vision_encoder import SIGLIP, VisionConfig, VisionEncoder, read_siglip
from surefoot.models.decoder import Decoder
from surefoot.models.llama import LlamaConfig, build_llama, read_llama
from surefoot.models.registry import Family
from surefoot.multimodal.image.config import ImageConfig, Tiles, read_resample

_WEIGHTS_MAPPER = WeightsMapper(
    (r"^model\.text_model\.", "model."), (r"^model\.(vision_model\.|(?=connector\.))", "model.vision_tower.")
)
_VISION_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
_VISION_DEFAULTS |= {"image_size": 224, "patch_size": 32}
# Left in the releases by the code that trained them. transformers reads none of them.
_OF_TRAINING = (
    *("is_llama_config", "neftune_noise_alpha", "perceiver_config", "pixel_shuffle_factor", "qk_layer_norms"),
    *("rope_interleaved", "use_resampler", "transformers.js_config", "pruned_heads", "_flash_attn_2_enabled"),
)
_LANCZOS = 1


def read_config(config: Config) -> LlamaConfig:
    config = config.without("vocab_size", "scale_factor", "use_reentrant_checkpointing", *_OF_TRAINING)
    text = config.section("text_config").without("tie_word_embeddings", *_OF_TRAINING)
    text.require("model_type", "llama")
    if config.raw("text_config") is None:  # transformers then has another default than Llama's.
        text = text.with_defaults({"rms_norm_eps": 1e-5})
    return replace(read_llama(text), tie_word_embeddings=config.flag("tie_word_embeddings", False))


def read_vision(config: Config, preprocessor: Config) -> VisionConfig:
    vision = config.unreported("vision_config").with_defaults(_VISION_DEFAULTS)
    tile = preprocessor.section("max_image_size").with_defaults({"longest_edge": 364})
    tile.require("longest_edge", vision.integer("image_size"))
    longest_edge = (
        preprocessor.with_defaults({"size": {"longest_edge": 4 * 364}}).section("size").integer("longest_edge")
    )
    tiles = Tiles(tile.integer("longest_edge"), longest_edge, preprocessor.flag("do_image_splitting", True))
    token_side = vision.integer("patch_size") * config.integer("scale_factor", 2)
    token_id = config.integer("image_token_id", 128257, minimum=0)
    return read_siglip(
        vision, preprocessor, ImageConfig(token_id, token_side, read_resample(preprocessor, _LANCZOS), tiles)
    )


class _Connector:
    """Its pixel shuffle is the order in which the encoder has the patches anyway."""

    def __init__(self, scope: Scope, vision: VisionConfig, hidden_size: int) -> None:
        self.proj = GatheredLinear(scope / "connector.modality_projection", vision.joined_size, "proj", hidden_size)
        self.work = vision.joined_size * hidden_size

    def __call__(self, joined: Tensor, out: Tensor, step: Step) -> None:
        self.proj(joined, step, out)


def build(scope: Scope, config: LlamaConfig) -> Decoder:
    if (vision := config.vision) is None:
        scope.weights.skip_all("model.vision_tower.")
        return build_llama(scope, config)
    tower, width = scope / "model.vision_tower", config.hidden_size
    encoder = VisionEncoder(tower, vision, SIGLIP, width, lambda scope: [_Connector(scope, vision, width)])
    return build_llama(scope, config, {"image": encoder})


SMOLVLM = Family(read_config, build, ("idefics3", "smolvlm"), _WEIGHTS_MAPPER, read_vision=read_vision)
