"""Voxtral: Whisper's encoder ahead of a Llama."""

from dataclasses import dataclass

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.attention import Attention
from surefoot.layers.audio_encoder import AudioEncoder, Projector
from surefoot.layers.config import DecoderConfig
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.models import llama
from surefoot.models.audio_decoder import AudioDecoder
from surefoot.models.decoder import PreNormLayer
from surefoot.models.registry import Family
from surefoot.multimodal.audio.config import AudioConfig

# The released files nest the decoder, and transformers' memory nests the rest.
NAMES = WeightsMapper((r"^language_model\.|^model\.(?=audio_tower\.|multi_modal_projector\.)", ""))

_DEFAULTS = {
    **{"vocab_size": 131072, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 30},
    **{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072},
    **{"rms_norm_eps": 1e-5, "rope_theta": 1e8},
}


@dataclass(frozen=True, kw_only=True)
class VoxtralConfig(DecoderConfig):
    audio: AudioConfig


def read_config(config: Config) -> VoxtralConfig:
    config = config.without("hidden_size", "vocab_size", "tie_word_embeddings")  # The decoder goes by its own.
    text = config.section("text_config").with_defaults(_DEFAULTS)
    text.require("model_type", "llama")
    config.require("projector_hidden_act", "gelu")
    audio = AudioConfig.read(config.section("audio_config"), config.integer("audio_token_id", minimum=0))
    return VoxtralConfig(**vars(llama.read_config(text)), audio=audio)


def build(scope: Scope, config: VoxtralConfig) -> AudioDecoder:
    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        return PreNormLayer(layer, config, index, Attention(layer / "self_attn", config, rope))

    rope = load_rope(scope, config.rope, config.rotary_dim)
    encoder = AudioEncoder(scope / "audio_tower", config.audio)
    projector = Projector(scope / "multi_modal_projector", config.audio, config.hidden_size)
    return AudioDecoder(scope, config, build_layer, encoder, projector)


VOXTRAL = Family(read_config, build, ("voxtral",), NAMES)
