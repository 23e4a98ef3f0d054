"""The drafter as a torch module, and the weights that it starts from."""

import torch
from torch import Tensor, nn

from surefoot.layers.rope import RopeConfig, rope_table
from surefoot.training.heads import CandidateSelector, ConfidenceHead, MarkovHead
from surefoot.training.layers import NORM_EPS, Context, Layer
from surefoot.training.prompts import MAX_PROMPT_TOKENS
from surefoot.training.recipe import Recipe
from surefoot.training.target import Target
from surefoot.training.writing import MAX_REPLY_TOKENS

ROPE_THETA = 1e6  # Most channels then barely turn, and can match a token however far back it is.


class Drafter(nn.Module):
    tap_scale: Tensor  # Of the aux hidden states. Saved training states have it under this name.

    def __init__(self, recipe: Recipe, target: Target) -> None:
        super().__init__()
        self.recipe = recipe
        self.target = target
        size, vocab_size, head_dim = target.config.hidden_size, target.config.vocab_size, target.config.head_dim
        self.heads = max(1, size // head_dim)
        self.intermediate_size = 2 * size
        self.rank = min(size, 128)
        self.mask_token_id = vocab_size - 1
        positions = MAX_PROMPT_TOKENS + MAX_REPLY_TOKENS + recipe.block_size
        self._rope = rope_table(RopeConfig(ROPE_THETA), head_dim, positions).to(target.device)
        # A few channels of the hidden states dwarf the rest. This evens them out, and publishing folds it into fc.
        self.register_buffer("tap_scale", torch.ones(len(target.aux_layers) * size))
        self.fc = nn.Linear(len(self.tap_scale), size, bias=False)
        self.hidden_norm = nn.RMSNorm(size, NORM_EPS)
        dflash2, dspark = recipe.method == "dflash2", recipe.method == "dspark"
        self.layers = nn.ModuleList(
            Layer(size, self.heads, head_dim, self.intermediate_size, dflash2) for _ in range(recipe.layers)
        )
        self.norm = nn.RMSNorm(size, NORM_EPS)
        self.candidate_selector = CandidateSelector(vocab_size, size, self.rank) if dflash2 else None
        self.markov_head = MarkovHead(vocab_size, self.rank) if dspark else None
        self.confidence_head = ConfidenceHead(size, self.rank) if dspark else None
        self.to(target.device)

    def forward(self, aux_hidden_states: Tensor, token_ids: Tensor, anchors: Tensor) -> Tensor:
        """[anchors, drafts, hidden_size], for the tokens after each anchor. Its context is the positions before it."""
        length = int(anchors.max())
        draft_block_ids = anchors.new_full((len(anchors), self.recipe.block_size), self.mask_token_id)
        draft_block_ids[:, 0] = token_ids[anchors]
        unseen = torch.arange(length, device=aux_hidden_states.device) >= anchors[:, None, None]
        context = Context(
            features=self.hidden_norm(self.fc(aux_hidden_states[:length] * self.tap_scale)),
            rope=self._rope[:length],
            draft_block_rope=self._rope[
                anchors[:, None] + torch.arange(self.recipe.block_size, device=aux_hidden_states.device)
            ],
            mask=torch.where(unseen, -torch.inf, 0.0),
        )
        residual = self.target.embedding[draft_block_ids]
        for layer in self.layers:
            residual = layer(residual, context)
        hidden: Tensor = self.norm(residual[:, -self.recipe.num_speculative_tokens :])
        return hidden

    def logits(self, hidden: Tensor, previous: Tensor, candidates: Tensor, head: Tensor) -> Tensor:
        """Over the token ids `candidates`, whose rows of the target's head are `head`. DFlash2's selector follows."""
        logits = hidden @ head.T
        return logits + self.markov_head(previous, candidates) if self.markov_head else logits

    @torch.no_grad()
    def initialize(self, aux_hidden_states: Tensor) -> None:
        """Starts as a model that looks for tokens like the anchor, and repeats what the target expected after them."""
        target, size = self.target, self.target.config.hidden_size
        rms = aux_hidden_states.square().mean(0).sqrt().view(-1, size)
        self.tap_scale.copy_(1 / (rms + 0.1 * rms.mean(1, keepdim=True) + 1e-8).flatten())
        by_layer = self.fc.weight.mul_(0.5).view(size, -1, size)
        for aux_layer in (0, -1):
            by_layer[:, aux_layer].diagonal().add_(0.7)
        for layer in self.layers:
            assert isinstance(layer, Layer)
            attention = layer.self_attn
            attention.k_proj.weight.copy_(nn.init.orthogonal_(attention.q_proj.weight))
            nn.init.eye_(attention.v_proj.weight)
            nn.init.eye_(attention.o_proj.weight).mul_(0.5 * target.embedding_rms)
            layer.mlp.down_proj.weight.mul_(8 * target.embedding_rms)
        self.norm.weight.fill_(0.4 / float(target.head.var(0).sum().sqrt()))
        if self.markov_head:
            self.markov_head.markov_w1.weight.zero_()
            self.markov_head.markov_w2.weight.copy_(0.25 * target.head_components(self.rank))
        if self.candidate_selector:
            self.candidate_selector.predecessor_codebook.weight.fill_(0.25)
            self.candidate_selector.successor_codebook.weight.copy_(0.25 * target.head_components(self.rank))
            self.candidate_selector.hidden_projection.weight.zero_()
