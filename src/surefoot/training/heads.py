"""What DSpark and DFlash2 add to let a draft depend on the token before it."""

import torch
from torch import Tensor, nn

SELECTOR_TOP_K = 16


class MarkovHead(nn.Module):
    def __init__(self, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank, sparse=True)
        self.markov_w2 = nn.Embedding(vocab_size, rank, sparse=True)

    def forward(self, previous: Tensor, candidates: Tensor) -> Tensor:
        bias: Tensor = self.markov_w1(previous) @ self.markov_w2(candidates).T
        return bias


class ConfidenceHead(nn.Module):
    def __init__(self, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.proj = nn.Linear(hidden_size + rank, 1)

    def forward(self, hidden: Tensor, previous_code: Tensor) -> Tensor:
        """The log-odds that a draft is accepted. Its loss is kept from the rest, which has only drafting to learn."""
        logit: Tensor = self.proj(torch.cat([hidden, previous_code], -1).detach())
        return logit.squeeze(-1)


class CandidateSelector(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Embedding(vocab_size, rank, sparse=True)
        self.successor_codebook = nn.Embedding(vocab_size, rank, sparse=True)
        self.hidden_projection = nn.Linear(hidden_size, rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The scores of each row's best candidates, and the columns of `logits` that they are in."""
        best, columns = logits.topk(SELECTOR_TOP_K)
        wanted = self.predecessor_codebook(previous) * self.hidden_projection(hidden)
        return best + (self.successor_codebook(candidates[columns]) * wanted.unsqueeze(-2)).sum(-1), columns
