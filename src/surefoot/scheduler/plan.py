"""A step, while the scheduler puts it together and once that is done."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.runner.io import EncoderInput, LoRALoad, NewRequestData, PromptLogprobsSpan, SchedulerOutput
from surefoot.scheduler.chunk_sizer import Chunk, PrefillBudget
from surefoot.scheduler.request import Request, RunningRequest, ScheduledRequest


class Plan(NamedTuple):
    output: SchedulerOutput
    scheduled_reqs: list[ScheduledRequest]
    encoding: list[RunningRequest]  # They may have no token in the step.
    is_slow: bool  # A step queued behind it would double the wait of a request that arrives meanwhile.


@dataclass(slots=True)
class PartialPlan:
    token_budget: int
    num_drafts: int  # The most that a request may verify.
    draft_room: int  # The most that it may be given for the next step.
    encoder_budget: float | None = None  # As a number of prompt tokens. None until a feature needs some.
    scheduled_reqs: list[ScheduledRequest] = field(default_factory=list)
    new_requests: list[NewRequestData] = field(default_factory=list)
    lora_loads: list[LoRALoad] = field(default_factory=list)
    encoder_inputs: list[EncoderInput] = field(default_factory=list)
    encoding: list[RunningRequest] = field(default_factory=list)  # Whose those are.
    has_prompt_logprobs: bool = False
    preempted: bool = False
    prefill_budget: PrefillBudget | None = None
    decodes: set[RunningRequest] = field(default_factory=set)  # Those still to come, if prompts leave them room.
    passing: dict[Request, Chunk] = field(default_factory=dict)  # Short prompts behind a long one.
    chunks: list[Chunk] = field(default_factory=list)

    def prefill_tokens(self, request: Request) -> int:
        """The most that this prompt can have."""
        budget, is_short = self.prefill_budget, request in self.passing
        if budget is None:
            return self.token_budget
        kept = len(self.decodes) * (1 + self.num_drafts) + budget.kept_tokens * (not is_short)
        return max(0, self.token_budget - kept) * budget.has_time(is_short)

    def take_encoder_work(self, work: float) -> None:
        assert self.encoder_budget is not None
        self.encoder_budget -= work
        if self.prefill_budget:
            self.prefill_budget.take_encoder_work(work)
        self.chunks.append(Chunk(0, 0, encoder_work=work))

    def add_encoder_input(self, owner: RunningRequest, given: EncoderInput) -> None:
        self.encoder_inputs.append(given)
        self.encoding.append(owner)

    def put_prompt_logprobs_first(self) -> list[PromptLogprobsSpan]:
        """The host knows the length of a prompt's chunk but not of a decode, so it knows places only before those."""
        self.scheduled_reqs.sort(key=lambda scheduled: not scheduled.prompt_logprobs)
        spans, first_token = [], 0
        for scheduled in itertools.takewhile(lambda scheduled: scheduled.prompt_logprobs, self.scheduled_reqs):
            running, positions = scheduled.running, scheduled.prompt_logprobs
            offset = positions.start - (running.next_position - scheduled.tokens)
            spans.append(PromptLogprobsSpan(running.row, first_token + offset, positions.start, len(positions)))
            first_token += scheduled.tokens
        return spans
