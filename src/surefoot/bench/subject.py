"""What can be measured, and what it is asked."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from surefoot.bench.figures import Drafts, Trace
from surefoot.bulk.prompt_file import Prompt


@dataclass(frozen=True)
class Asking:
    max_tokens: int
    temperature: float
    ignore_eos: bool
    raw: bool
    seed: int

    def sampling(self, position: int) -> dict[str, Any]:
        """As fields of a request. `ignore_eos` is not OpenAI's, so it is left out unless it is wanted."""
        fields = {"max_tokens": self.max_tokens, "temperature": self.temperature, "seed": self.seed + position}
        return fields | ({"ignore_eos": True} if self.ignore_eos else {})


class Subject(Protocol):
    description: str

    def run(self, prompts: Sequence[Prompt], asking: Asking, concurrency: int) -> Generator[Trace, None, None]:
        """Each of `concurrency` clients sends a prompt as soon as its last reply has ended. Yields them as they end."""

    def drafts(self) -> Drafts | None:
        """So far. None without a drafter."""

    def close(self) -> None: ...
