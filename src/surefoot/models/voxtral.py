"""Voxtral: Whisper's encoder ahead of a Llama."""

from dataclasses import replace

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.audio_encoder import AudioEncoder
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder
from surefoot.models.llama import LlamaConfig, build_llama, read_llama
from surefoot.models.registry import Family
from surefoot.multimodal.audio.config import AudioConfig

# The released files nest the decoder, and transformers' memory nests the rest.
_WEIGHTS_MAPPER = WeightsMapper((r"^language_model\.|^model\.(?=audio_tower\.|multi_modal_projector\.)", ""))

_DEFAULTS = {
    **{"vocab_size": 131072, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 30},
    **{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072},
    **{"rms_norm_eps": 1e-5, "rope_theta": 1e8},
}


def read_config(config: Config) -> LlamaConfig:
    config = config.without("hidden_size", "vocab_size", "tie_word_embeddings")  # The decoder goes by its own.
    text = config.section("text_config").with_defaults(_DEFAULTS)
    text.require("model_type", "llama")
    config.require("projector_hidden_act", "gelu")
    audio = AudioConfig.read(config.section("audio_config"), config.integer("audio_token_id", minimum=0))
    return replace(read_llama(text), audio=audio)


def build(scope: Scope, config: LlamaConfig) -> Decoder:
    tower, projector = scope / "audio_tower", scope / "multi_modal_projector"
    if config.audio:
        return build_llama(scope, config, {"audio": AudioEncoder(tower, projector, config.audio, config.hidden_size)})
    # The digest of the weights, which users' files hold, covers these whether or not they load.
    tower.only_checksum()
    projector.only_checksum()
    return build_llama(scope, config)


VOXTRAL = Family(read_config, build, ("voxtral",), _WEIGHTS_MAPPER)
