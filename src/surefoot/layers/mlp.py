"""The gated MLP: SwiGLU, or another activation."""

from dataclasses import dataclass

from torch import Tensor

from surefoot.checkpoint.config import Config
from surefoot.layers.linear import Gather, GatheredLinear, Linear, Part, PartsReader, fused
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step
from surefoot.ops.activation import SILU, Activation


@dataclass(frozen=True)
class MLPConfig:
    intermediate_size: int
    bias: bool = False
    activation: Activation = SILU
    fused_gate_up: bool = False  # Whether the files and LoRAs have one gate_up_proj, with the gate's rows first.

    @classmethod
    def read(cls, config: Config) -> "MLPConfig":
        """Absent fields take the defaults of transformers' Llama."""
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.error("hidden_act", "but only silu is supported. Use another model.")
        return cls(config.integer("intermediate_size", 11008), config.flag("mlp_bias", False))


class GatedMLP:
    def __init__(self, scope: Scope, config: MLPConfig, hidden_size: int, read: PartsReader | None = None) -> None:
        """`read` is for gate and up projections that are stored in some other way."""
        width = config.intermediate_size
        self._gather = Gather(scope, scope.ranks.shard(width))
        parts = [Part(name, width, self._gather.shard.own) for name in ("gate_proj", "up_proj")]
        parts = fused("gate_up_proj", parts) if config.fused_gate_up else parts
        self.gate_up_proj = Linear(scope, hidden_size, *parts, bias=config.bias, read=read)
        self.down_proj = GatheredLinear(scope, width, "down_proj", hidden_size, config.bias)
        self._activation = config.activation
        self._activated = scope.scratch("activated", width, self._gather.dtype_for(self.down_proj))
        self.input_dtype = self.gate_up_proj.input_dtype

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        activated = step.scratch[self._activated]
        step.ops.act_and_mul(self.gate_up_proj(hidden, step), self._activation, self._gather.own(activated), step.live)
        return self.down_proj(self._gather(activated, step), step)
