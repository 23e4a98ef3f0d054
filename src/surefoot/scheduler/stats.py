"""What the engine has done so far."""

from dataclasses import dataclass


@dataclass
class Counters:
    computed_prompt_tokens: int = 0  # After each chunk. What a preemption makes it compute again does not count.
    generation_tokens: int = 0
    preemptions: int = 0
    chunked_prefills: int = 0  # Prompt chunks that left some of their prompt for a later step.
    prefix_cache_queries: int = 0  # In tokens, as the hits are.
    prefix_cache_hits: int = 0
    steps: int = 0
    batched_steps: int = 0  # With more than one request.
    overlapped_steps: int = 0  # Queued before the step ahead had finished.
    failed_steps: int = 0
    prompt_logprob_tokens: int = 0
    grammar_masks: int = 0
    late_masks: int = 0  # Times that a step had to wait for a request's masks.

    @property
    def prompt_tokens(self) -> int:
        return self.computed_prompt_tokens + self.prefix_cache_hits


@dataclass(frozen=True)
class DraftingStats:
    adaptive: bool
    most_drafts: int
    latest_drafts: int
    steps_by_drafts: list[int]  # The steps that sampled, by the drafts a request that were ordered after them.
