"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the raw logits, before bias, penalties and temperature."""

    logprob: float
    rank: int  # 1 is the likeliest.
    decoded_token: str


PromptLogprobs = list[dict[int, Logprob] | None]


@dataclass
class CompletionOutput:
    """One reply."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    # For each token, by id: the sampled token first, then the likeliest ones. None unless asked for.
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    # The stop string or id that ended the reply. None for the model's own end of sequence.
    stop_reason: str | int | None = None

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True))


@dataclass
class RequestOutput:
    """A prompt and its `n` replies."""

    prompt: str | None  # None if it was given as ids.
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0
    # As a reply's logprobs, with None for the first token. None unless asked for.
    prompt_logprobs: PromptLogprobs | None = None


def append_delta(output: CompletionOutput, delta: CompletionOutput) -> None:
    output.text += delta.text
    output.token_ids += delta.token_ids
    if delta.logprobs is not None:
        output.logprobs = output.logprobs or []
        output.logprobs += delta.logprobs
    output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
