"""What the masks allow, and what a grammar may cost. No model runs here."""

import datetime
import enum
import itertools
import json
import random
import re
import threading
import time
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator, FormatChecker

from surefoot import RequestError, StructuredOutputsParams
from surefoot.sampling_params import MAX_GRAMMAR_CHARACTERS, grammar_source
from surefoot.structured_output import compiler as compiling
from surefoot.structured_output.compiler import GrammarCompiler
from surefoot.structured_output.grammar import Grammar, MaskThreads
from surefoot.structured_output.lark import MAX_COPIED_RULES, rewrite
from surefoot.structured_output.lookahead import without_lookaheads
from surefoot.structured_output.matcher import GrammarMatcher
from surefoot.structured_output.trial import MAX_GRAMMAR_BYTES, TRIAL_SECONDS
from surefoot.tokenizer.tokenizer import Tokenizer

EOS, VOCAB = 1, 320
ALL = np.full(VOCAB // 32, -1, np.int32)
BIG = 1234567890123456789


class Masks:
    def __init__(self, tokenizer):
        self.compiler = GrammarCompiler(tokenizer, VOCAB, frozenset({EOS}))
        self.spellings = [tokenizer.token_bytes(token) for token in range(VOCAB)]
        self.ids = {spelling: token for token, spelling in enumerate(self.spellings)}
        self.encode = lambda text: tokenizer.encode(text, False)

    def compile(self, salt=None, **constraint):
        return self.compiler.compile(grammar_source(StructuredOutputsParams(**constraint)), salt)

    def allowed(self, matcher, tokens):
        (mask,) = matcher.masks(matcher.followed, tokens, ())
        assert matcher.failure is None
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def takes(self, grammar, text):
        matcher, rest, tokens = GrammarMatcher(grammar, ALL, None), text.encode(), []
        while rest:
            allowed = self.allowed(matcher, tokens)
            tokens = [token for size in (2, 1) if (token := self.ids.get(rest[:size])) in allowed][:1]
            if not tokens:
                return False
            rest = rest[len(self.spellings[tokens[0]]) :]
        return EOS in self.allowed(matcher, tokens)

    def walk(self, grammar, generator, wishes):
        """A reply that follows one wish after another as far as the masks let it. None if it grows too long."""
        matcher, text, tokens, wish = GrammarMatcher(grammar, ALL, None), b"", [], b""
        for _ in range(250):
            allowed = self.allowed(matcher, tokens)
            assert allowed, text
            if self.ids.get(wish[:1]) not in allowed:
                if EOS in allowed and (len(allowed) == 1 or generator.random() < 0.7):
                    return text.decode()
                possible = [each for each in wishes if self.ids[each[:1]] in allowed]
                others = [token for token in allowed if token != EOS and self.spellings[token].strip()] or allowed
                is_wished = possible and generator.random() < 0.9
                wish = generator.choice(possible) if is_wished else b""
            tokens = [self.ids[wish[:1]] if wish else generator.choice(others)]
            text, wish = text + self.spellings[tokens[0]], wish[1:]
        return None


@pytest.fixture(scope="module")
def masks(tiny):
    return Masks(Tokenizer.open(str(tiny)))


def holding(schema, **more):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], **more}


WAYS_IN = {
    "json": lambda schema: {"json": schema},
    "string": lambda schema: {"json": json.dumps(schema)},
    "lark": lambda schema: {"grammar": f'# %json "\nstart: "" %json {json.dumps(schema, indent=1)} // %json'},
    "nested lark": lambda schema: {"grammar": f"start: %lark {{\nstart: %json {json.dumps(schema)}\n}}"},
}

