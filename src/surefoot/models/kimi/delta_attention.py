"""Kimi Delta Attention: the gated delta rule, with a decay for each channel of a key."""

from torch import Tensor

from surefoot.layers.linear import GatheredLinear, Linear, Part, fused
from surefoot.layers.linear_attention import DeltaRule, LinearAttentionConfig, silu_convolution
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class KimiDeltaAttention:
    """Queries, keys and values have the same shape."""

    def __init__(
        self, scope: Scope, config: LinearAttentionConfig, hidden_size: int, epsilon: float, full_rank_gate: bool
    ) -> None:
        heads = scope.ranks.shard_heads(config.num_value_heads, config.num_key_heads).heads
        low_rank_dim = config.key_head_dim
        columns, forget_gate = heads.times(config.key_head_dim), scope / "forget_gate"

        def by_head(name: str) -> Part:
            return Part(name, columns.total, columns.own)

        wide = [by_head(f"{name}_proj") for name in ("qkvg" if full_rank_gate else "qkv")]
        narrow = [Part("b_proj", heads.total, heads.own), Part("forget_gate.f_a_proj", low_rank_dim)]
        narrow += [] if full_rank_gate else [Part("g_a_proj", low_rank_dim)]
        self.in_proj = Linear(scope, hidden_size, *wide)
        self.in_proj_gates = Linear(scope, hidden_size, *narrow, exact=True)
        self.f_b_proj = Linear(forget_gate, low_rank_dim, by_head("f_b_proj"), exact=True)
        self.g_b_proj = None if full_rank_gate else Linear(scope, low_rank_dim, by_head("g_b_proj"))
        kernels = [by_head(f"{name}_conv1d") for name in "qkv"]
        kernels = fused("conv1d", kernels) if scope.has("conv1d.weight") else kernels
        self.conv1d = silu_convolution(scope, kernels, config.conv_kernel_size)
        bias = forget_gate.read("dt_bias", (columns.total,), columns.own)
        norm = HeadNorm(scope / "o_norm", config.value_head_dim, epsilon)
        self.rule = DeltaRule(scope, config, heads, _log_rates(forget_gate, heads.total)[heads.own], bias, norm)
        self.o_proj = GatheredLinear(scope, columns.total, "o_proj", hidden_size)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        projected, channels = self.in_proj(hidden, step), self.conv1d.channels
        betas, *low_rank = self.in_proj_gates(hidden, step).split_with_sizes(self.in_proj_gates.widths, 1)
        output_gates = self.g_b_proj(low_rank[1], step) if self.g_b_proj else projected[:, channels:]
        qkv, decays = self.conv1d(projected[:, :channels], step), self.f_b_proj(low_rank[0], step)
        return self.o_proj(self.rule(qkv, betas, decays, output_gates, False, step), step)


def _log_rates(scope: Scope, heads: int) -> Tensor:
    """Kimi-Linear stores them along one axis of four, and Kimi-K3 as a vector with padding after them."""
    stored = scope.weights.shape(f"{scope.prefix}A_log") or (heads,)
    shape = (max(stored[0], heads),) if len(stored) == 1 else (1, 1, heads, 1)
    return scope.read("A_log", shape).flatten()[:heads]
