"""Qwen3.5, dense and MoE: Gated DeltaNet layers among gated attention ones."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.checkpoint.gguf.weights import Indices, Order
from surefoot.layers.attention import Attention, AttentionConfig
from surefoot.layers.linear import GatheredLinear, Linear, Part
from surefoot.layers.linear_attention import (
    GatedDeltaNet,
    LinearAttentionConfig,
    ProjectionLayout,
    separate_projections,
)
from surefoot.layers.mlp import GatedMLP, MLPConfig
from surefoot.layers.moe import MoE, MoEConfig
from surefoot.layers.norm import NormConfig
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer, input_dtype_of
from surefoot.models.chain.model import NormedPair, Wiring, mtp_wiring
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.llama import LlamaConfig, read_llama_like
from surefoot.models.qwen3 import experts_from_gguf
from surefoot.models.qwen_vision import build_encoders, build_rope, read_qwen_vision
from surefoot.models.registry import Family, Mtp
from surefoot.ops.moe import Routing

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768}
_KINDS = ("linear_attention", "full_attention")
_GGUF_LINEAR_NAMES = {
    **{"attn_gate": "in_proj_z", "ssm_beta": "in_proj_b", "ssm_alpha": "in_proj_a", "ssm_out": "out_proj"},
    **{"ssm_conv1d": "conv1d", "ssm_a": "A_log", "ssm_dt.bias": "dt_bias", "ssm_norm": "norm"},
    **{"attn_qkv_gate": "in_proj_qkv_z", "ssm_beta_alpha": "in_proj_b_a"},
    **{"ssm_in": "in_proj_qkvz", "ssm_ba": "in_proj_ba"},  # Qwen3-Next's.
}
_GGUF_NAMES = {
    **{stored: f"linear_attn.{own}" for stored, own in _GGUF_LINEAR_NAMES.items()},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{"nextn.eh_proj": "mtp.fc", "nextn.shared_head_norm": "mtp.norm"},
    **{"nextn.enorm": "mtp.pre_fc_norm_embedding", "nextn.hnorm": "mtp.pre_fc_norm_hidden"},
}


@dataclass(frozen=True, kw_only=True)
class HybridConfig(LlamaConfig):
    linear_attention: LinearAttentionConfig


def read_dense(config: Config) -> HybridConfig:
    config.text_model().require("mlp_only_layers", [])
    return read_hybrid(config)


def read_hybrid(config: Config) -> HybridConfig:
    text = config.text_model().with_defaults(_DEFAULTS)
    text.require("attn_output_gate", True)
    text.require("output_gate_type", "silu", "swish")
    llama = read_llama_like(text.without("layer_types", "mlp_bias"), partial_rope=True)
    interval = text.integer("full_attention_interval", 4)
    usual = [_KINDS[(index + 1) % interval == 0] for index in range(llama.num_hidden_layers)]
    kinds = text.layer_kinds("layer_types", _KINDS, usual)
    if "full_attention" not in kinds:
        raise text.error("layer_types", "but at least one layer must have full attention. Use another model.")
    llama = replace(
        llama,
        tie_word_embeddings=config.flag("tie_word_embeddings", llama.tie_word_embeddings),
        norm_offset=1.0,
        attention=replace(llama.attention, qk_norm=NormConfig(llama.rms_norm_eps, offset=1.0)),
    )
    linear_layers = (index for index, kind in enumerate(kinds) if kind == "linear_attention")
    return HybridConfig(**vars(llama), linear_attention=LinearAttentionConfig.read(text, linear_layers))


def read_moe(config: Config) -> HybridConfig:
    dense, text = read_dense(config), config.text_model()
    text.require("norm_topk_prob", True)
    text.require("decoder_sparse_step", 1)
    moe = MoEConfig.read(text, range(dense.num_hidden_layers), Routing(renormalize=True))
    return replace(dense, moe=with_shared_expert(text, moe))


def with_shared_expert(config: Config, moe: MoEConfig) -> MoEConfig:
    return replace(moe, shared_experts=MLPConfig(config.integer("shared_expert_intermediate_size")))


class _GatedAttention(Attention):
    """q_proj also has a gate for each output of the heads."""

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        gates, qkv = self._project(hidden, step)
        self._write_cache(qkv, step)
        step.ops.gate(self._attend_to_cache(qkv[:, : self._queries.width], step), gates, False, step.live)
        return self._output(step)

    def write_context(self, hidden: Tensor, step: Step) -> None:
        self._write_cache(self._project(hidden, step)[1], step)

    def _project(self, hidden: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        projected, width = self.qkv_proj(hidden, step), self._queries.width
        return projected[:, :width], projected[:, width:]

    def _parts(self, config: AttentionConfig) -> list[Part]:
        """The checkpoint has each head's gate behind its query. Here all the gates come first."""
        queries = self._queries
        order = torch.arange(2 * queries.width).view(-1, 2, config.head_dim).transpose(0, 1).flip(0).flatten()
        gated = Part(queries.name, 2 * queries.outputs, self._gather.shard.times(2).own, order)
        return [gated, self._keys, self._values]

    def _attended_dtype(self) -> torch.dtype:
        return torch.float32  # They are rounded only after the gate.