NUMBERS = [
    *(0, 1, -1, 7, 0.5, -0.5, 0.25, 1.5, -1.5, 0.1 + 0.2, 0.9999999999999999, 123456.78901234567, 3e-25, 1.602e-19),
    *(2**53 - 1, 2**53, 2**53 + 1, -(2**53) - 1, BIG, -BIG, 2**60, 2**63 - 1, -(2**63), 2**64 - 1, 10**30 + 1, 1e23),
]
KEYS = ["a", "b", "a\n", "é"]
WISHES = [
    *('"', '"', "}", "}", "]", ",", ",", ":", "null", "{", "[", '"z"', '"ab"', *map(json.dumps, KEYS)),
    *(r'"\u0061"', r'"\u0062"', r'"a\u000a"', '"2023-02-29', '"2024-02-29', '"0000-01-01', "T10:10:60Z", "9" * 20),
    *(str(number + step) for number in NUMBERS for step in (-1, 0, 1)),
]


def random_schema(generator, depth=2):
    def some(**choices):
        return {key: generator.choice(values) for key, values in choices.items() if generator.random() < 0.35}

    def children(count):
        return [random_schema(generator, depth - 1) for _ in range(count)]

    keys = generator.sample(KEYS, 2)
    match generator.randrange(8 if depth else 3):
        case 0:
            bounds = dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), NUMBERS)
            steps = some(multipleOf=[2, 3, 0.5, 0.01, 1e-9, 2**31]) if generator.random() < 0.4 else {}
            return {"type": generator.choice(["integer", "number"])} | some(**bounds) | steps
        case 1:
            number = generator.choice(NUMBERS)
            values = generator.sample([number, generator.choice(NUMBERS), [number], {"a": number}, "\x1b", None], 3)
            return generator.choice([{"enum": values}, {"const": values[0]}]) | some(type=[["integer", "null"]])
        case 2:
            choices = some(format=["date", "date-time", "time"], pattern=["^a+$", "2"], minLength=[2], maxLength=[30])
            return {"type": "string"} | choices
        case 3:
            items, first = children(2)
            more = some(minItems=[1, 2], maxItems=[0, 1, 3], prefixItems=[[first]], additionalItems=[False])
            return {"type": "array", "items": items} | more
        case 4 | 5:
            listed = {"properties": dict(zip(keys, children(2), strict=True))} if generator.random() < 0.8 else {}
            counts = some(minProperties=[1, 2, 3], maxProperties=[1, 3]) if generator.random() < 0.5 else {}
            free = some(additionalProperties=[False, *children(1)], patternProperties=[{"^a": children(1)[0]}])
            return {"type": "object"} | listed | some(required=[keys, keys[:1]]) | counts | free
        case 6:
            return {generator.choice(["anyOf", "anyOf", "oneOf", "allOf"]): children(2)}
        case _:
            return {"$ref": "#/$defs/shared"}


FORMATS = FormatChecker([])
FORMATS.checks("date", ValueError)(lambda value: not isinstance(value, str) or datetime.date.fromisoformat(value))
FORMATS.checks("time", ValueError)(lambda value: not isinstance(value, str) or datetime.time.fromisoformat(value[:8]))
FORMATS.checks("date-time", ValueError)(
    lambda value: not isinstance(value, str) or datetime.datetime.fromisoformat(value[:19])
)


def exactly(text):
    """Decimals as they are written."""

    def parse(digits):
        number = Fraction(re.sub(r"([eE][+-]?\d\d)\d+", r"\1", digits))
        return int(number) if number.denominator == 1 else number

    return json.loads(text, parse_float=parse)


def test_any_reply_that_the_masks_allow_fits_its_schema(masks):
    replies, wishes = 0, [wish.encode() for wish in WISHES]
    for seed in range(250):
        generator = random.Random(seed)
        schema = random_schema(generator) | {"$defs": {"shared": holding(random_schema(generator, 0))}}
        try:
            grammar = masks.compile(**generator.choice(list(WAYS_IN.values()))(schema))
        except RequestError:
            continue
        validator = Draft202012Validator(exactly(json.dumps(schema)), format_checker=FORMATS)
        for text in filter(None, (masks.walk(grammar, generator, wishes) for _ in range(12))):
            assert validator.is_valid(exactly(text)), (seed, schema, text)
            replies += 1
    assert replies > 1500


