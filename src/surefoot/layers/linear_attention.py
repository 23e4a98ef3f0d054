"""A short convolution, then a matrix for each head that every token corrects: Gated DeltaNet, and Kimi's variant."""

from torch import Tensor

from surefoot.distributed.sharding import Shard
from surefoot.layers.config import DeltaConfig
from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part
from surefoot.layers.norm import HeadNorm
from surefoot.layers.scope import Scope
from surefoot.layers.short_convolution import ShortConvolution
from surefoot.layers.step import Step
from surefoot.ops.linear_attention import DeltaGates, StateSpec
from surefoot.quantization.shape_only import join_rows


class _DeltaRule:
    """The matrices of this rank's heads. What they recall is normalised, gated and gathered."""

    def __init__(
        self, scope: Scope, config: DeltaConfig, heads: Shard, log_rates: Tensor, bias: Tensor, norm: HeadNorm
    ) -> None:
        # In float64, as the last bit of torch's float32 exp depends on where an element falls among vectors.
        self.decay_rates = scope.constant(log_rates.double().exp())
        self.dt_bias = scope.constant(bias)
        self.norm = norm
        self._config = config
        self._gather = Gather(scope, heads.times(config.value_dim))
        update = config.key_dim + config.value_dim + len(bias) // heads.size + 1
        self._matrices = scope.state(StateSpec(heads.size, config.key_dim * config.value_dim, per_token=update))
        self._recalled = scope.scratch("recalled", self._gather.share.total)

    def __call__(
        self, qkv: Tensor, betas: Tensor, decays: Tensor, output_gates: Tensor, silu: bool, step: Step
    ) -> Tensor:
        recalled = self._gather.own(step.scratch[self._recalled])
        gates = DeltaGates(betas, decays, self.dt_bias, self.decay_rates, self._config.decay_bound)
        step.ops.gated_delta_rule(qkv, gates, self._config.key_dim, step.states[self._matrices], step.layout, recalled)
        self.norm(recalled, step)
        step.ops.gate(recalled, output_gates, silu, step.live)
        return self._gather(step.scratch[self._recalled], step)


class GatedDeltaNet:
    def __init__(self, scope: Scope, config: DeltaConfig, hidden_size: int, epsilon: float) -> None:
        share = scope.ranks.shard_heads(config.value_heads, config.key_heads)
        heads, values, keys = share.heads, share.heads.times(config.value_dim), config.key_heads * config.key_dim
        own_values = slice(2 * keys + values.own.start, 2 * keys + values.own.stop)
        ranges = (share.shared_columns(config.key_dim), share.shared_columns(config.key_dim, keys), own_values)
        qkv = [Part("in_proj_qkv", 2 * keys + values.total, kept) for kept in ranges]
        gates = [Part(name, heads.total, heads.own) for name in ("in_proj_b", "in_proj_a")]
        self.in_proj = Linear(scope, hidden_size, *qkv, Part("in_proj_z", values.total, values.own))
        self.in_proj_gates = Linear(scope, hidden_size, *gates, exact=True)
        self.conv1d = _convolution(scope, [part._replace(name="conv1d") for part in qkv], config.taps)
        log_rates, bias = (scope.read(name, (heads.total,), heads.own) for name in ("A_log", "dt_bias"))
        norm = HeadNorm(scope / "norm", config.value_dim, epsilon)
        self.rule = _DeltaRule(scope, config, heads, log_rates, bias, norm)
        self.out_proj = GatheredLinear(scope, values.total, "out_proj", hidden_size)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        projected, channels = self.in_proj(hidden, step), self.conv1d.channels
        betas, decays = self.in_proj_gates(hidden, step).chunk(2, dim=1)
        qkv, output_gates = self.conv1d(projected[:, :channels], step), projected[:, channels:]
        return self.out_proj(self.rule(qkv, betas, decays, output_gates, True, step), step)


class KimiDeltaAttention:
    """Each channel of a key has a decay of its own. Queries, keys and values have the same shape."""

    def __init__(
        self, scope: Scope, config: DeltaConfig, hidden_size: int, epsilon: float, full_rank_gate: bool
    ) -> None:
        heads, rank = scope.ranks.shard_heads(config.value_heads, config.key_heads).heads, config.key_dim
        columns, forget_gate = heads.times(config.key_dim), scope / "forget_gate"

        def by_head(name: str) -> Part:
            return Part(name, columns.total, columns.own)

        wide = [by_head(f"{name}_proj") for name in ("qkvg" if full_rank_gate else "qkv")]
        narrow = [Part("b_proj", heads.total, heads.own), Part("forget_gate.f_a_proj", rank)]
        narrow += [] if full_rank_gate else [Part("g_a_proj", rank)]
        self.in_proj = Linear(scope, hidden_size, *wide)
        self.in_proj_gates = Linear(scope, hidden_size, *narrow, exact=True)
        self.f_b_proj = Linear(forget_gate, rank, by_head("f_b_proj"), exact=True)
        self.g_b_proj = None if full_rank_gate else Linear(scope, rank, by_head("g_b_proj"))
        taps = [by_head(f"{name}_conv1d") for name in "qkv"]
        if scope.has("conv1d.weight"):
            starts = range(columns.own.start, 3 * columns.total, columns.total)
            taps = [Part("conv1d", 3 * columns.total, slice(start, start + columns.size)) for start in starts]
        self.conv1d = _convolution(scope, taps, config.taps)
        bias = forget_gate.read("dt_bias", (columns.total,), columns.own)
        norm = HeadNorm(scope / "o_norm", config.value_dim, epsilon)
        self.rule = _DeltaRule(scope, config, heads, _kimi_log_rates(forget_gate, heads.total)[heads.own], bias, norm)
        self.o_proj = GatheredLinear(scope, columns.total, "o_proj", hidden_size)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        projected, channels = self.in_proj(hidden, step), self.conv1d.channels
        betas, *low_rank = self.in_proj_gates(hidden, step).split_with_sizes(self.in_proj_gates.widths, 1)
        output_gates = self.g_b_proj(low_rank[1], step) if self.g_b_proj else projected[:, channels:]
        qkv, decays = self.conv1d(projected[:, :channels], step), self.f_b_proj(low_rank[0], step)
        return self.o_proj(self.rule(qkv, betas, decays, output_gates, False, step), step)


def _convolution(scope: Scope, parts: list[Part], taps: int) -> ShortConvolution:
    weights = join_rows([part.read(scope, "weight", 1, taps) for part in parts])
    return ShortConvolution(scope, weights[:, 0].T, silu=True)


def _kimi_log_rates(scope: Scope, heads: int) -> Tensor:
    """Kimi-Linear stores them along one axis of four, and Kimi-K3 as a vector with padding after them."""
    stored = scope.weights.shape(f"{scope.prefix}A_log") or (heads,)
    shape = (max(stored[0], heads),) if len(stored) == 1 else (1, 1, heads, 1)
    return scope.read("A_log", shape).flatten()[:heads]
