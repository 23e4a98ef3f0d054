"""Takes training steps, and saves all that the next one depends on."""

import math
import random
from pathlib import Path

import torch
from torch import Tensor

from surefoot.errors import SurefootError
from surefoot.training.drafter import Drafter
from surefoot.training.loss import draft_block_loss, sampling_chances
from surefoot.training.optimizer import Optimizer
from surefoot.training.recipe import Recipe
from surefoot.training.replies import Reply, ReplyStore
from surefoot.training.storage import open_tensors, write_tensors
from surefoot.training.target import Target

_ANCHORS_PER_STEP = 320  # At least: a step takes whole replies.
_ANCHOR_SHARE = 0.4  # Of a reply's positions. More would share its context's cost, but make a step less varied.
_WARMUP_STEPS = 15
_DECAY_SHARE = 0.7


def published_digests(state_file: Path) -> list[str] | None:
    """Those that `Trainer.save` got. None for a state of Surefoot 0.2, which has no list."""
    if not state_file.exists():
        return []
    with open_tensors(state_file) as (_, facts):
        return facts.get("published")


class Trainer:
    def __init__(self, recipe: Recipe, target: Target, store: ReplyStore, state_file: Path) -> None:
        self._store = store
        self._state_file = state_file
        self._replies = sorted(store.training, key=lambda reply: reply.number)
        self._chances = sampling_chances(store.token_counts(target.config.vocab_size)).to(target.device)
        self.steps = self._replies_drawn = 0
        self.seconds = 0.0
        with torch.random.fork_rng():
            torch.manual_seed(recipe.seed)
            self.drafter = Drafter(recipe, target)
            self._optimizer = Optimizer(self.drafter)
            if state_file.exists():
                self._load()
            else:
                # Position 0 is left out: models park attention there, with hidden states far larger than any others.
                sample = [store.hidden_states(reply, target.device)[0][1:][-256:] for reply in self._replies[:32]]
                self.drafter.initialize(torch.cat(sample))

    def step(self, share_done: float) -> float:
        """Returns the loss for each anchor. The learning rate falls to nothing as `share_done` reaches 1."""
        target = self.drafter.target
        seed = random.Random(f"step {self.drafter.recipe.seed} {self.steps}").getrandbits(63)
        generator = torch.Generator().manual_seed(seed)
        batch = self._draw_batch(generator)
        count, total = sum(len(anchors) for _, anchors in batch), 0.0
        for reply, anchors in batch:
            noise = torch.rand(target.config.vocab_size, generator=generator)
            token_ids, anchors, noise = (tensor.to(target.device) for tensor in (reply.token_ids, anchors, noise))
            aux, last = self._store.hidden_states(reply, target.device)
            loss = draft_block_loss(self.drafter, aux, last, token_ids, anchors, self._chances, noise) / count
            torch.autograd.backward(loss)
            total += loss.item()
        if not math.isfinite(total):
            raise SurefootError(
                f"The loss is not finite at step {self.steps + 1}. The last save is intact; "
                "to start again, give another --seed and --output."
            )
        self.steps += 1
        self._optimizer.step(self.steps, min(self.steps / _WARMUP_STEPS, 1, (1 - share_done) / _DECAY_SHARE))
        return total

    def save(self, published: list[str]) -> None:
        """`published` has the digests of the drafter's files that a run from this state may replace."""
        facts = {"steps": self.steps, "replies_drawn": self._replies_drawn, "seconds": self.seconds}
        write_tensors(self._state_file, self._tensors(), facts | {"published": published})

    def _load(self) -> None:
        with open_tensors(self._state_file) as (file, facts):
            self.steps, self._replies_drawn, self.seconds = facts["steps"], facts["replies_drawn"], facts["seconds"]
            for name, tensor in self._tensors().items():
                if (saved := file.get_tensor(name)).shape != tensor.shape:
                    raise ValueError(f"{name} has the shape {list(saved.shape)}")
                tensor.copy_(saved)

    def _tensors(self) -> dict[str, Tensor]:
        parts = {"drafter": self.drafter.state_dict(), "optimizer": self._optimizer.state}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def _draw_batch(self, generator: torch.Generator) -> list[tuple[Reply, Tensor]]:
        batch: list[tuple[Reply, Tensor]] = []
        while sum(len(anchors) for _, anchors in batch) < _ANCHORS_PER_STEP:
            epoch, index = divmod(self._replies_drawn, len(self._replies))
            order = random.Random(f"epoch {self.drafter.recipe.seed} {epoch}").sample(self._replies, len(self._replies))
            self._replies_drawn += 1
            anchors = order[index].anchors
            chosen = torch.randperm(len(anchors), generator=generator)[: math.ceil(len(anchors) * _ANCHOR_SHARE)]
            batch.append((order[index], anchors[chosen]))
        return batch
