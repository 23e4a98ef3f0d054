"""Chooses a replica for a request: the one that holds its prefix, unless that one is much busier.

What each holds is a guess from the prompts that it was sent. A wrong guess costs time, and changes no answer.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from surefoot.engine.messages import EngineCoreRequest

TOKENS_PER_CHOICE = 64  # An open choice counts as this many prompt tokens still to compute.
SPARE_CHOICES = 8  # A replica is much busier with this many more than twice the choices of the idlest.
_MOST_BLOCKS = 1 << 17

_turns = itertools.count()


def prefix_hashes(request: EngineCoreRequest, block_size: int) -> list[int]:
    """For each full block of the prompt, of all that the core's own hash covers."""
    tokens, hashes, parent = request.prompt_token_ids, [], hash((request.cache_salt, request.lora_id))
    features = {feature.positions.start // block_size: feature.hash for feature in request.mm_features}
    for block in range(len(tokens) // block_size):
        parent = hash((parent, features.get(block), *tokens[block * block_size : (block + 1) * block_size]))
        hashes.append(parent)
    return hashes


class Load:
    """Of one core."""

    def __init__(self, engine: int, block_size: int, idle_blocks: int) -> None:
        self.engine = engine
        self.choices = 0
        self.prompt_tokens = 0  # Of the requests that have had no output.
        self.last_turn = -1
        self._block_size = block_size
        self._room = min(idle_blocks, _MOST_BLOCKS)
        self._blocks: OrderedDict[int, None] = OrderedDict()  # The least recently used first.

    def held_tokens(self, hashes: Sequence[int]) -> int:
        return self._block_size * sum(1 for _ in itertools.takewhile(self._blocks.__contains__, hashes))

    def forget_prompts(self) -> None:
        self._blocks.clear()

    def note_prompt(self, hashes: Sequence[int]) -> None:
        self.last_turn = next(_turns)
        for block in reversed(hashes):  # A prompt's end is forgotten first.
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._room:
            self._blocks.popitem(last=False)


def choose(loads: Sequence[Load], hashes: Sequence[int]) -> Load:
    most = 2 * min(load.choices for load in loads) + SPARE_CHOICES

    def cost(load: Load) -> tuple[int, int]:
        return TOKENS_PER_CHOICE * load.choices + load.prompt_tokens - load.held_tokens(hashes), load.last_turn

    return min((load for load in loads if load.choices < most), key=cost)