class _GatedSharedExpert:
    def __init__(self, moe: Scope, config: MLPConfig, hidden_size: int) -> None:
        self.expert = GatedMLP(moe / "shared_expert", config, hidden_size)
        self.gate = Linear(moe, hidden_size, Part("shared_expert_gate", 1), exact=True)
        self.input_dtype = input_dtype_of(self.expert, self.gate)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        out = self.expert(hidden, step)
        step.ops.gate(out, self.gate(hidden, step), False, step.live)
        return out


def _mlp(scope: Scope, config: HybridConfig, layer: int) -> Sublayer:
    moe, width = config.moe, config.hidden_size
    if not moe or layer not in moe.layers:
        return GatedMLP(scope, config.mlp, width)
    assert moe.shared_experts
    return MoE(scope, moe, width, shared=_GatedSharedExpert(scope, moe.shared_experts, width))


def build(scope: Scope, config: HybridConfig, projections: ProjectionLayout = separate_projections) -> Decoder:
    scope.weights.skip_all("mtp.")
    encoders, width = build_encoders(scope, config), config.hidden_size
    rope, mrope = build_rope(scope, config, config.vision)

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        attention: Sublayer
        if index in config.linear_attention.layers:
            attention = GatedDeltaNet(
                layer / "linear_attn", config.linear_attention, width, config.rms_norm_eps, projections
            )
        else:
            attention = _GatedAttention(layer / "self_attn", config.attention, width, rope, images=mrope)
        return PreNormLayer(layer, config, attention, _mlp(layer / "mlp", config, index))

    return Decoder(scope, config, build_layer, encoders=encoders, before_layers=mrope)


def build_mtp(scope: Scope, config: HybridConfig, target: Decoder) -> Wiring:
    width, layer = config.hidden_size, scope / "layers.0"
    rope, mrope = build_rope(scope, config, target.config.vision)
    attention = _GatedAttention(layer / "self_attn", config.attention, width, rope, images=mrope)
    wiring = mtp_wiring(
        target,
        NormedPair(scope, config, "pre_fc_norm_embedding", "pre_fc_norm_hidden"),
        GatheredLinear(scope, 2 * width, "fc", width),
        PreNormLayer(layer, config, attention, _mlp(layer / "mlp", config, 0)),
        config.norm(scope / "norm"),
    )
    return replace(wiring, before_layers=mrope)


