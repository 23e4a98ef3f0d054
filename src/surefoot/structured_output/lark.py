"""Rewrites a Lark grammar: its JSON schemas, and its right recursion. llguidance reports any errors in it."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

# For one cycle of rules. Each of them that is also used in another way gets a copy of the whole cycle.
MAX_COPIED_RULES = 256

_COMMENT = r"(?:\#|//)[^\n]*+"
_TOKEN = re.compile(
    rf"""\n(?:\s|{_COMMENT})*+ | [^\S\n]+ | {_COMMENT}
    | "(?:\\.|[^"\\])*+"i? | /(?:\\.|[^/\\])++/[imslux]* | <[^<>\s]+> | \{{[\d\s,]*\}}
    | %(?:json|regex|llguidance)\s* | %lark\s*\{{ | -> | :: | [%@]?[\w-]+ | .""",
    re.VERBOSE | re.DOTALL,
)
_RULE_NAME = re.compile(r"_?[a-z][\w-]*")
_NESTING = {"(": 1, "[": 1, ")": -1, "]": -1}

# What comes before each rule that an expression can end with. Under None, the expression's other ways to end.
_Endings = dict[str | None, str]


def rewrite(text: str, write_schema: Callable[[Any], str]) -> str:
    """`write_schema` gives what replaces a `%json`."""
    return _rewrite(_tokens(text, write_schema), nested=False)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _tokens(text: str, write_schema: Callable[[Any], str]) -> Iterator[str]:
    """A line break that ends a statement is followed by an empty token."""
    start = 0
    while found := _TOKEN.match(text, start):
        token, end = found[0], found.end()
        if token.rstrip() in ("%json", "%regex", "%llguidance"):
            value, end = json.JSONDecoder().raw_decode(text, end)
            token = text[start:end]
            if token.startswith("%json"):
                # With as many lines, for the positions in errors.
                token = write_schema(value).replace("{", "{" + "\n" * token.count("\n"), 1)
        yield token
        if token[0] == "\n" and not text.startswith("|", end):
            yield ""
        start = end


def _rewrite(tokens: Iterator[str], nested: bool) -> str:
    statements: list[list[str]] = [[]]
    for token in tokens:
        if nested and token == "}":
            break
        if not token:
            statements.append([])
        elif re.fullmatch(r"%lark\s*\{", token):
            statements[-1].append(f"{token}{_rewrite(tokens, nested=True)}\n}}")
        else:
            statements[-1].append(token)
    return "".join(_without_right_recursion(statements))


def _without_right_recursion(statements: list[list[str]]) -> list[str]:
    """An Earley parser's work for a token grows with the depth of right recursion, but not with that of left recursion.

    Rules that end with each other are states of an automaton. `a-to--b` is the rule for all that leads from a to b.
    """
    texts = ["".join(statement) for statement in statements]
    words = [[token for token in statement if not re.match(r"\s|#|//", token)] for statement in statements]
    places, bodies = {}, {}
    for place, statement in enumerate(words):
        match statement[1:] if statement[:1] in (["?"], ["!"]) else statement:
            case [name, ":", *body] if _RULE_NAME.fullmatch(name) and not {"->", "::", "&", "%if"} & set(body):
                places[name], bodies[name] = place, body
    cycles = _cycles({name: _endings(body, bodies).keys() - {None} for name, body in bodies.items()})
    uses = Counter(word for statement in words for word in statement)
    for cycle in cycles:
        members = set(cycle)
        endings = {name: _endings(bodies[name], members) for name in cycle}
        steps: dict[str | None, list[tuple[str, str]]] = defaultdict(list)
        for before, ways in endings.items():
            for last, text in ways.items():
                steps[last].append((before, text))
        inside = Counter(word for name in cycle for word in bodies[name])
        in_steps = {word for ways in endings.values() for text in ways.values() for word in text.split()}
        entries = [name for name in cycle if name == "start" or uses[name] > inside[name] + 1 or name in in_steps]
        if not steps[None] or len(entries) * len(cycle) > MAX_COPIED_RULES:
            continue
        for entry in entries:
            after = {name: [f"{entry}-to--{before} ( {text} )" for before, text in steps[name]] for name in steps}
            after[entry].append('""')
            ends = " | ".join(after.pop(None))
            texts[places[entry]] = f"{entry}: {ends}" + "\n" * texts[places[entry]].count("\n")
            texts += (f"\n{entry}-to--{name}: {' | '.join(ways)}" for name, ways in after.items())
    return texts


def _endings(words: list[str], rules: Collection[str]) -> _Endings:
    ways: dict[str | None, list[str]] = defaultdict(list)
    for sequence in _alternatives(words):
        optional = sequence[-1:] == ["?"]
        start = _start_of_last(atoms := sequence[:-1] if optional else sequence)
        head, last = atoms[:start], atoms[start:]
        inner: _Endings = {}
        if last and head[-1:] != ["~"]:
            inner = _endings(last[1:-1], rules) if len(last) > 1 else {last[0]: '""'} if last[0] in rules else {}
        if inner.keys() <= {None}:
            ways[None].append(" ".join(sequence) or '""')
            continue
        if optional or last[-1] == "]":
            inner[None] = f'"" | {inner[None]}' if None in inner else '""'
        for name, text in inner.items():
            ways[name].append(f"{' '.join(head)} ( {text} )")
    return {name: " | ".join(texts) for name, texts in ways.items()}


def _alternatives(words: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for word in words:
        depth += _NESTING.get(word, 0)
        if word == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(word)
    return alternatives


def _start_of_last(words: list[str]) -> int:
    depth = 0
    for index in reversed(range(len(words))):
        depth += _NESTING.get(words[index], 0)
        if not depth:
            return index
    return len(words)


def _cycles(edges: Mapping[str, Collection[Any]]) -> Iterator[list[str]]:
    """The strongly connected components that have an edge, by Kosaraju's algorithm."""
    sources = defaultdict(list)
    for name, targets in edges.items():
        for target in targets:
            sources[target].append(name)
    visited: set[str] = set()
    finished = [each for name in edges for each in _postorder(name, edges, visited)]
    visited.clear()
    for name in reversed(finished):
        if (component := sorted(_postorder(name, sources, visited))) and (len(component) > 1 or name in edges[name]):
            yield component


def _postorder(start: str, edges: Mapping[str, Collection[str]], visited: set[str]) -> Iterator[str]:
    stack = [(start, False)]
    while stack:
        name, is_finished = stack.pop()
        if is_finished:
            yield name
        elif name not in visited:
            visited.add(name)
            stack += [(name, True), *((target, False) for target in edges[name])]
