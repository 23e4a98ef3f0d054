"""One choice of one prompt, from its arrival to its end."""

import time
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from surefoot.engine.outputs import CompletionOutput
from surefoot.engine.reply import Reply
from surefoot.engine.sampling_params import SamplingParams
from surefoot.errors import EngineError


@dataclass(eq=False)
class Request:
    prompt_token_ids: list[int]
    params: SamplingParams
    seed: int  # With the choice's index mixed in.
    max_len: int  # Of prompt and reply together.
    stop_token_ids: frozenset[int]  # The ends of sequence too, unless they are ignored.
    reply: Reply
    arrived_at: float = field(default_factory=time.monotonic)
    first_scheduled_at: float | None = None
    cached_tokens: int = 0  # Of the prompt, when it was first scheduled.
    block_hashes: list[bytes] = field(default_factory=list)
    taps: list[NDArray[Any]] = field(default_factory=list)  # If the engine records them: a row for each position.
    token_ids: list[int] = field(init=False)  # The prompt, then the settled tokens of the reply.

    def __post_init__(self) -> None:
        self.token_ids = list(self.prompt_token_ids)


@dataclass(frozen=True)
class Update:
    """What a step added to a request's reply, or the error that ended it."""

    request: Request
    delta: CompletionOutput
    error: EngineError | None = None

    @property
    def final(self) -> bool:
        return self.error is not None or self.delta.finish_reason is not None
