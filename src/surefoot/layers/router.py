"""Chooses each token's experts. The choice stays on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.checkpoint.configs.layers import ExpertsConfig
from surefoot.errors import CheckpointError
from surefoot.layers.linear import Linear, Part
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step


class Choice(NamedTuple):
    experts: Tensor  # [tokens, choices], int32
    weights: Tensor


class Router:
    def __init__(self, scope: Scope, config: ExpertsConfig, hidden_size: int) -> None:
        self._routing = config.routing
        self.gate = Linear(scope, hidden_size, Part("gate", config.count + config.routing.always), exact=True)
        self.choice_bias = None
        if config.biased_choice:
            self.choice_bias = scope.constant(scope.read("gate.e_score_correction_bias", (config.count,)))
        self._ids, self._weights = (scope.scratch(f"experts' {name}", config.choices) for name in ("ids", "weights"))

    def __call__(self, hidden: Tensor, step: Step) -> Choice:
        choice = Choice(step.scratch[self._ids].view(torch.int32), step.scratch[self._weights])
        step.ops.route(self.gate(hidden, step), self.choice_bias, self._routing, *choice, step.live)
        return choice


class TableRouter(Router):
    """A token's id fixes its experts, and the gate only weighs them."""

    def __init__(self, scope: Scope, config: ExpertsConfig, hidden_size: int, vocab_size: int) -> None:
        super().__init__(scope, config, hidden_size)
        self._routing = config.routing._replace(preset=True)
        table = scope.weights.read_ids(f"{scope.prefix}gate.tid2eid", vocab_size, config.per_token)
        if table.min() < 0 or table.max() >= config.count:
            raise CheckpointError(
                f"{scope.prefix}gate.tid2eid names experts outside the {config.count} that config.json gives. "
                "Check that config.json belongs to these weights."
            )
        # `gather` copies bits, whatever they stand for.
        self.table = table.to(scope.backend.device, torch.int32).contiguous().view(torch.float32)

    def __call__(self, hidden: Tensor, step: Step) -> Choice:
        step.ops.gather(self.table, step.layout.token_ids, step.scratch[self._ids], step.live)
        return super().__call__(hidden, step)