ID = {"type": "integer", "enum": [BIG, 5]}
TREE = {
    "type": "object",
    "properties": {"name": {"$ref": "#/$defs/name"}, "id": ID, "parts": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["id"],
    "$defs": {"name": {"type": "string"}},
}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
SAFE = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}
ZOD_TIME = r"^(?:\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01]))T(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?Z$"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": [BIG]}, [BIG], [1234567890123456768]),
        ({"oneOf": [{"const": BIG}, {"type": "null"}]}, [BIG, None], [1234567890123456768]),
        ({"minimum": BIG, "maximum": BIG}, [BIG], [1234567890123456768]),
        ({"const": {"a": [10**30 + 1, "é"]}}, [{"a": [10**30 + 1, "é"]}], [{"a": [10**30, "é"]}]),
        ({"const": 0.9999999999999999}, [0.9999999999999999], [1]),
        ({"type": "string", "enum": [BIG, "x"]}, ["x"], [BIG]),
        (holding({"anyOf": [ID, {"type": "null"}]}), [{"a": BIG}, {"a": 5}, {"a": None}], [{}, {"a": BIG - 21}]),
        (TREE, [{"id": 5}, {"name": "n", "id": BIG, "parts": [{"id": 5}, {"id": BIG}]}], [{"name": 1, "id": 5}]),
        (holding({"const": "\x1b"}), [{"a": "\x1b"}], [{"a": ""}]),
        (INT64, [0, -5, BIG, 2**63 - 1], [2**63, -(2**63) - 1]),
        (SAFE, [1 - 2**53, 2**53 - 1], [2**53, -(2**53)]),
        ({"type": "integer", "minimum": BIG - 1000, "maximum": BIG}, [BIG - 500], [BIG - 1001, BIG + 1]),
        ({"type": "integer", "exclusiveMinimum": 2**53}, [2**53 + 2], [2**53]),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [-1.5, 10**18], []),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.1, 0.5], [0]),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, [-0.1], [0, "-0"]),
        ({"minimum": 1, "allOf": [{"type": "integer"}], "exclusiveMinimum": True}, [2], [1]),
        ({"type": "array", "prefixItems": [{"const": 1}], "additionalItems": False}, [[1]], [[2]]),
        ({"type": "string", "format": "date"}, ["2024-02-29", "2000-02-29", "2023-02-28"], ["2023-02-29"]),
        ({"format": "date-time", "pattern": ZOD_TIME}, ["2024-02-29T23:59:59Z"], ["1900-02-29T00:00:00Z"]),
        ({"type": "string", "format": "hostname"}, ["a." * 126 + "a"], ["a." * 127 + "a"]),
        (holding({}, minProperties=2), [{"a": 1, "b": 1}], [{"a": 1}]),
    ],
)
@pytest.mark.parametrize("way", ["json", "lark"])
def test_values_that_llguidance_would_get_wrong(masks, way, schema, good, bad):
    grammar = masks.compile(**WAYS_IN[way](schema))
    texts = [value if value == "-0" else json.dumps(value, ensure_ascii=False) for value in good + bad]
    assert [masks.takes(grammar, text) for text in texts] == [True] * len(good) + [False] * len(bad)


class Size(enum.Enum):
    small = "s"
    large = "l"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: Size = Size.small


class Fork(pydantic.BaseModel):
    kind: Literal["fork"] = "fork"
    part: Annotated["Fork | Leaf", pydantic.Field(discriminator="kind")]


