"""DeepSeek-V4, and the DSpark drafter that some of its releases hold."""

from dataclasses import replace

from torch import Tensor

from surefoot.checkpoint.configs.block import BlockDrafterConfig
from surefoot.checkpoint.configs.deepseek_v4 import read_decoder, read_dspark
from surefoot.checkpoint.configs.sparse import SparseDecoderConfig
from surefoot.checkpoint.names.deepseek_v4 import DRAFTER_NAMES, TARGET_NAMES
from surefoot.layers.hyper_connections import HyperConnected, HyperConnections
from surefoot.layers.moe import MoE, TableRouter
from surefoot.layers.norm import RMSNorm
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.sparse_attention import SparseAttention, SparseContextAttention
from surefoot.layers.step import Step
from surefoot.models.block_drafter import Backbone
from surefoot.models.decoder import Decoder
from surefoot.models.family import Family, OwnDrafter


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


FAMILIES = {
    "DeepseekV4ForCausalLM": Family(
        read_decoder,
        build,
        ("deepseek_v4", "deepseek_ref"),
        TARGET_NAMES,
        OwnDrafter(read_dspark, build_dspark, DRAFTER_NAMES),
    )
}
