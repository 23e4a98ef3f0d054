"""Sizes prefill chunks by time, so that a long prompt neither freezes the streams nor holds up short prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from surefoot.runner.io import Outcome, SchedulerOutput
from surefoot.scheduler.request import RunningRequest, ScheduledRequest
from surefoot.scheduler.step_timer import StepTimer, Work

# Where memory sets a step's time, a shorter chunk would slow the prompt and spare the streams nothing.
FEWEST_TOKENS = 16
# A prompt with no more than this to compute may pass a longer one.
SHORT_PROMPT = 256
_TOKENS_PER_DRAFT = 64


class Chunk(NamedTuple):
    start: int
    tokens: int
    with_logits: bool = False  # For prompt logprobs.
    encoder_work: float = 0

    @classmethod
    def rest_of(cls, running: RunningRequest) -> "Chunk":
        start = running.next_position
        with_logits = start < running.request.missing_prompt_logprobs.stop
        return cls(start, running.prefill_len - start, with_logits, running.encoder_work)

    @property
    def work(self) -> Work:
        return Work.of(self.start, self.tokens, self.tokens * self.with_logits)._replace(
            encoder_tokens=self.encoder_work
        )

    @property
    def is_short(self) -> bool:
        return self.tokens + self.encoder_work <= SHORT_PROMPT


@dataclass
class PrefillBudget:
    """The time that is left for prompts in the step that is being put together."""

    timer: StepTimer
    seconds: float
    kept_seconds: float = 0  # For short prompts, as are the tokens.
    kept_tokens: int = 0

    def has_time(self, is_short: bool) -> bool:
        return self.seconds > (0 if is_short else self.kept_seconds)

    def take(self, chunk: Chunk, is_short: bool) -> int:
        """As many of its tokens as fit, and at least one."""
        others = 0 if is_short else self.kept_seconds
        tokens = max(1, self.timer.tokens_within(self.seconds - others, chunk.start, chunk.with_logits))
        self.seconds = others if tokens < chunk.tokens else self.seconds - self.timer.seconds(chunk.work)
        return min(tokens, chunk.tokens)

    def most_encoder_work(self, is_short: bool) -> float:
        seconds = self.seconds - (0 if is_short else self.kept_seconds)
        return _encoder_work_within(self.timer, seconds) if seconds > 0 else 0

    def take_encoder_work(self, work: float) -> None:
        self.seconds -= self.timer.seconds(Work(encoder_tokens=work)) * (1 + 1e-9)  # All of it must leave none.


class ChunkSizer:
    def __init__(self, target_seconds: float, max_num_batched_tokens: int) -> None:
        self.dictated: int | None = None  # Tokens for prompts beside a decode, so that a chunk is sure to be cut.
        self._timer = StepTimer(target_seconds)
        self._step_tokens = max_num_batched_tokens
        self._drafts = 0.0  # That a decode had, in the latest step with a prompt. Those planned may never be found.
        # A draft model catches up after a step's result, and so delays the next. As of the latest planned and settled.
        self._planned_catch_up = self._settled_catch_up = 0

    def holds_up(self, prompt: Chunk) -> bool:
        """Whether short prompts should pass this one."""
        return (
            not prompt.is_short and self._timer.is_calibrated and self._timer.seconds(prompt.work) > self._timer.limit
        )

    def budget(self, decodes: Sequence[int], first: Chunk | None, passing: Sequence[Chunk]) -> PrefillBudget | None:
        """`decodes` are positions, and `first` is a prompt that has begun. None if nobody waits for this step's end."""
        timer = self._timer
        if not timer.is_calibrated or not (decodes or passing):
            return None
        if self.dictated:
            return PrefillBudget(timer, timer.seconds(Work.of(0, self.dictated)))
        decoding = timer.seconds(Work.total(Work.of(start, 1 + self._drafts, 1 + self._drafts) for start in decodes))
        left = timer.limit - decoding - timer.seconds(Work(drafter_tokens=self._planned_catch_up))
        # However many decode, prompts get half of a step, or nobody new would ever start.
        seconds = max(
            left, decoding, timer.seconds((first or Chunk(0, 0))._replace(tokens=FEWEST_TOKENS, encoder_work=0).work)
        )
        wanted = Work.total(chunk.work for chunk in passing)
        kept_tokens = min(int(wanted.tokens), max(0, self._step_tokens - len(decodes)) // 2)
        # A little more than they need, as the last of them would otherwise lose a token to rounding.
        return PrefillBudget(timer, seconds, min(1.05 * timer.seconds(wanted), seconds / 2), kept_tokens)

    def most_drafts(self, decodes: int) -> int:
        """For each, beside a long prompt. Arithmetic bounds such a step, so a draft takes a token from the prompt."""
        return self._timer.tokens_within(self._timer.limit, 0, False) // (_TOKENS_PER_DRAFT * decodes)

    def most_catch_up(self) -> int | None:
        """The tokens that a draft model may catch up on after one step."""
        if not self._timer.is_calibrated:
            return None
        return max(FEWEST_TOKENS, math.floor(self._timer.limit / 2 / self._timer.seconds(Work(drafter_tokens=1))))

    def most_encoder_work(self) -> float:
        """In a step that nobody waits for yet. Cutting an encoder's work costs nothing, so it keeps to the limit."""
        return _encoder_work_within(self._timer, self._timer.limit) if self._timer.is_calibrated else math.inf

    def note_plan(self, output: SchedulerOutput) -> None:
        self._planned_catch_up = _catch_up_of(output)

    def is_slow(self, chunks: Sequence[Chunk]) -> bool:
        """Whether a step with these, which no budget has cut, would make an arrival wait. Any may, before the first."""
        timer = self._timer
        return not timer.is_calibrated or timer.seconds(Work.total(each.work for each in chunks)) > timer.limit

    def settle(
        self,
        output: SchedulerOutput,
        scheduled_reqs: Sequence[ScheduledRequest],
        outcomes: Sequence[Outcome],
        seconds: float,
        exact: bool,
    ) -> None:
        """Call before the requests take in the step. If `seconds` is not exact, it is an upper bound."""
        catch_up, self._settled_catch_up = self._settled_catch_up, _catch_up_of(output)
        encoded = sum(each.work for each in output.encoder_inputs)
        if not (catch_up or encoded or any(scheduled.prefill for scheduled in scheduled_reqs)):
            if scheduled_reqs:
                self._timer.record_decodes(seconds)
            return
        parts, drafts = [Work(drafter_tokens=catch_up, encoder_tokens=encoded)], []
        for scheduled, outcome in zip(scheduled_reqs, outcomes, strict=True):
            start = scheduled.running.computed
            if scheduled.prefill:
                parts.append(Work.of(start, scheduled.tokens, len(scheduled.prompt_logprobs) + scheduled.samples))
            else:
                parts.append(Work.of(start, 1 + outcome.drafted, 1 + outcome.drafted))
                drafts.append(outcome.drafted)
        self._drafts = sum(drafts) / max(1, len(drafts))
        self._timer.record(Work.total(parts), seconds, exact and not output.lora_loads)


def _encoder_work_within(timer: StepTimer, seconds: float) -> float:
    """With no least amount, the fixed cost of short steps would make each next one shorter."""
    return max(FEWEST_TOKENS, seconds / timer.seconds(Work(encoder_tokens=1)))


def _catch_up_of(output: SchedulerOutput) -> int:
    """Without what a decode always needs."""
    if output.drafts is None or output.drafts.catch_up is None:
        return 0
    usual = np.where(output.batch.prefill, 0, output.batch.planned_lens + 1)
    return int(np.maximum(0, output.drafts.catch_up - usual).sum())