def by_pydantic(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def needing(*names, **more):
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": [*names], **more}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}}


def matching(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


UUID = "00000000-0000-{}000-8000-000000000000".format
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
BOTH = {"city": "a", "zip": "b"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record({"type": "string"}), [{"fig": True, "pear": False}, {}], [{"fig": 7}]),
        (record(matching("^f")), [{"fig": True}], [{"pear": True}, {"fig": 7}]),
        (record({"minLength": 2, "maxLength": 3}), [{"fig": True}], [{"f": True}, {"pear": True}]),
        (by_pydantic(dict[Size, int]), [{"s": 1, "l": 2}, {"l": 2}], [{"m": 1}, {"s": "1"}]),
        ({"oneOf": [needing("city"), needing("zip")]}, [{"city": "a"}, {"zip": "b"}], [{}, BOTH, {"zip": 1}]),
        (
            needing("city", "zip", required=[], oneOf=[{"required": ["city"]}, {"required": ["zip"]}]),
            [{"city": "a"}, {"zip": "b"}],
            [{}, BOTH, {"city": 1}],
        ),
        ({"oneOf": [{"const": number, "title": "a"} for number in range(2000)]}, [0, 1999], [2000]),
        (
            by_pydantic(Fork),
            [{"kind": "fork", "part": {"kind": "fork", "part": {"kind": "leaf", "size": "l"}}}],
            [{"kind": "fork", "part": {}}, {"kind": "fork", "part": {"kind": "fork"}}],
        ),
        (by_pydantic(tuple[Path, pydantic.SecretStr]), [["a b", "c"]], [[1, "c"]]),
        (by_pydantic(pydantic.UUID4), [UUID(4)], [UUID(1), "a"]),
        (matching(ZOD_EMAIL, format="email"), ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a"]),
        (matching(ZOD_DURATION, format="duration"), ["P1W", "PT5M"], ["P", "P1W2D"]),
        (matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.5", ".5"], ["", "-.", "a"]),  # pydantic's Decimal
        (matching(r"^(?=.*[A-Z])(?=.*\d).{3,}$"), ["1aB"], ["1ab", "aaB", "1B"]),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a"], [1]),
        ({"type": "string", "maxLength": 2.0}, ["ab"], ["abc"]),
        ({"type": "array", "items": {"maxLength": 2**31 - 1}, "maxItems": 2**31 - 1}, [["ab", "c"]], ["a"]),
        ({"not": {"type": "null"}}, [1, "a"], [None]),
        (needing("city") | {"not": {"required": ["zip"]}}, [{"city": "a"}], [BOTH]),
        (needing("city", unevaluatedProperties=False), [{"city": "a"}], [BOTH]),
        ({"type": "array", "uniqueItems": False, "items": None, "maxItems": None}, [[1, 1]], [1]),
        (holding({"required": True}) | {"$schema": "https://json-schema.org/draft-07/schema"}, [{"a": 1}], [{}]),
    ],
)
def test_schemas_as_libraries_write_them(masks, schema, good, bad):
    grammar = masks.compile(json=schema)
    assert [masks.takes(grammar, json.dumps(value)) for value in good + bad] == [True] * len(good) + [False] * len(bad)


def test_no_reply_fits_two_branches_of_a_one_of(masks):
    values = [{"const": 1}, {"enum": [1, "x"]}, {"const": "x"}, {"type": "string"}, {"type": "integer"}, {}, False]
    objects = [
        {key: value for key, value in zip("abc", each, strict=True) if value is not None}
        for each in itertools.product([None, 1, "x"], repeat=3)
    ]

    def branch(generator):
        parts = {
            "type": generator.choice(["object", ["object", "null"]]),
            "properties": {key: generator.choice(values) for key in "abc" if generator.random() < 0.6},
            "required": generator.sample("abc", generator.randint(1, 2)),
            "additionalProperties": generator.choice([False, {"type": "string"}]),
        }
        return {key: part for key, part in parts.items() if generator.random() < 0.7}

    taken = 0
    for seed in range(40):
        generator = random.Random(seed)
        inner = generator.choice([branch(generator), {"oneOf": [branch(generator), branch(generator)]}])
        schema = {"oneOf": [branch(generator), {"$ref": "#/$defs/x"}], "$defs": {"x": inner}}
        try:
            grammar = masks.compile(json=schema)
        except RequestError:
            continue
        for value in [None, 1, *objects]:
            if masks.takes(grammar, json.dumps(value, separators=",:")):
                assert Draft202012Validator(schema).is_valid(value), (schema, value)
                taken += 1
    assert taken > 60


@pytest.mark.parametrize(
    "ahead", ["(?!a)", "(?!ab$)", "(?![^a]b)", "(?!a*$)", "(?!.*a)", r"(?!.*\.\.)", r"(?!\w)", "(?=a|b$)(?!.*bb.*)"]
)
def test_a_lookahead_keeps_its_meaning(masks, ahead):
    grammar = masks.compile(json=matching(pattern := f"^{ahead}[ab.]*$"))
    for text in ("".join(each) for size in range(4) for each in itertools.product("ab.", repeat=size)):
        assert masks.takes(grammar, f'"{text}"') == bool(re.search(pattern, text)), text
    assert without_lookaheads(f"^{ahead}a|b") is without_lookaheads(f"^{ahead}?a") is None


@pytest.mark.parametrize(
    ("part", "keyword", "good", "bad"),
    [
        (matching("a(?!b)", maxLength=2), "pattern", "ab", "abc"),
        ({"type": "array", "uniqueItems": True, "maxItems": 2}, "uniqueItems", [1, 1], [1, 2, 3]),
        ({"oneOf": [matching("a"), matching("b")]}, "oneOf", "ab", "c"),
        ({"type": "integer", "if": {"const": 1}, "then": False}, "then", 1, "a"),
        ({"type": "integer", "$ref": "other.json"}, "$ref", 1, "a"),
        ({"type": "float", "enum": [1.5]}, "type", 1.5, 2),
        ({"type": "integer", "multipleOf": 3e9, "maximum": 1e300}, "multipleOf", 1, "a"),
        ({"type": "integer", "minimum": 10**30}, "minimum", 1, "a"),
        ({"type": "object", "minProperties": 3}, "minProperties", {}, 1),
        (needing("b", required=[], maxProperties=2), "maxProperties", {"b": "c"}, {"b": 1}),
        (record(matching("^f", maxLength=3)), "propertyNames", {"pear": True}, {"fig": 7}),
        ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, "patternProperties", {"ab": 1}, 1),
        ({"type": "object", "additionalProperties": {"const": BIG}}, "const", {"b": BIG}, 1),
    ],
)
def test_a_relaxed_schema_loses_only_what_cannot_be_enforced(masks, caplog, part, keyword, good, bad):
    schema = {"type": "object", "properties": {"a": part, "b": matching("^b$")}, "required": ["a", "b"]}
    either = f'start: "1" %json {json.dumps(schema | {"x-relax": True})} | "2" %json '
    with pytest.raises(RequestError):
        masks.compile(grammar=either + json.dumps(schema))
    grammar = masks.compile(grammar=either + "{}")
    values = [{"a": good, "b": "b"}, {"a": bad, "b": "b"}, {"a": good, "b": "c"}]
    assert [masks.takes(grammar, f"1{json.dumps(value)}") for value in values] == [True, False, False]
    assert caplog.text.count(f"use of {keyword} that cannot be enforced") == 1


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({}, [True, True, True, True]),
        ({"disable_any_whitespace": True}, [True, False, False, True]),
        ({"whitespace_pattern": ""}, [True, False, False, True]),
        ({"whitespace_pattern": "[ ]?"}, [True, True, False, True]),
        ({"disable_additional_properties": True}, [True, True, True, False]),
    ],
)
def test_the_layout_of_json(masks, options, taken):
    grammar = masks.compile(json=holding({}), **options)
    assert [masks.takes(grammar, text) for text in ('{"a":1}', '{"a": 1}', '{"a":\n1}', '{"a":1,"b":2}')] == taken
    assert masks.takes(masks.compile(json_object=True, **options), '{"a": 1}') == taken[1]


