"""What a run sends: its prompts, and the options of its requests."""

import random
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.bench import texts
from surefoot.bulk.prompt_file import MAX_FILE_BYTES, Prompt, PromptFile
from surefoot.errors import ConfigError

DEFAULT_OUTPUT_LEN = 128
_LEAST_REQUESTS = 8


class WorkloadName(StrEnum):
    chat = "chat"
    code = "code"
    edit = "edit"
    prefill = "prefill"


_BUILT_IN = {  # The tasks, the words of filler before each, and the longest reply.
    WorkloadName.chat: (texts.CHAT, 0, DEFAULT_OUTPUT_LEN),
    WorkloadName.code: (texts.CODE, 0, DEFAULT_OUTPUT_LEN),
    WorkloadName.edit: (texts.EDIT, 0, 192),
    WorkloadName.prefill: (texts.SUMMARIZE, 1000, 1),
}


class Task(NamedTuple):
    prompt: Prompt
    cache_salt: str


@dataclass(frozen=True)
class Workload:
    name: str
    tasks: Iterator[Task]  # Endless. Each run takes the next ones.
    output_len: int
    least_requests: int

    def take(self, requests: int | None, concurrency: int) -> Sequence[Task]:
        return list(islice(self.tasks, run_length(requests, concurrency, self.least_requests)))


@dataclass(frozen=True)
class RunOptions:
    max_tokens: int
    temperature: float
    ignore_eos: bool
    raw: bool
    seed: int

    def sampling(self, position: int) -> dict[str, Any]:
        """As fields of a request. `ignore_eos` is not OpenAI's, so it is left out unless it is wanted."""
        fields = {"max_tokens": self.max_tokens, "temperature": self.temperature, "seed": self.seed + position}
        return fields | ({"ignore_eos": True} if self.ignore_eos else {})


def run_length(requests: int | None, concurrency: int, least: int = _LEAST_REQUESTS) -> int:
    return requests or max(least, 2 * concurrency)


def salted(prompts: Iterable[Prompt], distinct: int) -> Iterator[Task]:
    """The salt changes whenever the prompts come round again, or a lookup would draft each reply from the last."""
    own = uuid.uuid4().hex  # A server remembers the replies to an earlier command, too.
    return (Task(prompt, f"{own}-{index // distinct}") for index, prompt in enumerate(prompts))


def built_in(name: WorkloadName, input_len: int | None, seed: int | None) -> Workload:
    """Each prompt opens with its own number, so that none is found in a prefix cache.

    With no seed the filler is new each time, as a server may have cached that of an earlier command.
    """
    tasks, filler_len, output_len = _BUILT_IN[name]
    filler_len = filler_len if input_len is None else input_len
    words, chance = texts.FILLER_WORDS.split(), random.Random(seed if seed is None else f"{name} {seed}")

    def prompt(number: int, task: str) -> Prompt:
        notes = f"Notes: {' '.join(chance.choices(words, k=filler_len))}\n\n" if filler_len else ""
        return Prompt(f"Task {number}. {notes}{task}", f"The workload {name}")

    return Workload(name, salted(map(prompt, count(1), cycle(tasks)), len(tasks)), output_len, _LEAST_REQUESTS)


def from_file(path: Path) -> Workload:
    prompts = list(PromptFile(path, MAX_FILE_BYTES).read_once())
    if not prompts:
        raise ConfigError(f"{path} holds no prompts. Give a file with one on each line.")
    return Workload(path.name, salted(cycle(prompts), len(prompts)), DEFAULT_OUTPUT_LEN, len(prompts))
