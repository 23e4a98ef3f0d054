"""Rewrites the spellings that vLLM's parser takes into those that typer's does."""

import json
import re
from collections import deque
from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand, TyperOption

_JSON_FLAGS = ("--compilation-config", "-cc", "--speculative-config")
# Flags that take several values in a row, and what a further value looks like.
_LIST_FLAGS = {
    "--cudagraph-capture-sizes": r"-?\d+$",
    "--served-model-name": r"[^-]",
    "--max-concurrency": r"-?\d+$",
    "--workload": r"[a-z]+$",
}


class RespellingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, TyperOption) and not option.is_flag]
        return super().parse_args(ctx, _respelled(args, {flag for option in options for flag in option.opts}))


def _respelled(arguments: list[str], flags_with_values: Collection[str]) -> list[str]:
    done: list[str] = []
    rest = deque(arguments)
    while rest and rest[0] != "--":
        argument = rest.popleft()
        name, equals, value = argument.partition("=")
        flag, key = name.replace("_", "-"), None
        if flag.partition(".")[0] in _JSON_FLAGS and "." in flag:
            flag, _, key = flag.partition(".")
        if not flag.startswith("-"):
            done.append(argument)
        elif flag not in flags_with_values or not (equals or rest):
            done.append(flag + equals + value)
        else:
            value = value if equals else rest.popleft()
            done += [flag, value if key is None else json.dumps({key.replace("-", "_"): _json_or_text(value)})]
            while flag in _LIST_FLAGS and rest and re.match(_LIST_FLAGS[flag], rest[0]):
                done += [flag, rest.popleft()]
    return [*done, *rest]


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
