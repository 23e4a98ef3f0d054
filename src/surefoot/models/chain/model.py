"""What every chain drafter does around its layers, and the wiring that tells one from another.

Its token at position t joins the hidden state at t with the id at t + 1, and predicts the id at t + 2. Where the target
has been, the state is the target's. Past that, it is what the drafter's own pass before has left.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from surefoot.layers.linear import GatheredLinear
from surefoot.layers.norm import RMSNorm
from surefoot.layers.residual import Residual
from surefoot.layers.scope import Scope
from surefoot.layers.step import Step, Sublayer
from surefoot.layers.vocabulary import Embedding, Head, Vocabulary
from surefoot.models.decoder import Decoder, DecoderConfig, DecoderLayer, PreNormLayer
from surefoot.models.drafters import ContextWriter
from surefoot.ops.needs import Scratch

# From embeddings and hidden states, either of which it may overwrite, to the first layer's `hidden` and `residual`.
Join = Callable[[Tensor, Tensor, Step], tuple[Tensor | None, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Wiring:
    source: Scratch  # Where the target's step leaves its hidden states.
    fuse: Sublayer | None = None  # Makes one of the drafter's width of them.
    join: Join
    before_layers: Callable[[Step], None] | None = None
    layers: Sequence[DecoderLayer]
    # Stands in for the last layer where only its KV cache is wanted.
    write_context: Callable[[Tensor | None, Tensor, Step], object]
    residual: Residual = field(default_factory=Residual)
    norm: RMSNorm
    feeds_back_normed: bool  # Whether the next pass takes the result of `norm`, rather than the residual.
    embeddings: Vocabulary
    head: Vocabulary
    draft_token_ids: Tensor | None = None  # The target's id for each row of a head with a reduced vocabulary.
    logit_scale: float = 1.0


class ChainModel:
    def __init__(self, scope: Scope, wiring: Wiring) -> None:
        self.wiring = wiring
        self.needs = scope.needs
        self.dtype = scope.dtype
        self.embed_tokens = Embedding(scope, wiring.embeddings)
        self.lm_head = Head(scope, wiring.head)
        self.output = wiring.norm.out
        width = self.output.width if wiring.fuse else wiring.source.width
        self.states = scope.scratch("hidden states for the next pass", width)
        self._targets, self._own = (scope.scratch("hidden states", each) for each in (wiring.source.width, width))
        self._embeddings = scope.scratch("embeddings", self.output.width)

    def write_context(self, target_states: Tensor, sources: Tensor, step: Step) -> None:
        """Each token takes the row of `target_states` that `sources` gives."""
        wiring, states = self.wiring, step.scratch[self._targets]
        step.ops.gather(target_states, sources, states, step.live)
        if wiring.fuse:
            states = wiring.fuse(states, step)
        self._keep(states, step)
        wiring.write_context(*self._run(wiring.layers[:-1], states, step), step)

    def forward(self, kept_states: Tensor, sources: Tensor, step: Step) -> None:
        """`kept_states` is the whole of the scratch `states`. What the head takes is left in the scratch `output`."""
        wiring, states = self.wiring, step.scratch[self._own]
        step.ops.gather(kept_states, sources, states, step.live)
        hidden, residual = self._run(wiring.layers, states, step)
        normed = wiring.norm(*wiring.residual.leave(hidden, residual, step), step)
        self._keep(normed if wiring.feeds_back_normed else residual.flatten(1), step)

    def _run(self, layers: Sequence[DecoderLayer], states: Tensor, step: Step) -> tuple[Tensor | None, Tensor]:
        self.embed_tokens(embeddings := step.scratch[self._embeddings], step)
        hidden, residual = self.wiring.join(embeddings, states, step)
        if self.wiring.before_layers:
            self.wiring.before_layers(step)
        for layer in layers:
            hidden = layer(hidden, residual, step)
        return hidden, residual

    def _keep(self, states: Tensor, step: Step) -> None:
        step.ops.add(None, states, 1, step.scratch[self.states], step.live)


class NormedPair:
    """The norm of the embeddings and that of the hidden states, side by side."""

    def __init__(self, scope: Scope, config: DecoderConfig, embedding_norm: str, hidden_norm: str) -> None:
        self.embedding_norm, self.hidden_norm = (config.norm(scope / name) for name in (embedding_norm, hidden_norm))
        self._both = scope.scratch("normed pair", 2 * config.hidden_size)

    def __call__(self, embeddings: Tensor, states: Tensor, step: Step) -> Tensor:
        first, second = (both := step.scratch[self._both]).chunk(2, dim=1)
        self.embedding_norm(None, embeddings, step, out=first)
        self.hidden_norm(None, states, step, out=second)
        return both


def context_of(layer: PreNormLayer) -> Callable[[Tensor | None, Tensor, Step], object]:
    """As little of the layer as writes its KV cache."""
    if not isinstance(attention := layer.self_attn, ContextWriter):
        return layer
    return lambda hidden, residual, step: attention.write_context(layer.input_layernorm(hidden, residual, step), step)


def mtp_wiring(
    target: Decoder, pair: NormedPair, projection: GatheredLinear, layer: PreNormLayer, norm: RMSNorm
) -> Wiring:
    """DeepSeek-V3's, which most families follow: one layer between the target's final norm and the target's head."""
    return Wiring(
        source=target.output,
        join=lambda embeddings, states, step: (None, projection(pair(embeddings, states, step), step)),
        layers=[layer],
        write_context=context_of(layer),
        norm=norm,
        feeds_back_normed=True,
        embeddings=target.embed_tokens.vocabulary,
        head=target.lm_head.vocabulary,
    )
