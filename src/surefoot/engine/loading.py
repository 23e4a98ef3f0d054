"""A model from its config to its weights on the device. All that can be refused without the weights comes first."""

import torch

from surefoot.backends.attention import attention_backend
from surefoot.backends.interface import Backend
from surefoot.checkpoint import Checkpoint, Tokenizer
from surefoot.errors import ConfigError
from surefoot.layers.scope import Scope
from surefoot.models import family_of
from surefoot.models.decoder import Decoder


class ModelSource:
    def __init__(self, name: str, revision: str | None, dtype: str) -> None:
        self.checkpoint = Checkpoint.open(name, revision)
        self._family = family_of(self.checkpoint)
        self.config = self._family.read_config(self.checkpoint.config)
        self.dtype: torch.dtype = self.checkpoint.stored_dtype() if dtype == "auto" else getattr(torch, dtype)
        self.weight_bytes = self.checkpoint.weight_bytes(self.dtype)

    def load(self, backend: Backend, attention: str, positions: int) -> Decoder:
        with self.checkpoint.weights() as weights:
            scope = Scope(backend, attention_backend(attention, backend.ops), weights, self.dtype, positions)
            model = self._family.build(scope, self.config)
            weights.finish()
        return model


def refuse_other_vocabulary(
    drafter: ModelSource, drafter_tokenizer: Tokenizer, target: ModelSource, target_tokenizer: Tokenizer
) -> None:
    names = drafter.checkpoint.name, target.checkpoint.name
    remedy = "so its drafts cannot be verified. Pick a drafter made for this target, or use the ngram method."
    if drafter.config.vocab_size != target.config.vocab_size:
        raise ConfigError(
            f"The drafter {names[0]} has a vocabulary of {drafter.config.vocab_size:,} tokens and the target "
            f"{names[1]} has {target.config.vocab_size:,}, {remedy}"
        )
    spellings = [
        {token_id: token for token, token_id in tokenizer.vocabulary().items()}
        for tokenizer in (drafter_tokenizer, target_tokenizer)
    ]
    # Fine-tunes add a few special tokens in spare ids, which does no harm.
    for token_id in sorted(spellings[0].keys() & spellings[1].keys()):
        if spellings[0][token_id] != spellings[1][token_id]:
            raise ConfigError(
                f"The drafter {names[0]} has another vocabulary: its token {token_id} is {spellings[0][token_id]!r} "
                f"where the target {names[1]} has {spellings[1][token_id]!r}, {remedy}"
            )