def test_xgrammars_form_of_a_structural_tag(masks):
    tag = {"type": "tag", "begin": "<f>", "content": {"type": "json_schema", "json_schema": ID}, "end": "</f>"}
    tags = {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag], "at_least_one": False}
    grammar = masks.compile(structural_tag={"type": "structural_tag", "format": tags})
    assert [masks.takes(grammar, f"So <f>{number}</f>.") for number in (5, 6)] == [True, False]
    for other, cause in (
        ({"stop_after_first": True}, "'stop_after_first' is not supported"),
        ({"type": "sequence"}, "must have the type triggered_tags"),
        ({"tags": [tag | {"content": {"type": "any_text"}}]}, "must have the type json_schema"),
    ):
        with pytest.raises(RequestError, match=cause):
            masks.compile(structural_tag={"format": tags | other})


def test_a_structural_tag_has_exact_numbers_and_bounded_whitespace(masks):
    schema = holding(ID) | {"x-guidance": {"item_separator": ";"}}
    tags = {"structures": [{"begin": "<f>", "schema": schema, "end": "</f>"}], "triggers": ["<f>"]}
    grammar = masks.compile(structural_tag=tags)
    cases = [(64, BIG), (65, BIG), (1, BIG - 21)]
    taken = [masks.takes(grammar, f'So <f>{{"a":{" " * blanks}{number}}}</f>.') for blanks, number in cases]
    assert taken == [True, False, False]


