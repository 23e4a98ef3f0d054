"""The ops around a mixture of experts."""

from enum import IntEnum
from typing import NamedTuple, Protocol

from torch import Tensor


class ScoringFunc(IntEnum):
    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


class Routing(NamedTuple):
    """How a token chooses its experts."""

    score: ScoringFunc = ScoringFunc.SOFTMAX
    renormalize: bool = False
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # A group ranks by its best score, or by the sum of its best two.
    always: int = 0  # This many experts, the last ones, are every token's last choices. They have no bias.
    preset: bool = False  # Whether the choice is made already, so that only the weights are wanted.


class ExpertOps(Protocol):
    def moe_topk(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, chosen: Tensor, weights: Tensor, live: Tensor
    ) -> None:
        """Writes each row's experts, the best first, and their weights. `bias` sways only the choice."""

    def moe_sum(self, parts: Tensor, weights: Tensor, shared: Tensor | None, out: Tensor, live: Tensor) -> None:
        """`shared` plus each of [rows, parts, width] times its weight, in order."""
