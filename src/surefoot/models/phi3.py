"""Phi-3, Phi-3.5 and Phi-4: a Llama with fused projections, and often `longrope` or a sliding window."""

from dataclasses import replace
from functools import partial

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.layers.attention import Attention, AttentionConfig
from surefoot.layers.linear import Part, fused
from surefoot.models.llama import LlamaConfig, build_llama, read_windowed
from surefoot.models.registry import Family

_DEFAULTS = {
    **{"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5},
    **{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
}


def read_config(config: Config) -> LlamaConfig:
    config = config.with_defaults(_DEFAULTS).without("attention_bias", "mlp_bias", "resid_pdrop", "embd_pdrop")
    for name in ("rope_scaling", "rope_parameters"):
        rope = config.section(name)
        if rope.raw(rope.spelling("rope_type", "type")) in ("su", "yarn"):  # The first releases' names for it.
            config = config.without(name).with_defaults({name: {**rope.fields, "rope_type": "longrope"}})
    llama = read_windowed(config, partial_rope=True)
    return replace(llama, mlp=replace(llama.mlp, fused_gate_up=True))


class _FusedAttention(Attention):
    def _parts(self, config: AttentionConfig) -> list[Part]:
        return fused("qkv_proj", super()._parts(config))


def from_gguf(gguf: Translation) -> None:
    gguf.describe("Phi3ForCausalLM", "phi3", {"ffn_up": "mlp.gate_up_proj"})
    gguf.read_partial_rope()
    gguf.copy(original_max_position_embeddings="rope.scaling.original_context_length")
    gguf.config["sliding_window"] = gguf.keys.integer("attention.sliding_window", 0, minimum=0) or None
    if gguf.has("rope_factors_long.weight"):
        rope = gguf.config["rope_parameters"]
        rope |= {"rope_type": "longrope", "attention_factor": gguf.keys.number("rope.scaling.attn_factor", 1.0)}
        rope |= {f"{kind}_factor": gguf.take_factors(f"rope_factors_{kind}.weight") for kind in ("short", "long")}


PHI3 = Family(read_config, partial(build_llama, attention_class=_FusedAttention), ("phi3",))
