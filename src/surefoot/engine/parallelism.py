"""vLLM's options for the kinds of parallelism that are not offered. Only the values that ask for nothing are taken."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from surefoot.errors import ConfigError


@dataclass(frozen=True)
class ParallelOption:
    feature: str
    kind: type
    one_device: object  # The value that asks for nothing.
    short_flag: str | None = None


PARALLEL_OPTIONS = {
    "pipeline_parallel_size": ParallelOption("pipeline parallelism", int, 1, "-pp"),
    "data_parallel_size": ParallelOption("data parallelism", int, 1, "-dp"),
    "enable_expert_parallel": ParallelOption("expert parallelism", bool, False, "-ep"),
    "all2all_backend": ParallelOption("expert parallelism", str, None),
}


def without_parallelism(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The other keywords. Refuses these if they ask for anything."""
    for name, option in PARALLEL_OPTIONS.items():
        value = keywords.get(name)
        if value is not None and (type(value) is not option.kind or value != option.one_device):
            remedy = "Set it to 1, or leave it out" if option.kind is int else "Leave it out"
            raise ConfigError(
                f"{name} (--{name.replace('_', '-')}) is {reprlib.repr(value)}, but {option.feature} is not offered; "
                f"only tensor_parallel_size is. {remedy}."
            )
    return {name: value for name, value in keywords.items() if name not in PARALLEL_OPTIONS}
