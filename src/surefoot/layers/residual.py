"""What runs between a decoder's layers."""

from torch import Tensor

from surefoot.layers.step import Step


class Residual:
    """One vector for each token, which every sublayer adds into. A family with another kind overrides these.

    `hidden` is the last layer's result, which has yet to be added.
    """

    def enter(self, embeddings: Tensor, step: Step) -> Tensor:
        """What the layers are given. It may overwrite `embeddings`."""
        return embeddings

    def aux_hidden_state(self, hidden: Tensor | None, residual: Tensor, out: Tensor, step: Step) -> None:
        """What a drafter sees between two layers."""
        step.ops.add(hidden, residual, 1, out, step.live)

    def leave(self, hidden: Tensor | None, residual: Tensor, step: Step) -> tuple[Tensor | None, Tensor]:
        """The final norm takes the sum of these."""
        return hidden, residual
