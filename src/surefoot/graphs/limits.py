"""The limits from which every buffer and graph is sized. Each is derived once."""

from dataclasses import dataclass

# Prompts seldom part just where a prefix hit is expected, so sliding windows stay cached this many tokens before too.
WINDOW_MARGIN = 512


@dataclass(frozen=True)
class Capacity:
    """The engine's."""

    max_num_seqs: int
    max_num_batched_tokens: int  # In one of the target's steps.
    max_model_len: int
    vocab_size: int
    block_size: int
    num_blocks: int
    num_drafts: int
    num_snapshots: int = 0  # Of recurrent state, for prefix hits.
    drafts_vary: bool = False  # Whether the host chooses their number for each step.
    max_loras: int = 0
    sliding_window: int = 0  # The widest of the target's that is shorter than the context, if there is one.
    num_window_blocks: int = 0  # Those layers have these in place of `num_blocks`, and never more.
    unsplit_tokens: int = 0  # If the tokens of a feature see each other, the most that one has.

    def blocks_for(self, slots: int) -> int:
        return -(-slots // self.block_size)

    def first_window_block(self, position: int) -> int:
        """The first of a request's blocks that a query at this position, or a later one, can see."""
        return max(0, position - self.sliding_window + 1) // self.block_size


@dataclass(frozen=True)
class StepShapes:
    """The steps that one runner may be given."""

    max_num_batched_tokens: int
    max_num_seqs: int
    decode_lens: tuple[int, ...]  # The tokens planned for each request of a decode step.
    live_lens: range  # What the device may cut them to.
    mixed: bool = True  # Whether there are steps other than those.
    # Further lengths of decodes. They get graphs of their own only in a mode where a mixed step's would be slower.
    spare_decode_lens: tuple[int, ...] = ()
    max_loras: int = 0
