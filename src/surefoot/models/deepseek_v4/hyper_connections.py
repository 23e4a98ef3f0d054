"""Hyper-connections: several residuals, which each sublayer reads, writes and mixes by weights of the token's own."""

from dataclasses import replace

import torch
from torch import Tensor

from surefoot.layers.norm import RMSNorm
from surefoot.layers.residual import Residual
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.models.deepseek_v4.config import DeepseekV4Config
from surefoot.ops.hyper_connections import HyperGates


class _Reader:
    def __init__(self, scope: Scope, config: DeepseekV4Config, prefix: str, sections: list[int]) -> None:
        """Each of the `sections` of its weights has a scale."""
        size, hc = sum(sections), config.hc
        in_float32 = replace(scope, dtype=torch.float32)
        self.projection = in_float32.matrix(f"{prefix}fn", size, hc.mult * config.hidden_size, exact=True)
        scales = scope.read(f"{prefix}scale", (len(sections),))
        scales = torch.cat([scale.expand(section) for scale, section in zip(scales, sections, strict=True)])
        biases = scope.constant(scope.read(f"{prefix}base", (size,)))
        self.gates = HyperGates(scope.constant(scales), biases, config.rms_norm_eps, hc.eps, hc.sinkhorn_iters)
        self._weights = scope.scratch("residuals' weights", size)
        self._read = scope.scratch("residuals' sum", config.hidden_size)

    def __call__(self, residuals: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """The weighted sum of the residuals, and all the weights."""
        weights, read = step.scratch[self._weights], step.scratch[self._read]
        step.ops.linear(residuals.flatten(1), self.projection, None, weights, step.live)
        step.ops.hyper_gates(residuals, self.gates, weights, step.live)
        step.ops.moe_sum(residuals, weights[:, : residuals.shape[1]], None, read, step.live)
        return read, weights


class HyperConnected:
    """A sublayer and its norm, between the residuals."""

    def __init__(self, scope: Scope, config: DeepseekV4Config, norm: RMSNorm, sublayer: Sublayer) -> None:
        count = config.hc.mult
        self._reader = _Reader(scope, config, "", [count, count, count * count])
        self._norm = norm
        self._sublayer = sublayer

    def __call__(self, residuals: Tensor, step: Step) -> None:
        normed, weights = self.read(residuals, step)
        step.ops.hyper_write(self._sublayer(normed, step), weights, residuals, step.live)

    def read(self, residuals: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """What the sublayer takes, and all the weights."""
        read, weights = self._reader(residuals, step)
        return self._norm(None, read, step), weights


class HyperConnections(Residual):
    """The layers are given [tokens, hc_mult, hidden_size], and leave nothing to be added."""

    def __init__(self, scope: Scope, config: DeepseekV4Config) -> None:
        count = config.hc.mult
        self._head = _Reader(scope, config, "hc_", [count])
        self._mean = scope.constant(torch.full((count,), 1 / count))
        self.residuals = scope.scratch("residuals", count * config.hidden_size)

    def enter(self, embeddings: Tensor, step: Step) -> Tensor:
        residuals = torch.unflatten(step.scratch[self.residuals], 1, (len(self._mean), -1))
        for index in range(len(self._mean)):
            step.ops.add(None, embeddings, 1, residuals[:, index], step.live)
        return residuals

    def aux_hidden_state(self, hidden: Tensor | None, residual: Tensor, out: Tensor, step: Step) -> None:
        step.ops.moe_sum(residual, self._mean.expand(len(out), -1), None, out, step.live)

    def leave(self, hidden: Tensor | None, residual: Tensor, step: Step) -> tuple[None, Tensor]:
        return None, self._head(residual, step)[0]
