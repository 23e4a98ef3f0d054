"""gpt-oss: attention with sinks, in which every other layer slides, and an MoE with biases in every layer."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.translation import Translation
from surefoot.checkpoint.weights import WeightsMapper
from surefoot.layers.attention import Attention
from surefoot.layers.linear import Part
from surefoot.layers.moe import MoE, MoEConfig, RoutedExperts, Router, read_expert
from surefoot.layers.rope import load_rope
from surefoot.layers.scope import Scope
from surefoot.models.decoder import Decoder, PreNormLayer
from surefoot.models.llama import LlamaConfig, read_windowed
from surefoot.models.registry import Family
from surefoot.ops.activation import ActFn, Activation
from surefoot.ops.moe import Routing
from surefoot.quantization.matrix import Matrix, expanded

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "attention_bias": True,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def read_gpt_oss(config: Config) -> LlamaConfig:
    # transformers reads none of these. The releases have the last two for OpenAI's own code.
    unused = ("hidden_act", "mlp_bias", "moe_intermediate_size", "experts_per_token", "initial_context_length")
    config = config.without(*unused).with_defaults(_DEFAULTS)
    for name, default in (("head_dim", 64), ("num_key_value_heads", 8), ("sliding_window", 128)):
        config = config.with_nullable(name, default)
    layers = range(config.integer("num_hidden_layers"))
    llama = read_windowed(config, kinds=["full_attention" if index % 2 else "sliding_attention" for index in layers])
    # A softmax over the chosen experts is one over them all, renormalized.
    sized = config.with_defaults({"moe_intermediate_size": llama.mlp.intermediate_size})
    moe, limit = MoEConfig.read(sized, layers, Routing(renormalize=True)), config.number("swiglu_limit", 7.0)
    activation = Activation(ActFn.SWIGLU_OAI, limit, limit, config.number("swiglu_alpha", 1.702))
    return replace(llama, moe=replace(moe, activation=activation))


def _stored_name(parts: Sequence[Part]) -> str:
    """Of the tensor that has these projections of every expert. Gate and up take turns at its rows."""
    return "experts.down_proj" if len(parts) == 1 else "experts.gate_up_proj"


def _read_expert(scope: Scope, count: int, expert: int, parts: Sequence[Part], inputs: int) -> list[Matrix]:
    is_dummy = not (scope.has("experts.gate_up_proj") or scope.has("experts.down_proj"))
    if is_dummy or scope.has("experts.gate_proj"):  # GGUF has a tensor for each.
        return read_expert(scope, count, expert, parts, inputs)
    name, turns, own = _stored_name(parts), len(parts), parts[0].own
    outputs, rows = turns * parts[0].outputs, slice(turns * own.start, turns * own.stop)
    if len(scope.weights.shape(scope.prefix + name) or ()) == 3:  # Floats, which are stored transposed.
        matrix: Matrix = expanded(scope.read_matrix(name, (count, inputs, outputs), None, expert)).T[rows]
    else:
        matrix = scope.read_matrix(name, (count, outputs, inputs), rows, expert)
    return [matrix[turn::turns] for turn in range(turns)]


def _read_biases(scope: Scope, count: int, parts: Sequence[Part]) -> list[Tensor]:
    if scope.has("experts.gate_proj_bias"):
        return [scope.read(f"experts.{part.name}_bias", (count, part.outputs))[:, part.kept] for part in parts]
    biases = scope.read(f"{_stored_name(parts)}_bias", (count, len(parts) * parts[0].outputs))
    return [biases[:, turn :: len(parts)][:, part.kept] for turn, part in enumerate(parts)]


def build(scope: Scope, config: LlamaConfig) -> Decoder:
    rope, width, moe = load_rope(scope, config.rope, config.head_dim), config.hidden_size, config.moe
    assert moe is not None
    heads = scope.ranks.shard_heads(config.num_attention_heads, config.attention.num_key_value_heads).heads

    def build_layer(layer: Scope, index: int) -> PreNormLayer:
        attention, mlp = Attention(layer / "self_attn", config.attention_in(index), width, rope), layer / "mlp"
        attention.sinks = layer.constant(layer.read("self_attn.sinks", (heads.total,), heads.own))
        router = Router(mlp, moe, width, bias=True)
        routed = RoutedExperts(mlp, moe, width, _read_expert, _read_biases)
        return PreNormLayer(layer, config, attention, MoE(mlp, moe, width, router, routed))

    return Decoder(scope, config, build_layer)


def from_gguf(gguf: Translation) -> None:
    biases = {f"ffn_{name}_exps.bias": f"mlp.experts.{name}_proj_bias" for name in ("gate", "up", "down")}
    gguf.describe("GptOssForCausalLM", "gpt_oss", biases | {"attn_sinks.weight": "self_attn.sinks"})
    gguf.cut_qkv()
    gguf.copy_experts()
    gguf.copy(intermediate_size="expert_feed_forward_length", sliding_window="attention.sliding_window")
    gguf.config["rope_parameters"].setdefault("truncate", False)  # Older files lack the key.


GPT_OSS = Family(
    read_gpt_oss,
    build,
    ("gpt_oss",),
    WeightsMapper((r"\.mlp\.router\.", ".mlp.gate.")),
    end_tokens=("<|return|>", "<|call|>"),
    split_gate_up=lambda rows: (rows[::2], rows[1::2]),
)
