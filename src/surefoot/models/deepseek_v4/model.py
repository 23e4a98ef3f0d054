"""DeepSeek-V4, and the drafter that a release holds: an MTP module or a DSpark."""

from dataclasses import replace

import torch
from torch import Tensor

from surefoot.checkpoint.weights import WeightsMapper
from surefoot.errors import CheckpointError
from surefoot.layers.linear import Linear, Part
from surefoot.layers.moe import Choice, MoE, MoEConfig, Router
from surefoot.layers.norm import RMSNorm
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.models.chain.model import Wiring
from surefoot.models.decoder import Decoder
from surefoot.models.deepseek_v4.attention import SparseAttention, SparseContextAttention
from surefoot.models.deepseek_v4.config import DeepseekV4Config, read_deepseek_v4, read_dspark
from surefoot.models.deepseek_v4.hyper_connections import HyperConnected, HyperConnections
from surefoot.models.dflash.config import BlockDrafterConfig
from surefoot.models.dflash.model import Backbone
from surefoot.models.registry import Family, Mtp, OwnDrafter

_RULES = (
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
_TARGET_MAPPER = WeightsMapper(*_RULES)
# The mtp layers get the names that other block drafters have, and all else goes under `target.`.
_DRAFTER_MAPPER = WeightsMapper(
    (r"^(?!mtp\.)", "target."),
    *_RULES,
    (r"^mtp\.0\.main_proj\.", "fc."),
    (r"^mtp\.0\.main_norm\.", "hidden_norm."),
    (r"^mtp\.\d+\.(?=(norm|hc_head|markov_head|confidence_head)\.)", ""),
    (r"^mtp\.", "layers."),
)


class HashRouter(Router):
    """A token's id fixes its experts, and the gate only weighs them."""

    def __init__(self, scope: Scope, config: MoEConfig, hidden_size: int, vocab_size: int) -> None:
        super().__init__(scope, config, hidden_size)
        self._routing = config.routing._replace(preset=True)
        table = scope.read_ids("gate.tid2eid", vocab_size, config.num_experts_per_tok)
        if table.min() < 0 or table.max() >= config.num_experts:
            raise CheckpointError(
                f"{scope.prefix}gate.tid2eid names experts outside the {config.num_experts} that config.json gives. "
                "Check that config.json belongs to these weights."
            )
        # `gather` copies bits, whatever they stand for.
        self.table = scope.constant(table.contiguous(), torch.int32).view(torch.float32)

    def __call__(self, hidden: Tensor, step: Step) -> Choice:
        step.ops.gather(self.table, step.batch.token_ids, step.scratch[self._ids], step.live)
        return super().__call__(hidden, step)


class DeepseekV4Layer:
    def __init__(self, scope: Scope, config: DeepseekV4Config, index: int, attention: SparseAttention) -> None:
        moe, width, router = config.moe, config.hidden_size, None
        if index in config.hash_layers:
            router = HashRouter(scope / "mlp", replace(moe, e_score_correction_bias=False), width, config.vocab_size)
        mlp = MoE(scope / "mlp", moe, width, router)
        self.sublayers = [
            HyperConnected(scope / connection, config, RMSNorm(scope / norm, width, config.rms_norm_eps), sublayer)
            for connection, norm, sublayer in (
                ("attn_hc", "input_layernorm", attention),
                ("ffn_hc", "post_attention_layernorm", mlp),
            )
        ]

    def __call__(self, hidden: Tensor | None, residual: Tensor, step: Step) -> None:
        for sublayer in self.sublayers:
            sublayer(residual, step)


def build(scope: Scope, config: DeepseekV4Config) -> Decoder:
    scope.weights.skip_all("mtp.")

    def layer(scope: Scope, index: int) -> DeepseekV4Layer:
        compression = config.compressions[index]
        table = load_rope(scope, config.compress_rope if compression else config.rope, config.head_dim)
        attention = SparseAttention(scope / "self_attn", config, compression, table)
        return DeepseekV4Layer(scope, config, index, attention)

    return Decoder(scope, config, layer, residual=HyperConnections(scope / "model.hc_head", config))


def build_mtp(scope: Scope, config: DeepseekV4Config, target: Decoder) -> Wiring:
    """It takes all the target's residuals, from before they are summed, and hands on its own in the same way."""
    width, connections = config.hidden_size, HyperConnections(scope / "hc_head", config)
    enorm, hnorm = (config.norm(scope / name) for name in ("enorm", "hnorm"))
    e_proj, h_proj = (Linear(scope, width, Part(name, width)) for name in ("e_proj", "h_proj"))
    attention = SparseAttention(scope / "self_attn", config, None, load_rope(scope, config.rope, config.head_dim))
    layer = DeepseekV4Layer(scope, config, config.num_hidden_layers, attention)

    def join(embeddings: Tensor, states: Tensor, step: Step) -> tuple[None, Tensor]:
        embedded = e_proj(enorm(None, embeddings, step), step)
        for residual in states.chunk(config.hc.mult, dim=1):
            step.ops.add(embedded, h_proj(hnorm(None, residual, step), step), 1, residual, step.live)
        return None, torch.unflatten(states, 1, (-1, width))

    return Wiring(
        source=connections.residuals,
        join=join,
        layers=[layer],
        write_context=lambda _, residual, step: attention.write_context(
            layer.sublayers[0].read(residual, step)[0], step
        ),
        residual=connections,
        norm=config.norm(scope / "norm"),
        feeds_back_normed=False,
        embeddings=target.embed_tokens.vocabulary,
        head=target.lm_head.vocabulary,
    )


def build_dspark(scope: Scope, drafter: BlockDrafterConfig, draft_block_size: int) -> Backbone:
    config = drafter.decoder
    assert isinstance(config, DeepseekV4Config)
    scope.weights.skip_all("target.")
    table = load_rope(scope, config.rope, config.head_dim, draft_block_size)
    scopes = [scope / f"layers.{index}" for index in range(config.num_hidden_layers)]
    attentions = [SparseContextAttention(layer / "self_attn", config, None, table) for layer in scopes]
    layers = [DeepseekV4Layer(layer, config, index, attentions[index]) for index, layer in enumerate(scopes)]
    return Backbone(attentions, layers, HyperConnections(scope / "hc_head", config), raw_confidence=True)


DEEPSEEK_V4 = Family(
    read_deepseek_v4,
    build,
    ("deepseek_v4", "deepseek_ref"),
    _TARGET_MAPPER,
    drafters={"dspark": OwnDrafter(read_dspark, build_dspark, _DRAFTER_MAPPER)},
    mtp=Mtp(lambda _: "mtp.0", "e_proj.weight", build_mtp),
)
