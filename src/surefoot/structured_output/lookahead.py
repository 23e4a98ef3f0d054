"""Rewrites the lookaheads at the start of a pattern, which llguidance lacks, as patterns that must match too.

zod writes them for an email address, pydantic for a decimal, and people for a password.
"""

import re

_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]"
_TOKEN = re.compile(rf"\\.|{_CLASS}|.", re.DOTALL)
_ATOM = rf"(?:\\[^a-zA-Z\d]|\\[dDwWsSnrt]|{_CLASS}|[^\\.^$|?*+()\[\]{{}}&~])"  # It matches one character.
_REST = r"[\s\S]*"


def without_lookaheads(pattern: str) -> list[str] | None:
    """A string that matches all of these matches `pattern`. None unless it starts with lookaheads of known forms."""
    if not pattern.startswith(("^(?=", "^(?!")):
        return None
    patterns, start, depth = [], 1, 0
    for token in _TOKEN.finditer(pattern, 1):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0 and token[0] == "|":  # The lookaheads would hold for the first alternative alone.
            return None
        if depth == 0 and token[0] == ")" and pattern.startswith(("(?=", "(?!"), start):
            ahead = pattern[start + 3 : token.start()].removeprefix("^")
            if (matching := f"^(?:{ahead})" if pattern[start + 2] == "=" else _not_starting_with(ahead)) is None:
                return None
            patterns.append(matching)
            start = token.end()
    return None if pattern.startswith(("?", "*", "+", "{"), start) else [*patterns, f"^{pattern[start:]}"]


def _not_starting_with(ahead: str) -> str | None:
    if found := re.fullmatch(rf"({_ATOM})\*\$", ahead):
        return _other_than(found[1])
    if found := re.fullmatch(rf"\.\*({_ATOM})(\1)?(?:\.\*)?", ahead):
        atom, other = found[1], _other_than(found[1])
        return f"^(?:{atom}?{other})*{atom}?$" if found[2] else f"^{other}*$"
    if found := re.fullmatch(rf"({_ATOM}+)(\$)?", ahead):
        *atoms, last = re.findall(_ATOM, found[1])
        ways = f"|{_other_than(last)}{_REST}" + (rf"|{last}[\s\S]+" if found[2] else "")
        for atom in reversed(atoms):
            ways = f"|{_other_than(atom)}{_REST}|{atom}(?:{ways})"
        return f"^(?:{ways})$"
    return None


def _other_than(atom: str) -> str:
    return f"[^{atom}]"  # Rust's classes may be nested.
