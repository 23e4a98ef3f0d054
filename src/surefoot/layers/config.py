"""The shape of a decoder. What Llama lacks is off by default, for a family to turn on."""

from collections.abc import Iterable
from dataclasses import dataclass

from surefoot.checkpoint.config import Config
from surefoot.layers.rope import RopeConfig
from surefoot.ops.activation import Bounds
from surefoot.ops.moe import Routing


@dataclass(frozen=True)
class MoEConfig:
    layers: frozenset[int]  # The others have a dense MLP.
    count: int
    per_token: int
    width: int
    routing: Routing
    shared_width: int = 0
    gated_shared: bool = False
    biased_choice: bool = False
    bounds: Bounds | None = None

    @property
    def choices(self) -> int:
        return self.per_token + self.routing.always

    @classmethod
    def read(
        cls, config: Config, layers: Iterable[int], routing: Routing, per_token_field: str = "num_experts_per_tok"
    ) -> "MoEConfig":
        """Any spelling of the count will do, as the tensors bear it out."""
        count = config.integer(config.spelling("n_routed_experts", "num_local_experts", "num_experts"))
        per_token = config.integer(per_token_field)
        if count % routing.groups or count // routing.groups < routing.group_best:
            groups_field = config.spelling("num_expert_group", "n_group")
            raise config.error(groups_field, f"which does not cut the {count} experts into equal groups. Fix the file.")
        if routing.kept_groups > routing.groups:
            raise config.error("topk_group", f"but there are only {routing.groups} groups. Fix the file.")
        if per_token > (choices := count // routing.groups * routing.kept_groups):
            raise config.error(per_token_field, f"but there are {choices} experts to choose from. Fix the file.")
        return cls(frozenset(layers), count, per_token, config.integer("moe_intermediate_size"), routing)


@dataclass(frozen=True)
class MLAConfig:
    query_rank: int | None
    rank: int
    plain_dim: int  # The part of a query or key that is not rotated.
    value_dim: int
    rotates_pairs: bool

    @classmethod
    def read(cls, config: Config, rotates_pairs: bool) -> "MLAConfig":
        return cls(
            query_rank=config.integer("q_lora_rank") if "q_lora_rank" in config else None,
            rank=config.integer("kv_lora_rank"),
            plain_dim=config.integer("qk_nope_head_dim"),
            value_dim=config.integer("v_head_dim"),
            rotates_pairs=rotates_pairs,
        )


@dataclass(frozen=True)
class DeltaConfig:
    layers: frozenset[int]  # The others have attention.
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    decay_bound: float | None = None  # See `DeltaGates`.

    @classmethod
    def read(cls, config: Config, layers: Iterable[int]) -> "DeltaConfig":
        key_heads, value_heads = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
        if value_heads % key_heads:
            raise config.error("linear_num_key_heads", f"which does not divide {value_heads} heads. Fix the file.")
        dims = config.integer("linear_key_head_dim"), config.integer("linear_value_head_dim")
        taps = config.integer("linear_conv_kernel_dim", 4, minimum=2)
        return cls(frozenset(layers), key_heads, value_heads, *dims, taps)


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int  # the usable context, RoPE scaling included
    tie_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    rope: RopeConfig
    padding_tokens: int = 0  # Rows of the stored embeddings and head past the vocabulary.
    logit_divisor: float = 1.0
    output_bias: bool = True  # Whether attention_bias covers o_proj too.
    norm_offset: float = 0.0  # Added to the weights of the norms.
    norms_heads: bool = False  # Of queries and keys.
    gates_attention: bool = False
    experts: MoEConfig | None = None
    latent: MLAConfig | None = None  # With it, `head_dim` is the rotated part of a head.
    delta: DeltaConfig | None = None

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope.share)

    @classmethod
    def read(cls, config: Config, partial_rope: bool = False) -> "DecoderConfig":
        """Absent fields take the defaults of transformers' Llama, since its older versions left those out."""
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.error("hidden_act", "but only silu is supported. Use another model.")
        hidden_size = config.integer("hidden_size", 4096)
        num_heads = config.integer("num_attention_heads", 32)
        num_kv_heads = config.integer("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise config.error("num_key_value_heads", f"which does not divide the {num_heads} heads. Fix the file.")
        trained_positions = config.integer("max_position_embeddings", 2048)
        rope = RopeConfig.read(config, trained_positions, partial_rope)
        max_positions = rope.usable_positions(trained_positions)
        if not config.flag("use_sliding_window", True):
            config = config.without("sliding_window")
        if config.integer("sliding_window", max_positions) < max_positions:
            raise config.error("sliding_window", "but windowed attention is not supported. Use another model.")
        num_layers = config.integer("num_hidden_layers", 32)
        if "layer_types" in config:
            config.layer_kinds("layer_types", ["full_attention"], ["full_attention"] * num_layers)
        head_dim = _read_head_dim(config, hidden_size, num_heads)
        if int(head_dim * rope.share) not in range(2, head_dim + 1, 2):
            raise config.error(
                "partial_rotary_factor", f"which leaves no even part of {head_dim} to rotate. Fix the file."
            )
        return cls(
            vocab_size=config.integer("vocab_size", 32000),
            hidden_size=hidden_size,
            intermediate_size=config.integer("intermediate_size", 11008),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            norm_eps=config.number("rms_norm_eps", 1e-6),
            max_positions=max_positions,
            tie_embeddings=config.flag("tie_word_embeddings", False),
            attention_bias=config.flag("attention_bias", False),
            mlp_bias=config.flag("mlp_bias", False),
            rope=rope,
        )


def _read_head_dim(config: Config, hidden_size: int, num_heads: int) -> int:
    if "head_dim" not in config and hidden_size % num_heads:
        raise config.error("head_dim", f"and hidden_size {hidden_size} does not divide into {num_heads} heads. Add it.")
    head_dim = config.integer("head_dim", hidden_size // num_heads)
    if head_dim % 2:
        raise config.error("head_dim", f"and RoPE cannot rotate heads of the odd width {head_dim}. Use another model.")
    return head_dim
