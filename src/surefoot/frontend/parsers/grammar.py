"""Grammars, in llguidance's Lark, that hold a reply to its family's markup and its calls to their schemas."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from surefoot.errors import RequestError, one_line
from surefoot.frontend.parsers.base import ANY_NAME, NUMBER, Function, Schema, ToolParser
from surefoot.frontend.parsers.reader import any_of
from surefoot.frontend.parsers.reasoning import ReasoningParser, Start
from surefoot.frontend.parsers.values import Inexpressible, Variant
from surefoot.sampling_params import MAX_GRAMMAR_CHARACTERS, RELAXED, GrammarSource
from surefoot.structured_output.lark import literal

if TYPE_CHECKING:
    from surefoot.tokenizer.tokenizer import Tokenizer

# What a grammar allows beside whole calls: text around them, JSON in their place, or nothing.
Beside = Literal["text", "json", "nothing"]

# Rules that are alike are kept once, but each parameter that refers to a large schema costs the work of writing it.
_MOST_CHARACTERS = 16 * MAX_GRAMMAR_CHARACTERS
# The lexer takes the longest match and never backs up. So markup is cut into lexemes of which none continues another,
# and those of JSON are cut as a schema's are.
_LEXEME = re.compile(rf'"[^"\s=<>{ANY_NAME}{NUMBER}]+"|[:,] |\w+|.', re.DOTALL)
_TOKEN_SHAPES = (r"<[^<>\s]+>", r"\[[A-Z_/]+\]", r"\uff5c\w+\uff5c")


def special_tokens(markup: Iterable[str], tokenizer: "Tokenizer") -> dict[str, int]:
    """Those within the markup, with their ids."""
    found = {name for text in markup for shape in _TOKEN_SHAPES for name in re.findall(shape, text)}
    ids = {name: tokenizer.token_id(name) for name in sorted(found)}
    return {name: token for name, token in ids.items() if token is not None and token in tokenizer.special_ids}


class Grammar:
    """Collects rules. Each method returns an expression that may refer to them."""

    def __init__(self, special: dict[str, int]) -> None:
        """A grammar matches a special token only by its id."""
        self._special = special
        self._split = re.compile(f"({any_of(tuple(special)).pattern})").split
        self._rules: dict[str, str] = {}
        self._characters = 0
        self._any_name = '""'

    def written(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._rules.items())])

    def rule(self, body: str) -> str:
        return self._named(body, "r")

    def markup(self, text: str) -> str:
        placeholders = {NUMBER: "/[0-9]{1,6}/", ANY_NAME: self._any_name}
        words: list[str] = []
        for index, part in enumerate(self._split(text)):
            lexemes = (placeholders.get(lexeme) or literal(lexeme) for lexeme in _LEXEME.findall(part))
            words += [f"<[{self._special[part]}]>"] if index % 2 else lexemes
        return " ".join(words) or '""'

    def ending_in(self, terminal: str, markup: str) -> str:
        """One lexeme has both, so that it ends where the markup does."""
        text = self._split(markup)[0]
        name = self._terminal(f"({terminal}) {literal(text)}" if text else terminal)
        return name if text == markup else f"{name} {self.markup(markup[len(text) :])}"

    def any_text(self) -> str:
        return self._terminal("/(?s:.*)/")

    def without(self, markers: Iterable[str]) -> str:
        """A terminal. A model may spell a special token's name in pieces, which is the same to a parser."""
        anything = self.any_text()
        return self._terminal(f"{anything} & ~({anything} ({' | '.join(map(literal, markers))}) {anything})")

    def unescaped(self, variant: Variant, closer: str) -> str:
        """A terminal for a string that is written as it is. It must have an `enum`, or be free text."""
        if "enum" in variant.schema:
            return " | ".join(map(literal, variant.schema["enum"]))
        shortest = variant.schema.get("minLength")
        return self.without([closer]) + (f" & /(?s:.{{{shortest},}})/" if shortest else "")

    def other_keys(self, listed: Collection[str], pattern: str = "[A-Za-z_][A-Za-z0-9_-]{0,127}") -> str:
        return f"/{pattern}/" + (f" & ~({' | '.join(map(literal, listed))})" if listed else "")

    def separated(self, members: Iterable[tuple[str, bool]], other: str | None, separator: str) -> str:
        """The members in their order, each with whether it is required, and then any number of `other`."""
        some, may_be_empty = None, True  # The rule for one or more of the members so far.
        for one, is_required in members:
            variants: list[str] = [f"{some} {literal(separator)} {one}", *[some] * (not is_required)] if some else []
            some = self.rule(" | ".join(variants + [one] * may_be_empty))
            may_be_empty &= not is_required
        if other:
            first = " | ".join(filter(None, [some, other * may_be_empty]))
            some = self.rule(f"({first}) ({literal(separator)} {other})*")
        return f"{some}{'?' * may_be_empty}" if some else ""

    def json(self, schema: Schema, is_strict: bool = True, compact: bool = False) -> str:
        """Spaced as templates write earlier calls. With free spacing, a weak model could fill its reply with blanks."""
        space = "" if compact else " "
        options = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
        marked = {**schema, "x-guidance": options, **({} if is_strict else {RELAXED: True})}
        return self.rule(f"%json {json.dumps(marked, ensure_ascii=False, separators=(',', ':'))}")

    def constraint(self, source: GrammarSource, field: str) -> str:
        """What a request asked for, as a part of this grammar."""
        from llguidance import grammar_from, regex_to_lark

        from surefoot.structured_output.compiler import structural_tags

        match source.kind:
            case "json":
                return self.rule(f"%json {source.text}")
            case "choice":
                return self._terminal(" | ".join(map(literal, json.loads(source.text))))
            case "regex":
                return self._terminal(f"/{regex_to_lark(source.text)}/")
        try:
            if source.kind == "structural_tag":
                return self.rule(f"%lark {{\n{structural_tags(json.loads(source.text), ())}\n}}")
            return self.rule(f"%lark {{\n{grammar_from('grammar', source.text)}\n}}")
        except ValueError as error:
            raise RequestError(f"{field} cannot be used: {one_line(error)}. Correct it.", field) from None

    def reasoning(self, parser: ReasoningParser, start: Start) -> str:
        """Up to the content or the calls."""
        rest = f"{self.ending_in(self.without(parser.closers), parser.closer)} {self.markup(parser.bridge)}"
        return rest if start == "certain" else f"({self.markup(parser.opener)} {rest})?"

    def content(self, parser: ReasoningParser | None, rule: str) -> str:
        if parser is None:
            return rule
        return f"{self.markup(parser.content_opener)} {rule} ({self.markup(parser.content_closer)})?"

    def calls(self, parser: ToolParser, functions: Sequence[Function], several: bool) -> str:
        """Nothing but one or more calls."""
        self._any_name = self.rule(" | ".join(self.markup(function.name) for function in functions))
        run = self.rule(f"{self.markup(parser.opener)} {self._after_opener(parser, functions, several)}")
        more = f"({self.markup(parser.joiner)} {run})*" * (several and parser.separator is None)
        return f"{self.markup(parser.lead)} {run} {more} ({self.markup(parser.trail)})?"

    def calls_within_text(
        self, parser: ToolParser, functions: Sequence[Function], several: bool, other_markup: Iterable[str]
    ) -> str:
        """`other_markup` may stand in the text."""
        rest = self._after_opener(parser, functions, several, is_optional=True)
        if parser.opener:
            text = self.without(parser.openers)
        else:  # Calls come first or not at all, and the lexer must tell which from two characters.
            starts = sorted({literal(each[:2]) for each in parser.beginnings(function.name for function in functions)})
            text = self._terminal(rf"/(?s:.*)/ & ~(/\s*/ ({' | '.join(starts)}) /(?s:.*)/)")
        # Text has no special tokens, so markup that has some is listed.
        marked = [
            self.ending_in(text, each) for each in other_markup if each != parser.opener and self._split(each)[1:]
        ]
        before = f"({' | '.join(marked)})*" if marked else ""
        if not parser.opener:
            return f"{rest} | {before} {text}"
        run = f"({self.ending_in(text, parser.opener)} {rest} {before})"
        return f"{before} {run}{'*' if several else '?'} {text}"

    def _after_opener(
        self, parser: ToolParser, functions: Sequence[Function], several: bool, is_optional: bool = False
    ) -> str:
        def arguments(function: Function) -> str:
            try:
                return parser.arguments_rule(self, function)
            except Inexpressible:
                if function.strict or not is_optional:
                    raise
                return parser.arguments_rule(self, function._replace(parameters={"additionalProperties": True}))

        heads = (f"{self.markup(parser.head_of(each.name))} {arguments(each)}" for each in functions)
        call = self.rule(f"({' | '.join(heads)}) {self.markup(parser.tail)}")
        more = f"({self.markup(parser.separator)} {call})*" if several and parser.separator is not None else ""
        return self.rule(f"{self.markup(parser.bracket)} {call} {more} {self.markup(parser.closer)}")

    def _terminal(self, body: str) -> str:
        return self._named(body, "T")

    def _named(self, body: str, prefix: str) -> str:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise RequestError(
                f"The schemas come to more than {_MOST_CHARACTERS:,} characters, with each reference written out. "
                "Shorten them.",
                "tools",
            )
        return self._rules.setdefault(body, f"{prefix}{len(self._rules)}")