def test_a_free_key_cannot_spell_a_listed_one(masks):
    grammar = masks.compile(json=holding({"const": 1}))
    assert masks.takes(grammar, r'{"a":1,"b":"\n"}')
    assert not masks.takes(grammar, r'{"a":1,"\u0061":2}')
    assert masks.takes(masks.compile(json=holding({}, additionalProperties=False)), r'{"a":"\u001b"}')


def optional(count, **more):
    return {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(count)}, **more}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "object", "minProperties": 3}, "minProperties of 3 cannot be enforced"),
        ({"$ref": "#/parts/x", "parts": {"x": holding({}, minProperties=3)}}, "minProperties of 3"),
        ({"$ref": "#x", "$defs": {"y": {"$anchor": "x", "minProperties": 2}}}, "minProperties of 2"),
        ({"allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]}, "multipleOf 6553. together with 6553."),
        ({"multipleOf": 3e9}, "multipleOf .* cannot be enforced"),
        ({"type": "integer", "minimum": 10**30}, "beyond 64 bits"),
        ({"type": "integer", "minimum": BIG, "maximum": BIG + 1}, "too close"),
        ({"additionalProperties": {"const": BIG}}, "cannot be enforced under additionalProperties"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf cannot be enforced"),
        ({"properties": ["a"]}, "properties|wrong kind"),
        (holding(optional(1001)), "1,001 optional properties in a row, and the limit is 1,000"),
        (optional(5000), "5,000 optional properties"),
    ],
)
def test_what_cannot_be_enforced_is_refused_on_every_way_in(masks, schema, cause):
    tags = {"structures": [{"begin": "<f>", "schema": schema, "end": ""}], "triggers": ["<f>"]}
    for constraint in ({"json": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}, {"structural_tag": tags}):
        with pytest.raises(RequestError, match=cause):
            masks.compile(**constraint)


def test_many_choices(masks):
    choices = [f"{index * 7919 % 10007}x" for index in range(2000)]
    for constraint in (
        {"choice": [*choices, "\x7f"]},
        {"grammar": f"root ::= {'|'.join(map(json.dumps, choices))}"},
    ):
        grammar = masks.compile(**constraint)
        assert all(masks.takes(grammar, choice) for choice in choices[::500])
        assert not masks.takes(grammar, "x")


@pytest.mark.parametrize("count", [500, 1000])
def test_many_optional_properties(masks, count):
    value = {"p0": 1, "p1": 2, f"p{count - 1}": 3, "free": 4}
    assert masks.takes(masks.compile(json=optional(count)), json.dumps(value))
    assert masks.takes(masks.compile(**WAYS_IN["nested lark"](holding(optional(count)))), json.dumps({"a": value}))


def test_the_longest_and_the_deepest_schema(masks):
    deepest = {}
    for _ in range(63):  # With the innermost, 64 levels.
        deepest = {"items": deepest}
    longest = {"title": "x" * (MAX_GRAMMAR_CHARACTERS - len('{"title":""}'))}
    assert all(masks.takes(masks.compile(json=schema), "[[1]]") for schema in (deepest, longest))
    for schema, cause in (({"items": deepest}, "nested more"), ({"title": longest["title"] + "x"}, "longer than")):
        with pytest.raises(RequestError, match=cause):
            masks.compile(json=schema)


def cycle(count):
    return "start: r0\n" + "".join(f'r{index}: "a" r{(index + 1) % count} | "a"\n' for index in range(count))


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "a" root | "a"',
        'root ::= "a" ("a" root)? | "a" "a"',
        'start: %lark {\n?start: "a" [rest] // start\nrest: start\n  | "b"\n}',
        cycle(MAX_COPIED_RULES),
    ],
    ids=["direct", "optional", "nested", "longest cycle"],
)
def test_right_recursion_runs_for_5000_tokens(masks, grammar):
    assert masks.takes(masks.compile(grammar=grammar), "a" * 5000)


