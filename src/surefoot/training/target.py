"""The parts of the target that training needs. They stay frozen."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.checkpoint.weights import EMBEDDINGS, HEAD
from surefoot.models.loader import ModelSource


class Target:
    def __init__(self, source: ModelSource, device: torch.device) -> None:
        self.config = config = source.config
        self.dtype = source.dtype
        self.device = device
        name = source.checkpoint.name
        self.name = str(Path(name).resolve()) if Path(name).exists() else name
        shape, tokens = (config.vocab_size + config.padding_tokens, config.hidden_size), slice(0, config.vocab_size)
        with source.weights() as weights:
            norm = weights.read("model.norm.weight", shape[1:]).float() + config.norm_offset
            names = weights.table(EMBEDDINGS), weights.table(HEAD)
            tables = {name: weights.read(f"{name}.weight", shape, tokens).float() for name in set(names)}
        embedding, head = (tables[name] for name in names)
        digest = hashlib.sha256(norm.numpy().data)
        digest.update(head.numpy().data)
        self.digest = digest.hexdigest()
        self._norm = norm.to(device) / config.logits_scaling
        self.embedding = embedding.to(device)
        self.head = self.embedding if torch.equal(head, embedding) else head.to(device)
        self.embedding_rms = float(embedding.norm()) / embedding.numel() ** 0.5
        # The embeddings let a drafter find the anchor's earlier uses, and late layers know most about what comes next.
        # The last layer is left out, because engines disagree on whether its output is taken before the final norm.
        depth = config.num_hidden_layers
        self.aux_layers = tuple(sorted({min(layer, depth - 2) for layer in (-1, depth // 2, depth * 3 // 4, depth)}))
        self.last_aux_layer = depth  # For `logits`. The drafter does not see it.

    def logits(self, hidden_states: Tensor, head: Tensor) -> Tensor:
        """From what the final norm takes, for these rows of the head."""
        logits = functional.rms_norm(hidden_states, self._norm.shape, self._norm, self.config.rms_norm_eps) @ head.T
        cap = self.config.final_logit_softcapping
        return cap * (logits / cap).tanh() if cap else logits

    def head_components(self, rank: int) -> Tensor:
        """[vocabulary, rank] of unit RMS: the head's leading principal components, in which like tokens lie close."""
        centred = self.head - self.head.mean(0)
        _, directions = torch.linalg.eigh(centred.T @ centred)
        components: Tensor = centred @ directions[:, -rank:]
        return components / components.square().mean().sqrt()
