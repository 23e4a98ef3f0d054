"""Turns each kind of constraint into a grammar of llguidance. It runs only in a trial, which bounds its cost."""

import json
from collections.abc import Collection
from typing import Any

from llguidance import StructTag, grammar_from

from surefoot.engine.grammar import lark
from surefoot.engine.grammar.schema import enforceable


def translate(kind: str, text: str, special_tokens: Collection[str]) -> str:
    """Raises ValueError."""
    match kind:
        case "json":
            schema = enforceable(json.loads(text))
            return schema if isinstance(schema, str) else json.dumps({"grammars": [{"json_schema": schema}]})
        case "regex":
            return grammar_from("regex", text)
        case "choice":
            # As one terminal: the parser would hold an item for each string.
            return f"start: CHOICE\nCHOICE: {' | '.join(map(lark.literal, json.loads(text)))}"
        case "structural_tag":
            return lark.rewrite(_structural_tags(json.loads(text), special_tokens), _in_lark)
        case _:
            return lark.rewrite(grammar_from("grammar", text), _in_lark)


def _in_lark(given: Any) -> str:
    schema = enforceable(given if isinstance(given, dict) else {"allOf": [given]})
    return f"%lark {{\n{schema}\n}}" if isinstance(schema, str) else f"%json {json.dumps(schema)}"


def _structural_tags(spec: dict[str, Any], special_tokens: Collection[str]) -> str:
    match spec:
        case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
            tags = [_tag(structure, triggers) for structure in structures]
        case _:
            raise ValueError("it needs the lists 'structures' and 'triggers'")
    return StructTag.to_grammar(tags, assume_special=all(tag.trigger in special_tokens for tag in tags))


def _tag(structure: object, triggers: list[object]) -> StructTag:
    match structure:
        case {"begin": str(begin), "schema": dict(schema), "end": str(end)}:
            for trigger in triggers:
                if isinstance(trigger, str) and trigger and begin.startswith(trigger):
                    return StructTag(trigger=trigger, begin=begin, grammar=schema, end=end)
            raise ValueError(f"{begin!r} begins with none of the triggers")
    raise ValueError("each structure needs the strings 'begin' and 'end' and the object 'schema'")
