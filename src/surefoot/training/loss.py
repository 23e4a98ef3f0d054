"""Distils the target's distributions into the drafter, over a sample of the vocabulary.

The whole head would cost more than the rest of a step. Each token is sampled with a known chance and weighted by the
inverse, so the softmax's sum is unbiased, and tokens that no reply holds are pushed down like any other.
"""

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.training.drafter import Drafter

_SAMPLED_TOKENS = 2000
_TEMPERATURE = 0.7  # Of both sides: the likeliest tokens decide acceptance, and the logits keep the target's scale.
_LEAST_DECAY = 0.3  # What a row still counts for, when the one before is sure to be refused.


def sampling_chances(token_counts: Tensor) -> Tensor:
    """In proportion to the counts, capped at 1, and adding up to about the size of the sample."""
    chances = token_counts + 0.2 * token_counts.float().mean()
    for _ in range(20):
        chances = (chances * _SAMPLED_TOKENS / chances.sum()).clamp(max=1)
    return chances


def draft_block_loss(
    drafter: Drafter,
    aux_hidden_states: Tensor,
    last_hidden_states: Tensor,
    token_ids: Tensor,
    anchors: Tensor,
    chances: Tensor,
    noise: Tensor,
) -> Tensor:
    """The sum over one sequence's `anchors`. `noise` is uniform over the vocabulary, and picks the sample."""
    chances = chances.index_fill(0, token_ids, 1.0)
    candidates = (noise < chances).nonzero().squeeze(1)
    head, log_weights = drafter.target.head[candidates], -chances[candidates].log()

    positions = anchors[:, None] + torch.arange(drafter.recipe.num_speculative_tokens, device=anchors.device)
    inside = positions < len(last_hidden_states)
    positions = positions.clamp(max=len(last_hidden_states) - 1)
    distinct, places = torch.unique(positions, return_inverse=True)
    target_logits = drafter.target.logits(last_hidden_states[distinct], head)
    wanted = log_weights.add(target_logits, alpha=1 / _TEMPERATURE).softmax(-1)[places]

    hidden, previous = drafter(aux_hidden_states, token_ids, anchors), token_ids[positions]
    logits = drafter.logits(hidden, previous, candidates, head)
    log_drafted = log_weights.add(logits, alpha=1 / _TEMPERATURE).log_softmax(-1)
    losses = -(wanted * log_drafted).sum(-1)
    acceptance = torch.minimum(wanted, log_drafted.detach().exp()).sum(-1).clamp(max=1)
    if drafter.candidate_selector:
        scores, columns = drafter.candidate_selector(hidden, previous, candidates, logits)
        losses = losses - (wanted.gather(-1, columns) * (scores / _TEMPERATURE).log_softmax(-1)).sum(-1)
    if drafter.confidence_head and drafter.markov_head:
        confidence = drafter.confidence_head(hidden, drafter.markov_head.markov_w1(previous).detach())
        losses = losses + functional.binary_cross_entropy_with_logits(confidence, acceptance, reduction="none")

    # A draft only counts if those before it were accepted.
    decay = _LEAST_DECAY + (1 - _LEAST_DECAY) * acceptance[:, :-1]
    reached = functional.pad(decay.cumprod(-1), (1, 0), value=1.0)
    return (losses * reached * inside).sum()
