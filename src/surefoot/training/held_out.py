"""The acceptance length that the engine would reach on the held-out replies, which are greedy."""

import torch
from torch import Tensor

from surefoot.training.drafter import Drafter
from surefoot.training.replies import ReplyStore


@torch.no_grad()
def acceptance_length(drafter: Drafter, store: ReplyStore, vocabulary: Tensor) -> float:
    """`vocabulary` holds the ids that may be drafted."""
    device, head = drafter.target.device, drafter.target.head[vocabulary]
    verifications = accepted = 0
    for reply in store.held_out:
        token_ids, anchors = reply.token_ids.to(device), reply.anchors.to(device)
        hidden = drafter(store.hidden_states(reply, device)[0], token_ids, anchors)
        runs = _accepted_runs(drafter, hidden, token_ids, anchors, vocabulary, head)
        # The engine never drafts from inside an accepted run, so a mean over all anchors would flatter the drafter.
        index = 0
        while index < len(runs):
            verifications += 1
            accepted += runs[index]
            index += runs[index] + 1
    return 1 + accepted / verifications


def _accepted_runs(
    drafter: Drafter, hidden: Tensor, token_ids: Tensor, anchors: Tensor, vocabulary: Tensor, head: Tensor
) -> list[int]:
    runs = torch.zeros_like(anchors)
    alive = torch.arange(len(anchors), device=anchors.device)
    for row in range(hidden.shape[1]):
        alive = alive[anchors[alive] + row + 1 < len(token_ids)]
        positions = anchors[alive] + row
        rows, previous = hidden[alive, row], token_ids[positions]
        logits = drafter.logits(rows, previous, vocabulary, head)
        if drafter.candidate_selector:
            scores, columns = drafter.candidate_selector(rows, previous, vocabulary, logits)
            chosen = columns.gather(-1, scores.argmax(-1, keepdim=True)).squeeze(-1)
        else:
            chosen = logits.argmax(-1)
        alive = alive[vocabulary[chosen] == token_ids[positions + 1]]
        runs[alive] += 1
    return runs.tolist()
