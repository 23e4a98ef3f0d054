"""DeepSeek-V4, and the DSpark drafter that some of its releases hold."""

from dataclasses import replace

from torch import Tensor

from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.moe import MoE, TableRouter
from surefoot.layers.norm import RMSNorm
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.models.decoder import Decoder
from surefoot.models.deepseek_v4.attention import SparseAttention, SparseContextAttention
from surefoot.models.deepseek_v4.config import SparseDecoderConfig, read_decoder, read_dspark
from surefoot.models.deepseek_v4.hyper_connections import HyperConnected, HyperConnections
from surefoot.models.dflash.config import BlockDrafterConfig
from surefoot.models.dflash.model import Backbone
from surefoot.models.registry import Family, OwnDrafter

_LAYERS = (
    (r"^(model\.)?embed\.", "model.embed_tokens."),
    (r"^(model\.)?head\.", "lm_head."),
    (r"^(layers|norm|hc_head)(?=[._])", r"model.\1"),
    (r"\.hc_head_", ".hc_head.hc_"),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.", ".self_attn."),
    (r"\.attn_sink$", ".sinks"),
    (r"(attn|compressor)\.norm\.", r"\1.kv_norm."),
    (r"attn\.indexer\.(compressor\.)?", "attn.compressor.indexer."),
    (r"indexer\.weights_proj\.", "indexer.scorer.weights_proj."),
    (r"\.ape$", ".position_bias"),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.w([qo]_[ab]|kv|gate)\.", r".\1_proj."),
    (r"\.ffn\.", ".mlp."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)
TARGET_NAMES = WeightsMapper(*_LAYERS)
# The mtp layers get the names that other block drafters have, and all else goes under `target.`.
DRAFTER_NAMES = WeightsMapper(
    (r"^(?!mtp\.)", "target."),
    *_LAYERS,
    (r"^mtp\.0\.main_proj\.", "fc."),
    (r"^mtp\.0\.main_norm\.", "hidden_norm."),
    (r"^mtp\.\d+\.(?=(norm|hc_head|markov_head|confidence_head)\.)", ""),
    (r"^mtp\.", "layers."),
)


class HyperLayer:
    def __init__(self, scope: Scope, config: SparseDecoderConfig, index: int, attention: SparseAttention) -> None:
        experts, width, router = config.experts, config.hidden_size, None
        assert experts is not None
        if index in config.table_routed:
            router = TableRouter(scope / "mlp", replace(experts, biased_choice=False), width, config.vocab_size)
        mlp = MoE(scope / "mlp", experts, width, config.mlp_bias, router)
        self.sublayers = [
            HyperConnected(scope / connection, config, RMSNorm(scope / norm, width, config.norm_eps), sublayer)
            for connection, norm, sublayer in (
                ("attn_hc", "input_layernorm", attention),
                ("ffn_hc", "post_attention_layernorm", mlp),
            )
        ]

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> None:
        for sublayer in self.sublayers:
            sublayer(residual, step)


def build(scope: Scope, config: SparseDecoderConfig) -> Decoder:
    scope.weights.skip_all("mtp.")
    ropes = [config.compressed_rope if compression else config.rope for compression in config.compressions]
    tables = {rope: load_rope(scope, rope, config.rotary_dim) for rope in set(ropes)}

    def layer(scope: Scope, index: int) -> HyperLayer:
        attention = SparseAttention(scope / "self_attn", config, config.compressions[index], tables[ropes[index]])
        return HyperLayer(scope, config, index, attention)

    return Decoder(scope, config, layer, HyperConnections(scope / "model.hc_head", config))


def build_dspark(scope: Scope, drafter: BlockDrafterConfig, block_rows: int) -> Backbone:
    config = drafter.decoder
    assert isinstance(config, SparseDecoderConfig)
    scope.weights.skip_all("target.")
    table = load_rope(scope, config.rope, config.rotary_dim, block_rows)
    scopes = [scope / f"layers.{index}" for index in range(config.num_layers)]
    attentions = [SparseContextAttention(layer / "self_attn", config, None, table) for layer in scopes]
    layers = [HyperLayer(layer, config, index, attentions[index]) for index, layer in enumerate(scopes)]
    return Backbone(attentions, layers, HyperConnections(scope / "hc_head", config), raw_confidence=True)


DEEPSEEK_V4 = Family(
    read_decoder,
    build,
    ("deepseek_v4", "deepseek_ref"),
    TARGET_NAMES,
    drafters={"dspark": OwnDrafter(read_dspark, build_dspark, DRAFTER_NAMES)},
)
