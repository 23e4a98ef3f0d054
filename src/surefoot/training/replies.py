"""The replies on disk, with the target's hidden states. Only their tokens are held in memory."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from surefoot.training.storage import open_tensors, write_tensors

MAX_STORED_BYTES = 16 << 30
_HIDDEN_STATES = "streams"  # Their key in the shards that users have stored.


@dataclass(frozen=True)
class Reply:
    number: int
    held_out: bool
    prompt_length: int
    token_ids: Tensor  # The prompt, then the reply.

    @property
    def anchors(self) -> Tensor:
        """The positions that a draft can follow: all of the reply's but the last."""
        return torch.arange(self.prompt_length, len(self.token_ids) - 1)


class ReplyStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shard_of: dict[int, Path] = {}
        self._unsaved: dict[str, Tensor] = {}
        self.training: list[Reply] = []
        self.held_out: list[Reply] = []
        self.reply_tokens = 0
        self.seconds = 0.0  # Spent on writing them.
        shards = sorted(folder.glob("*.safetensors"))
        self._bytes = sum(shard.stat().st_size for shard in shards)
        for shard in shards:
            with open_tensors(shard) as (file, facts):
                self.seconds = max(self.seconds, facts["seconds"])
                for entry in facts["replies"]:
                    self._list(Reply(**entry, token_ids=file.get_tensor(f"{entry['number']}.token_ids").clone()))
                    self._shard_of[entry["number"]] = shard

    @property
    def replies(self) -> list[Reply]:
        return self.training + self.held_out

    @property
    def full(self) -> bool:
        return self._bytes >= MAX_STORED_BYTES

    @property
    def unsaved_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._unsaved.values())

    def add(self, reply: Reply, hidden_states: Tensor) -> None:
        """[tokens - 1, aux layers + 1, hidden_size]: the aux hidden states, then what the final norm takes."""
        self._list(reply)
        self._unsaved[f"{reply.number}.token_ids"] = reply.token_ids
        self._unsaved[f"{reply.number}.{_HIDDEN_STATES}"] = stored = hidden_states.bfloat16()
        self._bytes += stored.nbytes

    def save(self) -> None:
        replies = [reply for reply in self.replies if reply.number not in self._shard_of]
        entries = [
            {"number": reply.number, "held_out": reply.held_out, "prompt_length": reply.prompt_length}
            for reply in replies
        ]
        names = (self._folder / f"{number:06}.safetensors" for number in itertools.count())
        shard = next(name for name in names if not name.exists())
        write_tensors(shard, self._unsaved, {"seconds": self.seconds, "replies": entries})
        self._shard_of |= {reply.number: shard for reply in replies}
        self._unsaved = {}

    def hidden_states(self, reply: Reply, device: torch.device) -> tuple[Tensor, Tensor]:
        """The aux hidden states side by side, and those that the final norm takes."""
        with open_tensors(self._shard_of[reply.number]) as (file, _):
            stored = file.get_tensor(f"{reply.number}.{_HIDDEN_STATES}").to(device)
            return stored[:, :-1].float().flatten(1), stored[:, -1].float()

    def token_counts(self, vocab_size: int) -> Tensor:
        """In how many training replies each token occurs, so that one reply's loop counts for little."""
        used = [torch.unique(reply.token_ids[reply.prompt_length :]) for reply in self.training]
        return torch.cat(used).bincount(minlength=vocab_size)

    def _list(self, reply: Reply) -> None:
        (self.held_out if reply.held_out else self.training).append(reply)
        self.reply_tokens += len(reply.token_ids) - reply.prompt_length