def test_a_longer_cycle_is_left_as_it_is():
    assert rewrite(longer := cycle(MAX_COPIED_RULES + 1), None) == longer


def test_right_recursion_that_stays_is_named(masks):
    tails = " | ".join(f'"a" start "b{index}"?' for index in range(100))
    matcher = GrammarMatcher(masks.compile(grammar=f'start: {tails} | "a"'), ALL, None)
    while matcher.failure is None and matcher.followed < 100:
        matcher.masks(matcher.followed, masks.encode("a"), ())
    assert "right recursion" in matcher.failure


def test_a_rewritten_grammar_has_the_same_language(masks):
    def expression(generator, depth):
        def atom():
            inner = [f"({expression(generator, 0)})", f"[{expression(generator, 0)}]"] if depth else []
            return generator.choice(['"a"', '"b"', "start", "x", *inner]) + generator.choice(["", "", "", "?", "*"])

        sequences = (f'"{generator.choice("ab")}" {atom()} {generator.choice(["", atom()])}' for _ in range(2))
        return " | ".join([*sequences, *generator.choice([[], ['"b"']])])

    texts = [masks.encode("".join(letters)) for size in range(7) for letters in itertools.product("ab", repeat=size)]
    for seed in range(40):
        generator = random.Random(seed)
        grammar = f'start: {expression(generator, 1)} | "a"\nx: {expression(generator, 1)} | ""'
        matchers = masks.compile(grammar=grammar).matcher, masks.compiler._vocabulary.matcher(grammar)
        for tokens in texts:
            ours, theirs = (matcher.validate_tokens([*tokens, EOS]) for matcher in matchers)
            assert ours == theirs, (grammar, tokens)


def test_a_rejected_draft_leaves_no_mask_behind(masks):
    grammar = masks.compile(grammar='start: "1" X "b" | "2" X "c"\nX: /a+/')
    one, two, a = (masks.ids[each] for each in (b"1", b"2", b"a"))
    (expected,) = GrammarMatcher(grammar, ALL, None).masks(0, [two, a], ())
    drafted, preempted = GrammarMatcher(grammar, ALL, None), GrammarMatcher(grammar, ALL, None)
    assert len(drafted.masks(0, [], [one, a])) == 3
    preempted.masks(0, [one, a], ())
    assert (drafted.masks(0, [two, a], ())[0] == expected).all()
    assert (preempted.masks(0, [two, a], ())[0] == expected).all()


def test_a_schema_of_5000_properties_compiles_in_the_stated_time(masks):
    started = time.process_time()
    grammar = masks.compile(json=optional(5000, required=[f"p{index}" for index in range(5000)]))
    assert time.process_time() - started < TRIAL_SECONDS
    assert 0 < grammar.memory_bytes < MAX_GRAMMAR_BYTES


