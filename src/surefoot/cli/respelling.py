"""Rewrites the spellings that vLLM's parser takes into those that typer's does."""

import json
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperOption

# A flag's metavar says what more it takes. JSON takes dotted keys; these take further values that look like this.
_FURTHER_VALUES = {"N ...": r"-?\d+$", "WORD ...": r"[a-z]+$"}
_ANY_FURTHER_VALUE = r"[^-]"


class RespellingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, TyperOption) and not option.is_flag]
        metavars = {flag: option.metavar or "" for option in options for flag in option.opts}
        return super().parse_args(ctx, _respelled(args, metavars))


def _respelled(arguments: list[str], metavars: Mapping[str, str]) -> list[str]:
    """`metavars` has each flag that takes a value."""
    done: list[str] = []
    lists: dict[str, list[object]] = {}
    rest = deque(arguments)
    while rest and rest[0] != "--":
        argument = rest.popleft()
        name, equals, value = argument.partition("=")
        flag, key = name.replace("_", "-"), None
        if metavars.get(flag.partition(".")[0]) == "JSON" and "." in flag:
            flag, _, key = flag.partition(".")
        if not flag.startswith("-"):
            done.append(argument)
        elif flag == "--model" and (equals or rest):
            done.insert(0, value if equals else rest.popleft())
        elif flag not in metavars or not (equals or rest):
            done.append(flag + equals + value)
        else:
            value = value if equals else rest.popleft()
            done += [flag, value if key is None else _dotted(key.replace("-", "_"), value, lists)]
            further = _FURTHER_VALUES.get(metavars[flag], _ANY_FURTHER_VALUE)
            while metavars[flag].endswith(" ...") and rest and re.match(further, rest[0]):
                done += [flag, rest.popleft()]
    return [*done, *rest]


def _dotted(key: str, value: str, lists: dict[str, list[object]]) -> str:
    """`key+ a,b` adds to what the same spelling has put in `lists` so far."""
    if not key.endswith("+"):
        return json.dumps({key: _json_or_text(value)})
    lists.setdefault(key, []).extend(map(_json_or_text, value.split(",")))
    return json.dumps({key.removesuffix("+"): lists[key]})


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
