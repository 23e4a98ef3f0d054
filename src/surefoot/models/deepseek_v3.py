"""DeepSeek-V3, R1, Kimi-K2 and GLM4-MoE-Lite: DeepSeek-V2's layers with another router, and an MTP module."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.layers.linear import GatheredLinear
from surefoot.layers.mla import MLA
from surefoot.layers.moe import MoE, MoEConfig, read_moe_layers
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.models import deepseek_v2
from surefoot.models.chain.model import NormedPair, Wiring, mtp_wiring
from surefoot.models.decoder import Decoder, DecoderConfig, PreNormLayer
from surefoot.models.deepseek_v2 import DeepseekV2Config, read_deepseek_like
from surefoot.models.registry import Family, Mtp
from surefoot.ops.moe import Routing, ScoringFunc

_Config = TypeVar("_Config", bound=DecoderConfig)
_V3_DEFAULTS = {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3}
_V3_DEFAULTS |= {"num_experts_per_tok": 8, "max_position_embeddings": 4096}
_LITE_DEFAULTS = {"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5, "max_position_embeddings": 202752}
_MTP_MARKER = "eh_proj.weight"
_GGUF_SOFTMAX, GGUF_SIGMOID = 1, 2
_GGUF_NAMES = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}


def read_v3(config: Config) -> DeepseekV2Config:
    config = config.with_defaults(_V3_DEFAULTS).without("mlp_bias", "ep_size")
    moe = read_v3_moe(config, layers_after_dense(config))
    return read_deepseek_like(config, moe, config.flag("rope_interleave", True))


def read_glm_lite(config: Config) -> DeepseekV2Config:
    config, usual = config.with_defaults(_LITE_DEFAULTS).without("mlp_bias"), layers_after_dense(config)
    moe = read_v3_moe(config, read_moe_layers(config, usual.start, usual.stop))
    return read_deepseek_like(config, moe, config.flag("rope_interleave", True))


def layers_after_dense(config: Config) -> range:
    config.require("moe_layer_freq", 1)  # vLLM applies it, and transformers does not.
    return range(config.integer("first_k_dense_replace", 1, minimum=0), config.integer("num_hidden_layers"))


def read_v3_moe(config: Config, layers: Iterable[int]) -> MoEConfig:
    """Sigmoid scores and a bias choose the experts, within the groups whose best two score highest."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    routing = Routing(
        ScoringFunc.SIGMOID,
        renormalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
        groups=config.integer("n_group", 1),
        kept_groups=config.integer("topk_group", 1),
        group_best=2,
    )
    moe = replace(MoEConfig.read(config, layers, routing), e_score_correction_bias=True)
    return moe.with_shared_experts(config.integer("n_shared_experts", 1, minimum=0))


def build(scope: Scope, config: DeepseekV2Config) -> Decoder:
    skip_mtp_layers(scope, config)
    return deepseek_v2.build(scope, config)


def skip_mtp_layers(scope: Scope, config: DecoderConfig) -> None:
    """They follow the model's own. Any other layer there shows that the config counts too few, and is refused."""
    index = config.num_hidden_layers
    while scope.has(f"model.layers.{index}.{_MTP_MARKER}"):
        scope.weights.skip_all(f"model.layers.{index}.")
        index += 1


def mtp_after_layers(build_layer: Callable[[Scope, _Config], PreNormLayer]) -> Mtp[_Config]:
    """A module that is stored as one more layer. The files may repeat the target's embeddings and head in it."""

    def wire(scope: Scope, config: _Config, target: Decoder) -> Wiring:
        return mtp_wiring(
            target,
            NormedPair(scope, config, "enorm", "hnorm"),
            GatheredLinear(scope, 2 * config.hidden_size, "eh_proj", config.hidden_size),
            build_layer(scope, config),
            config.norm(scope / "shared_head.norm"),
        )

    return Mtp(lambda config: f"model.layers.{config.num_hidden_layers}", _MTP_MARKER, wire)


def _mtp_layer(scope: Scope, config: DeepseekV2Config) -> PreNormLayer:
    rope, width = load_rope(scope, config.rope, config.head_dim), config.hidden_size
    attention = MLA(scope / "self_attn", config.attention, width, rope)
    return PreNormLayer(scope, config, attention, MoE(scope / "mlp", config.moe, width))


def from_gguf(gguf: Translation) -> None:
    """V2 has this architecture too. Older files do not name their router's function, and only V3's has a bias."""
    keys = gguf.keys
    keys.require("expert_gating_func", _GGUF_SOFTMAX, GGUF_SIGMOID)
    usual = GGUF_SIGMOID if gguf.has("exp_probs_b.bias") else _GGUF_SOFTMAX
    if keys.integer("expert_gating_func", usual) == GGUF_SIGMOID:
        gguf.describe("DeepseekV3ForCausalLM", "deepseek_v3", _GGUF_NAMES)
    else:
        gguf.describe("DeepseekV2ForCausalLM", "deepseek_v2", _GGUF_NAMES)
        if keys.integer("expert_group_count", 1, minimum=0) > 1:
            gguf.config["topk_method"] = "group_limited_greedy"
    experts_from_gguf(gguf)
    rotated = keys.integer("rope.dimension_count")
    # Newer files give the plain keys to the latent.
    sizes = (f"attention.{name}_length" for name in ("key", "value"))
    key, value = (keys.integer(keys.spelling(f"{size}_mla", size)) for size in sizes)
    gguf.config |= {
        "num_key_value_heads": gguf.heads,
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0, minimum=0) or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
        "attention_bias": gguf.has("attn_kv_a_mqa.bias"),
    }
    # The file has a tenth of mscale_all_dim, and no mscale. In every release the two are equal.
    strength = round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0.0, allow_zero=True), 6)
    if strength and (rope := gguf.config["rope_parameters"]).get("rope_type") == "yarn":
        rope |= {"mscale": strength, "mscale_all_dim": strength}


def experts_from_gguf(gguf: Translation) -> None:
    keys = gguf.keys
    gguf.copy_experts()
    gguf.config |= {
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, minimum=0),
        "n_shared_experts": keys.integer("expert_shared_count", minimum=0),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0, allow_zero=True) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "n_group": keys.integer("expert_group_count", 1, minimum=0) or 1,
        "topk_group": keys.integer("expert_group_used_count", 1, minimum=0) or 1,
    }


_MTP = mtp_after_layers(_mtp_layer)
DEEPSEEK_V3 = Family(read_v3, build, ("deepseek_v3", "kimi_k2"), mtp=_MTP)
GLM4_MOE_LITE = Family(read_glm_lite, build, ("glm4_moe_lite",), mtp=_MTP)