def from_gguf(gguf: Translation) -> None:
    if gguf.keys.integer("expert_count", 0, minimum=0):
        describe_hybrid(gguf, "Qwen3_5MoeForCausalLM", "qwen3_5_moe")
    else:
        describe_hybrid(gguf, "Qwen3_5ForCausalLM", "qwen3_5")
    key_heads, heads = gguf.config["linear_num_key_heads"], gguf.config["linear_num_value_heads"]
    dim, keys = gguf.config["linear_value_head_dim"], 2 * key_heads * gguf.config["linear_key_head_dim"]
    for name in list(gguf.views):  # Newer files have these in pairs.
        if name.endswith(".in_proj_qkv_z.weight"):
            gguf.cut(name, in_proj_qkv=keys + heads * dim, in_proj_z=heads * dim)
        elif name.endswith(".in_proj_b_a.weight"):
            gguf.cut(name, in_proj_b=heads, in_proj_a=heads)
    if heads <= key_heads:
        return

    def tiled(dim: int, first: int = 0) -> Order:
        """The file has the first value head of every key head, then the second of each, and so on."""

        def stored(rows: Indices) -> Indices:
            key_head, within = np.divmod((rows - first) // dim, heads // key_heads)
            return np.where(rows < first, rows, first + (within * key_heads + key_head) * dim + (rows - first) % dim)

        return stored

    gguf.change(r"\.(in_proj_qkv|conv1d)\.", lambda view: replace(view, row_order=tiled(dim, keys)))
    gguf.change(r"\.in_proj_z\.", lambda view: replace(view, row_order=tiled(dim)))
    gguf.change(r"\.(in_proj_[ab]\.|A_log|dt_bias)", lambda view: replace(view, row_order=tiled(1)))
    gguf.change(r"\.out_proj\.", lambda view: replace(view, input_order=tiled(dim)))


def describe_hybrid(gguf: Translation, architecture: str, model_type: str) -> None:
    keys, heads = gguf.keys, gguf.keys.integer("ssm.time_step_rank")
    gguf.describe(architecture, model_type, _GGUF_NAMES)
    gguf.read_partial_rope()
    gguf.copy(linear_conv_kernel_dim="ssm.conv_kernel", full_attention_interval="full_attention_interval")
    gguf.config |= {
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_value_head_dim": max(keys.integer("ssm.inner_size") // heads, 1),
    }
    if recurrent := gguf.layer_flags("attention.recurrent_layers"):
        gguf.config["layer_types"] = [_KINDS[not each] for each in recurrent]
    if model_type != "qwen3_5":
        experts_from_gguf(gguf)
        gguf.copy(shared_expert_intermediate_size="expert_shared_feed_forward_length")

    def own_name(name: str) -> str:
        """attn_qkv is linear attention's in the layers that have it. The MTP module is stored as one more layer."""
        prefix, fused, ending = name.partition(".self_attn.qkv_proj.")
        if fused and f"{prefix}.linear_attn.A_log" in gguf.views:
            return f"{prefix}.linear_attn.in_proj_qkv.{ending}"
        if not (layer := re.fullmatch(r"model\.layers\.([0-9]{1,4})\.(.+)", name)) or int(layer[1]) < gguf.layers:
            return name
        return layer[2] if layer[2].startswith("mtp.") else f"mtp.layers.{int(layer[1]) - gguf.layers}.{layer[2]}"

    gguf.views = {own_name(name): view for name, view in gguf.views.items()}
    gguf.cut_qkv(gated=True)
    gguf.restore_norms(r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$")
    # In float64, so that the layer's exp gives the stored rates back.
    gguf.change(r"\.A_log$", lambda view: replace(view, restore=lambda rates: rates.double().neg().log()))
    gguf.change(r"\.conv1d\.", lambda view: replace(view, shape=(view.shape[0], 1, *view.shape[1:])))
    gguf.change(r"\.shared_expert_gate\.", lambda view: replace(view, shape=(1, math.prod(view.shape))))


_read_vision = partial(read_qwen_vision, first_id=248053, mrope_section=[11, 11, 10], deepstack=None)
MTP = Mtp(lambda _: "mtp", "fc.weight", build_mtp)
QWEN3_5 = Family(read_dense, build, ("qwen3_5", "qwen3_5_text"), mtp=MTP, read_vision=_read_vision)
QWEN3_5_MOE = Family(read_moe, build, ("qwen3_5_moe", "qwen3_5_moe_text"), mtp=MTP, read_vision=_read_vision)
