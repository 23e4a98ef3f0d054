"""Turns each kind of constraint into a grammar of llguidance.

llguidance follows references by recursion, so a long chain of them ends the process, and a compilation cannot be
interrupted. This file therefore also runs as a script, which tries a grammar out. It imports nothing of Surefoot's.
"""

import json
import resource
import sys
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, StructTag, grammar_from

TRIAL_SECONDS = 5  # Of the processor's time, so that a busy machine refuses no more than an idle one.
# Well below that of the thread which compiles the grammar for use.
_TRIAL_STACK_BYTES = 2 << 20
# Bounded, or a model could fill its whole reply with it.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,64}"

LIMITS = LLParserLimits(verbose_errors=False)


def translate(kind: str, text: str, special_tokens: Collection[str]) -> str:
    """Raises ValueError."""
    match kind:
        case "json":
            return LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": _WHITESPACE})
        case "regex":
            return grammar_from("regex", text)
        case "choice":
            # Its own translation would write a character above U+FFFF as a pair of surrogates.
            choices = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(text))
            return grammar_from("lark", f"start: {' | '.join(choices)}")
        case "structural_tag":
            return _structural_tags(json.loads(text), special_tokens)
        case _:
            return grammar_from("grammar", text)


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
                    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
                    return StructTag(trigger=trigger, begin=begin, grammar=options | schema, end=end)
            raise ValueError(f"{begin!r} begins with none of the triggers")
    raise ValueError("each structure needs the strings 'begin' and 'end' and the object 'schema'")


def _try_out(kind: str, text: str, special_tokens: list[str]) -> dict[str, str]:
    try:
        grammar = translate(kind, text, special_tokens)
    except ValueError as error:
        return {"error": str(error)}
    # Only to see that it ends. Its verdict would lack the tokenizer.
    LLMatcher.validate_grammar(grammar, limits=LIMITS)
    return {"grammar": grammar}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (TRIAL_SECONDS, TRIAL_SECONDS))
    threading.stack_size(_TRIAL_STACK_BYTES)
    json.dump(ThreadPoolExecutor(1).submit(_try_out, *json.load(sys.stdin)).result(), sys.stdout)