def doubling(levels):
    def level(number):
        return {"properties": {key: {"type": "object", "$ref": f"#/$defs/{number + 1}"} for key in "ab"}}

    return {"$ref": "#/$defs/0", "$defs": {str(number): level(number) for number in range(levels)} | {str(levels): {}}}


@pytest.mark.parametrize(
    "runaway", [doubling(20), {"type": "integer", "multipleOf": 10**7 + 19}], ids=["memory", "time"]
)
def test_a_grammar_that_runs_away_is_refused_outside_the_engine(masks, runaway):
    started = time.process_time()
    with pytest.raises(RequestError, match=r"more than 2\.5 s or 256 MiB to compile"):
        masks.compile(json=runaway)
    assert time.process_time() - started < 0.5
    assert masks.takes(masks.compile(regex="after"), "after")


def test_the_helper_process_is_started_again(masks):
    (helper := masks.compiler._trials._helper).kill()
    helper.wait()
    assert masks.takes(masks.compile(regex="again"), "again")


def test_only_equal_salts_share_a_grammar(masks):
    first = masks.compile("one", regex="secret")
    assert masks.compile("one", regex="secret") is first
    assert first not in (masks.compile("two", regex="secret"), masks.compile(regex="secret"))


def test_the_cache_is_bounded_in_count_memory_and_use(masks):
    def survives(others):
        first = masks.compile(regex="first")
        for index in range(others):
            masks.compile(regex=f"other{index}")
        return masks.compile(regex="first") is first

    assert survives(compiling.CACHED_GRAMMARS - 1)
    assert not survives(compiling.CACHED_GRAMMARS)
    masks.compile(regex="first").memory_bytes = compiling.CACHED_BYTES - masks.compile(regex="other0").memory_bytes
    assert survives(1)
    masks.compile(regex="first").memory_bytes += 1
    assert not survives(1)
    masks.compile(regex="first")._mask_seconds = compiling.CACHED_MASK_SECONDS
    assert masks.takes(worn := masks.compile(regex="first"), "first")
    assert masks.compile(regex="first") is not worn


def test_a_grammar_that_failed_is_compiled_afresh(masks):
    endless = 'start: /[a-c]/ /[0-9]/ rest\nrest: "a" rest'
    matcher = GrammarMatcher(failed := masks.compile(grammar=endless), ALL, None)
    assert not matcher.masks(0, masks.encode("a1"), masks.encode("a"))[-1].any()
    assert "right recursion" in matcher.failure
    assert masks.compile(grammar=endless) is not failed


def test_other_threads_run_while_a_costly_token_is_consumed(masks):
    grammar = masks.compile("own", json=optional(1000))
    assert masks.takes(grammar, '{"p0":1}')
    matcher, tokens = grammar.matcher.deep_copy(), masks.encode('{"p0":1,')
    assert matcher.consume_tokens(tokens[:-1])
    # A matcher is borrowed while it works, which another thread can see only if it has the GIL meanwhile.
    seen = []
    worker = threading.Thread(
        target=lambda: [(grammar.consume(matcher, tokens[-1]), matcher.rollback(1)) for _ in range(20)]
    )
    worker.start()
    while worker.is_alive() and not seen:
        try:
            matcher.is_error()
        except RuntimeError as error:
            seen.append(error)
    worker.join()
    assert "borrowed" in str(*seen)


def test_the_choices_of_one_request_do_not_hold_up_another(masks):
    threads, released, made = MaskThreads(), threading.Event(), []

    def job(grammar, work):
        matcher = GrammarMatcher(grammar, ALL, None)
        matcher.masks = lambda *_: work()
        return Grammar(matcher, threads, 0, is_strict=True).masks([], (), ())

    costly = masks.compile(regex="costly")
    jobs = [job(costly, lambda: made.append(released.wait(20))) for _ in range(128)]
    assert job(masks.compile(regex="cheap"), lambda: len(made)).result(20) == 0
    released.set()
    for each in jobs:
        each.result(20)
    assert made == [True] * 128
