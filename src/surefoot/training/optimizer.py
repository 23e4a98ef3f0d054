"""The optimiser. A run has only a thousand or so steps on a CPU, so each must go further than Adam's would.

Matrices take Adam's step in the eigenbasis of their gradients' input side, as in one-sided SOAP. That evens out inputs
as lopsided as hidden states, for two products a step where Muon takes fifteen. Token tables take Adagrad's by row.
"""

import math

import torch
from torch import Tensor, nn

from surefoot.training.drafter import Drafter

_MOMENTUM, _VARIANCE_DECAY, _COVARIANCE_DECAY = 0.9, 0.99, 0.95
_MATRIX_RATE = 0.05  # Over the square root of the hidden size.
_VECTOR_RATE = 0.01
_TABLE_RATE = 0.05
_TABLE_DAMPING = 5e-4  # About one token's gradient, so that a row that barely took part barely moves.
_WEIGHT_DECAY = 0.1
_STEPS_PER_BASIS = 40
_WIDEST_BASIS = 1024


class _Adam:
    def __init__(self, weight: Tensor, rate: float) -> None:
        self._weight, self._rate = weight, rate
        self.state = {"mean": torch.zeros_like(weight), "variance": torch.zeros_like(weight)}

    def update(self, gradient: Tensor, step: int, pace: float) -> None:
        self._weight.sub_(self._direction(gradient, step), alpha=self._rate * pace)

    def _direction(self, gradient: Tensor, step: int) -> Tensor:
        mean = self.state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        variance = self.state["variance"].mul_(_VARIANCE_DECAY).addcmul_(gradient, gradient, value=1 - _VARIANCE_DECAY)
        correction = math.sqrt(1 - _VARIANCE_DECAY**step) / (1 - _MOMENTUM**step)
        return mean.div(variance.sqrt().add_(1e-10)).mul_(correction)


class _RotatedAdam(_Adam):
    """The inputs are cut into groups of `width`, each with a basis of its own."""

    def __init__(self, weight: Tensor, rate: float, width: int) -> None:
        self._width = math.gcd(width, weight.shape[1])
        super().__init__(self._grouped(weight), rate)
        self.state = {name: moment.contiguous() for name, moment in self.state.items()}
        basis = torch.eye(self._width, device=weight.device).repeat(len(self._weight), 1, 1)
        self.state |= {"basis": basis, "covariance": torch.zeros_like(basis)}

    def update(self, gradient: Tensor, step: int, pace: float) -> None:
        gradient = self._grouped(gradient)
        if step < _STEPS_PER_BASIS or step % 2 == 0:
            self.state["covariance"].baddbmm_(gradient.mT, gradient, beta=_COVARIANCE_DECAY)
        if step in (2, 8, 20) or step % _STEPS_PER_BASIS == 0:
            self._change_basis()
        basis, rate = self.state["basis"], self._rate * pace
        direction = self._direction(gradient @ basis, step) @ basis.mT
        self._weight.mul_(1 - rate * _WEIGHT_DECAY).sub_(direction, alpha=rate)

    def _change_basis(self) -> None:
        covariance = self.state["covariance"]
        scaled = covariance / (covariance.amax((1, 2), keepdim=True) + 1e-30)
        scaled.diagonal(dim1=1, dim2=2).add_(1e-6)  # The solver can fail on a matrix of low rank.
        _, basis = torch.linalg.eigh(scaled)
        turn = self.state["basis"].mT @ basis
        mean, variance = self.state["mean"] @ turn, self.state["variance"] @ turn.square()
        self.state |= {"basis": basis.contiguous(), "mean": mean, "variance": variance}

    def _grouped(self, matrix: Tensor) -> Tensor:
        return matrix.view(len(matrix), -1, self._width).transpose(0, 1)


class _RowAdagrad:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self.state = {"squares": weight.new_zeros(len(weight))}

    def update(self, gradient: Tensor, step: int, pace: float) -> None:
        gradient = gradient.coalesce()
        rows, values = gradient.indices()[0], gradient.values()
        squares = self.state["squares"].index_add_(0, rows, values.square().mean(1))[rows]
        self._weight.index_add_(0, rows, values / (squares.sqrt() + _TABLE_DAMPING)[:, None], alpha=-_TABLE_RATE * pace)


class Optimizer:
    def __init__(self, drafter: Drafter) -> None:
        self._parameters = dict(drafter.named_parameters())
        self._rules = {name: _rule(drafter, name, weight.detach()) for name, weight in self._parameters.items()}

    @property
    def state(self) -> dict[str, Tensor]:
        """The live tensors, to be saved or filled."""
        return {f"{name}.{key}": value for name, rule in self._rules.items() for key, value in rule.state.items()}

    def step(self, number: int, pace: float) -> None:
        """Uses up the gradients. `number` counts from 1, and `pace` is the share of the full learning rate."""
        dense = [
            weight for weight in self._parameters.values() if weight.grad is not None and not weight.grad.is_sparse
        ]
        nn.utils.clip_grad_norm_(dense, 1.0)
        for name, weight in self._parameters.items():
            assert weight.grad is not None
            self._rules[name].update(weight.grad, number, pace)
            weight.grad = None


def _rule(drafter: Drafter, name: str, weight: Tensor) -> _Adam | _RowAdagrad:
    size, owner = drafter.target.config.hidden_size, name.rpartition(".")[0]
    module, rate = drafter.get_submodule(owner), _MATRIX_RATE / math.sqrt(size)
    if isinstance(module, nn.Embedding):
        return _RowAdagrad(weight)
    if not isinstance(module, nn.Linear):
        return _Adam(weight, _VECTOR_RATE)
    if owner.startswith("confidence_head"):
        return _Adam(weight, rate)
    if owner.endswith(("o_proj", "down_proj")):
        rate *= 3 * drafter.target.embedding_rms  # Their outputs join the embedding, and must not drown it.
    return _RotatedAdam(weight, rate, max(width for width in range(1, _WIDEST_BASIS + 1) if size % width == 0))
