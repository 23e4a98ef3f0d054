"""Grammars, in llguidance's Lark, that hold a model to valid tool calls.

The calls have Hermes's form whatever the model's own is, since only JSON can be held to any schema.
"""

import json
from collections.abc import Mapping
from typing import Any

from surefoot.frontend.parsers.calls import CLOSER, OPENER
from surefoot.server.openai.requests import Function, ToolUse
from surefoot.server.wire import Json
from surefoot.tokenizer.tokenizer import Tokenizer

# As chat templates write earlier calls. With free spacing, a weak model could fill its reply with blanks.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# With any other keyword, a schema may allow arguments that its `properties` do not list.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


class CallGrammars:
    def __init__(self, tokenizer: Tokenizer, use: ToolUse, several: bool) -> None:
        self._tokenizer = tokenizer
        self._functions = use.functions
        self._several = several

    def calls_only(self) -> str:
        return self._with_rules("start: calls")

    def calls_or_json(self, schema: Mapping[str, Any]) -> str:
        return self._with_rules(f"start: calls | answer\nanswer: {_json_rule(schema)}")

    def calls_within_text(self) -> str:
        if self._tokenizer.is_special(OPENER):
            opening = f"opening: TEXT {self._marker(OPENER)}"
        else:
            opening = f"opening[lazy]: ANY {self._marker(OPENER)}"
        # Without the exclusion, a model could spell the opener in pieces and go on freely.
        text = f"ANY: /(?s:.*)/\nTEXT: ANY & ~/(?s:.*{OPENER}.*)/"
        return self._with_rules(f"start: (opening rest_of_call){'*' if self._several else '?'} TEXT\n{opening}\n{text}")

    def _with_rules(self, start: str) -> str:
        names = " | ".join(f"tool_{index}" for index in range(len(self._functions)))
        rules = [
            start,
            'calls: call ("\\n" call)*' if self._several else "calls: call",
            f"call: {self._marker(OPENER)} rest_of_call",
            f'rest_of_call: ({names}) "}}\\n" {self._marker(CLOSER)}',
        ]
        for index, function in enumerate(self._functions):
            head = _literal(f'\n{{"name": "{function.name}", "arguments": ')
            rules.append(f"tool_{index}: {head} {_json_rule(_arguments_schema(function))}")
        return "\n".join(rules)

    def _marker(self, text: str) -> str:
        """A grammar matches a special token only by its id."""
        return f"<[{self._tokenizer.token_id(text)}]>" if self._tokenizer.is_special(text) else _literal(text)


def _arguments_schema(function: Function) -> Json:
    """JSON Schema allows unlisted properties by default, but no function takes arguments that a model made up."""
    schema = (function.parameters or {"properties": {}}) | {"type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema


def _json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, **_SPACING}, ensure_ascii=False, separators=(',', ':'))}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
