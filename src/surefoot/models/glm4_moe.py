"""GLM-4.5 to 4.7, and Air: DeepSeek-V3's MoE and MTP, with plain attention that rotates a part of each head."""

from dataclasses import replace

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.layers.attention import Attention
from surefoot.layers.moe import MoE
from surefoot.layers.norm import NormConfig
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.deepseek_v3 import (
    GGUF_SIGMOID,
    experts_from_gguf,
    layers_after_dense,
    mtp_after_layers,
    read_v3_moe,
    skip_mtp_layers,
)
from surefoot.models.llama import LlamaConfig, build_llama, read_llama_like
from surefoot.models.registry import Family

_DEFAULTS = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
_DEFAULTS |= {"num_key_value_heads": 8, "num_experts_per_tok": 8}


def read_glm(config: Config) -> LlamaConfig:
    config = config.with_defaults(_DEFAULTS).without("mlp_bias")
    llama = read_llama_like(config, partial_rope=True)
    qk_norm = NormConfig(llama.rms_norm_eps) if config.flag("use_qk_norm", False) else None
    attention = replace(llama.attention, o_bias=False, qk_norm=qk_norm)
    return replace(llama, attention=attention, moe=read_v3_moe(config, layers_after_dense(config)))


def build(scope: Scope, config: LlamaConfig) -> Decoder:
    skip_mtp_layers(scope, config)
    return build_llama(scope, config)


def _mtp_layer(scope: Scope, config: LlamaConfig) -> PreNormLayer:
    assert config.moe
    rope, width = load_rope(scope, config.rope, config.head_dim), config.hidden_size
    attention = Attention(scope / "self_attn", config.attention, width, rope)
    return PreNormLayer(scope, config, attention, MoE(scope / "mlp", config.moe, width))


def from_gguf(gguf: Translation) -> None:
    gguf.keys.require("expert_gating_func", GGUF_SIGMOID)
    gguf.describe("Glm4MoeForCausalLM", "glm4_moe")
    gguf.config["use_qk_norm"] = gguf.has("attn_q_norm.weight")
    gguf.read_partial_rope()
    gguf.cut_qkv()
    experts_from_gguf(gguf)


GLM4_MOE = Family(read_glm, build, ("glm4_moe",), mtp=mtp_after_layers(_mtp_layer))
