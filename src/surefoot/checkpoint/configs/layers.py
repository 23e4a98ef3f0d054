"""The shapes of the layers that only some families have."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from surefoot.checkpoint.config import Config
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
        count = config.integer(spelling(config, "n_routed_experts", "num_local_experts", "num_experts"))
        per_token = config.integer(per_token_field)
        if count % routing.groups or count // routing.groups < routing.group_best:
            groups_field = spelling(config, "num_expert_group", "n_group")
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


def spelling(config: Config, *names: str) -> str:
    """The first of a field's names that the file uses, or else the last. In transformers an alias wins."""
    given = [name for name in names if name in config]
    return given[0] if given else names[-1]


def layer_kinds(config: Config, name: str, allowed: Sequence[str], default: list[str]) -> list[str]:
    """A list with a kind for each layer, as `default` is."""
    kinds = config.raw(name) or default
    if not isinstance(kinds, list) or len(kinds) != len(default):
        raise config.error(name, f"but it must list a kind for each of the {len(default)} layers. Fix the file.")
    if any(kind not in allowed for kind in kinds):
        raise config.error(name, f"but only {' and '.join(allowed)} layers are supported. Use another model.")
    return kinds
