"""Every format of calls: what its family writes is read back, and what its grammars allow is read and valid."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from support.markup import EOS, FORMATS, MARKERS, parse, parse_pieces, write_tokenizer
from surefoot.errors import RequestError
from surefoot.frontend.chat import ChatRequest, Constraint, ToolUse, plan_replies
from surefoot.frontend.parsers import DETECTED_CALLS, REASONING_PARSERS, formats, harmony
from surefoot.frontend.parsers.json_calls import NamedCalls, ObjectCalls
from surefoot.frontend.parsers.tagged_calls import TaggedCalls
from surefoot.sampling_params import StructuredOutputsParams
from surefoot.structured_output.compiler import translate
from surefoot.structured_output.trial import Vocabulary
from surefoot.tokenizer.tokenizer import Tokenizer

every_format = pytest.mark.parametrize("family", FORMATS)
KINDS = {"text": "string", "count": "integer", "ratio": "number", "flag": "boolean", "items": "array"}
KINDS |= {"options": "object", "nothing": "null", "more_text": "string"}
LOOSE = {"properties": {key: {"type": kind} for key, kind in KINDS.items()}}
NAMES = ["get", "get_time", "ns.get-2"]
WORDS = ["a", "é😀", " ", "\n", '"', "'", "\\", "{", "}", "[", "]", "<", ">", ",", ")", "12", "null", "```", "&amp;"]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """By whether the markers are special tokens."""
    return [Tokenizer.open(write_tokenizer(tmp_path_factory.mktemp("markers"), special)) for special in (False, True)]


def planned(tokenizer, parser, schemas, reasoning=None, prompt="", strict=False, **fields):
    tools = [{"function": {"name": name, "parameters": each, "strict": strict}} for name, each in schemas.items()]
    reasoning = reasoning or parser.reasoning
    fields = {"tool_choice": "auto", **fields}
    chat = ChatRequest(messages=[], tools=tools, tool_parser=parser, reasoning_parser=reasoning, **fields)
    return plan_replies(chat, ToolUse.of(chat), prompt, tokenizer, skips_special=True)


def free_layout(tokenizers, family, **options):
    return planned(tokenizers[0], FORMATS[family][0], dict.fromkeys(NAMES, LOOSE), **options).layout


def with_text(family, text):
    """As it stands before calls."""
    return f"<|content_text|>{text}<|end_message|><|message_model|>" if family == "inkling" else f"{text}\n"


def cut(rng, text):
    places = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 3, len(text) // 3])))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def test_every_parser_is_tested():
    """Harmony is in a file of its own."""
    assert set(map(id, DETECTED_CALLS)) == {id(harmony.CALLS), *(id(each) for each, _ in FORMATS.values())}


@every_format
def test_calls_parse_back_to_themselves(tokenizers, family):
    (parser, write), layout, rng = FORMATS[family], free_layout(tokenizers, family), random.Random(family)
    markers = [each.strip() for each in parser.markup if each.strip() and each.isprintable()] + [
        *parser.openers,
        parser.line_opener,
    ]
    markers += [parser.closer.strip(), getattr(parser, "value_closer", "").strip(), "</think>"]
    markers = [each for each in markers if each != getattr(parser, "quote", None)]  # No string can hold it.

    def text():
        # Without escapes, a string cannot hold its closer right before the markup that follows one.
        after = " x" if isinstance(parser, TaggedCalls) else ""
        return "".join(rng.choice([rng.choice(WORDS), rng.choice(markers) + after]) for _ in range(rng.randrange(6)))

    def arguments():
        values = {"text": text(), "count": rng.randrange(-9, 10**20), "ratio": rng.random(), "flag": rng.random() < 0.5}
        values |= {"items": [text(), None, [True]], "options": {text(): text()}, "nothing": None, "more_text": text()}
        return dict(rng.sample(list(values.items()), rng.randrange(5)))

    for _ in range(60):
        calls = [(rng.choice(NAMES), arguments()) for _ in range(rng.randint(1, 3))]
        marker = rng.choice([each for each in markers if not any(hidden in each for hidden in layout.markup)])
        prose = rng.choice(["", "Wait.", f"I write {marker} and then more."])
        reply = (with_text(family, prose) if prose else "") + write(calls)
        reasoning, content, parsed, may_run = parse_pieces(layout, cut(rng, reply))
        assert (reasoning, content, loaded(parsed), may_run) == ("", prose, calls, True), reply


@every_format
def test_no_cut_changes_what_is_read_from_any_markup(tokenizers, family):
    (parser, write), rng = FORMATS[family], random.Random(family)
    layout = free_layout(tokenizers, family, reasoning=parser.reasoning or REASONING_PARSERS["qwen3"])
    whole = layout.reasoning.opener + "Hm" + layout.reasoning.closer + write([("get", {"text": "a", "items": [1]})] * 2)
    for _ in range(60):
        starts = [rng.choice([0, whole.find(parser.openers[0]), rng.randrange(len(whole))]) for _ in range(4)]
        reply = "".join(whole[start : start + rng.randrange(len(whole))] for start in starts)
        assert parse_pieces(layout, cut(rng, reply)) == parse_pieces(layout, [reply]), reply


@every_format
def test_a_client_may_run_no_call_that_is_cut_off(tokenizers, family):
    calls = [("get", {"text": "rm -rf /tmp/a", "count": 12}), ("get_time", {"items": [1]})]
    (parser, write), schemas = FORMATS[family], dict.fromkeys(NAMES, LOOSE)
    reply, forced = write(calls), planned(tokenizers[0], parser, schemas, tool_choice="required").layout
    for layout in (free_layout(tokenizers, family), forced):
        for end in range(len(reply)):
            _, content, parsed, may_run = parse_pieces(layout, [reply[:end]])
            assert not may_run or loaded(parsed) == calls[: len(parsed)], reply[:end]
            assert layout is not forced or not content


@every_format
def test_prose_about_the_markup_is_content(tokenizers, family):
    (parser, write), layout = FORMATS[family], replace(free_layout(tokenizers, family), markup=(), reasoning=None)
    head = parser.head_of("NAME").replace("\2", "1").strip()
    for text in (
        f"A call opens with {parser.opener} and ends with {parser.closer.strip()} in the end.",
        f"A call opens with {head} and then lists its values.",
        f"{parser.opener}{parser.bracket}{head} then its values",
    ):
        assert parse(layout, text) == ("", text, [])
    if not parser.opener:
        for text in (write([("other", {"count": 1})]), "See " + write([("get", {})]), '{"name": "get"}', "[get](a)"):
            assert parse(layout, text) == ("", text, [])


@pytest.mark.parametrize("family", [name for name, (each, _) in FORMATS.items() if each.bare_opener] + ["hermes"])
def test_a_call_that_lacks_only_its_opener(tokenizers, family):
    (parser, write), layout = FORMATS[family], free_layout(tokenizers, family)
    offered, other = (write([(name, {"text": "a"})]).partition(parser.opener)[2] for name in ("get", "other"))
    assert parse(layout, f"I will look.\n\n{offered}") == ("", "I will look.", [("get", '{"text": "a"}')])
    assert parse(layout, other)[2] == []


def test_json_that_shows_a_call_is_content(tokenizers):
    text = 'Send this:\n```json\n{"name": "get", "arguments": {"text": "a"}}\n```\n{\n'
    assert parse(free_layout(tokenizers, "hermes"), text) == ("", text, [])


@pytest.mark.parametrize(
    "family", [name for name, (each, _) in FORMATS.items() if isinstance(each, ObjectCalls | NamedCalls)]
)
def test_arguments_in_a_string_are_encoded_once(tokenizers, family):
    reply = FORMATS[family][1]([("get", '{"text": "a"}'), ("get", {})])
    assert parse(free_layout(tokenizers, family), reply) == ("", "", [("get", '{"text": "a"}'), ("get", "{}")])


def test_references_are_written_out_up_to_a_limit(tokenizers):
    def plan(count):
        large = {"type": "array", "items": {"const": "a" * 100_000}}
        schema = {"properties": {f"p{n}": {"$ref": "#/$defs/a"} for n in range(count)}, "$defs": {"a": large}}
        return planned(tokenizers[0], formats.GLM_47, {"get": schema}, tool_choice="required")

    assert len(plan(41).constraint.params.grammar) < 110_000
    with pytest.raises(RequestError, match="more than 4,194,304 characters"):
        plan(42)


@pytest.mark.parametrize("family", [name for name, (parser, _) in FORMATS.items() if parser.opener])
def test_calls_and_reasoning(tokenizers, family):
    parser, write = FORMATS[family]
    thinks = parser.reasoning or REASONING_PARSERS["qwen3"]
    layout, call = free_layout(tokenizers, family, reasoning=thinks), write([("get", {"text": "a"})])
    within = call[call.index(parser.opener) :]
    made, hello = [("get", {"text": "a"})], f"{thinks.closer}{thinks.bridge}{thinks.content_opener}Hello."

    def read(text):
        reasoning, content, calls = parse(layout, thinks.opener + text)
        return reasoning.strip(), content, loaded(calls)

    assert read(f"Hm.{thinks.closer}{thinks.bridge}{call}") == ("Hm.", "", made)
    assert read(f"Hm.\n{within}") == ("Hm.", "", made)
    if not thinks.bridge:  # Those families have tokens that no prose has.
        unfinished = write([("get", {"text": "CUT"})]).partition("CUT")[0].lstrip() + "a"
        for thought in (
            f"No {parser.opener} is needed here.",
            f"{within} Or not.",
            unfinished,
        ):
            assert read(thought + hello) == (thought, "Hello.", [])
        assert read(f"Hm.\n{within}{thinks.closer}\n") == ("Hm.", "", made)


@pytest.mark.parametrize(
    ("parser", "reply"),
    [
        (formats.THINK, "<think>Hm.</think>Yes."),
        (formats.MISTRAL_THINK, "[THINK]Hm.[/THINK]Yes."),
        (formats.GRANITE_THOUGHTS, "Here's my thought process:Hm.Here is my response:Yes."),
        (formats.GEMMA4_THINK, "<|channel>thought\nHm.<channel|>Yes."),
        (formats.GRANITE_THINK, "<think>Hm.</think><response>Yes.</response>"),
        (
            formats.KIMI_K3_THINK,
            "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes."
            "<|close|>response<|sep|><|close|>message<|sep|>",
        ),
        (
            formats.INKLING_THINK,
            "<|content_thinking|>H<|end_message|><|message_model|><|content_text|>Yes.<|end_message|>"
            "<|message_model|><|content_thinking|>m.<|end_message|>",
        ),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
@pytest.mark.parametrize("special", [False, True])
def test_reasoning_that_may_be_left_out(tokenizers, parser, reply, special):
    layout = planned(tokenizers[special], formats.HERMES, {}, parser).layout
    assert parse(layout, reply) == ("Hm.", "Yes.", [])
    assert parse(layout, f"{parser.content_opener}Yes.{parser.content_closer}") == ("", "Yes.", [])


@every_format
def test_special_tokens_reach_the_parser_and_not_the_content(tokenizers, family):
    (parser, write), tokenizer = FORMATS[family], tokenizers[True]
    plan, calls = planned(tokenizer, parser, {"get": LOOSE}), [("get", {"text": "a"})]
    ids = tokenizer.encode(with_text(family, " ".join(["A", *(f"{each} ." for each in MARKERS)])) + write(calls))
    text = b"".join(tokenizer.token_bytes(each, each not in plan.marker_ids) for each in ids).decode()
    reasoning, content, parsed = parse(plan.layout, text)
    assert not [marker for marker in MARKERS if marker in reasoning + content]
    assert loaded(parsed) == calls


@every_format
def test_the_work_grows_with_the_reply(tokenizers, family):
    """A parser that reads its text again for each chunk or each marker would take minutes."""
    (parser, write), layout = FORMATS[family], free_layout(tokenizers, family)
    calls = [("get", {"text": "word " * 20_000})]
    reply = with_text(family, f"{parser.openers[0]} .\n" * 500) + write(calls)
    pieces = [reply[start : start + 40] for start in range(0, len(reply), 40)]
    assert loaded(parse_pieces(layout, pieces)[2]) == calls


class Model:
    """It writes what a grammar allows, at random or as it is told."""

    def __init__(self, tokenizer, plan):
        self.tokenizer, self.plan, self.eos = tokenizer, plan, tokenizer.token_id(EOS)
        self.tokens = [tokenizer.token_bytes(each) for each in range(len(tokenizer.vocabulary()))]
        vocabulary = Vocabulary(self.tokens, sorted(tokenizer.special_ids), [self.eos], tokenizer.encode)
        self.matcher = vocabulary.matcher(translate("grammar", plan.constraint.params.grammar, ()))
        assert not self.matcher.is_error(), self.matcher.get_error()
        # It soon closes what it has opened.
        self.weights = np.array(
            [30.0 if each[:1] in b'<"]})\n' else 0.2 if max(each) > 126 else 1 for each in self.tokens]
        )
        self.weights[[self.eos, *tokenizer.added_ids]] = 10

    def can_write(self, text):
        matcher, ids = self.matcher.deep_copy(), self.tokenizer.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def write(self, rng, closer):
        matcher, ids, wish = self.matcher.deep_copy(), [], []
        while len(ids) < 1500:
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), matcher.get_error()
            if not (wish and allowed[wish[0]]):
                wish = self.tokenizer.encode(
                    rng.choice([closer, closer, closer, EOS, *WORDS, "None", "True", "1", "(1,)"])
                )
            if not allowed[wish[0]] or rng.random() < 0.01:
                weights = (allowed[: len(self.tokens)] * self.weights).cumsum()
                wish = [int(weights.searchsorted(rng.random() * weights[-1], "right"))]
            if (token := wish.pop(0)) == self.eos:
                return self.tokenizer.decode(ids, skip_special_tokens=False)
            matcher.consume_token(token)
            ids.append(token)
        return None


def check_random_calls(model, rng, replies, schemas):
    ended = list(filter(None, replies))
    assert ended
    for reply in ended:
        _, content, calls, may_run = parse_pieces(model.plan.layout, cut(rng, reply))
        assert (content, may_run) == ("", True), reply
        for name, arguments in loaded(calls):
            jsonschema.Draft202012Validator(schemas[name]).validate(arguments)


UNIT = {"enum": ["°C", "1", "</tool_call>"]}
PROPERTIES = {
    "text": {"type": "string", "description": "Any."},
    "short": {"type": "string", "minLength": 2},
    "bounded": {"type": "string", "maxLength": 4},
    "code": {"type": "string", "pattern": "^[a-c]{2}$"},
    "unit": {"$ref": "#/$defs/unit"},
    "tag": {"enum": ["</arg_value>", "a\n</parameter>", 3, None]},
    "count": {"type": "integer", "minimum": 3, "maximum": 90},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer", "array"], "minimum": 50, "maximum": 60, "maxItems": 0},
    "or_list": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"$ref": "#/properties/count"}}]},
    "flag": {"type": "boolean"},
    "items": {"type": "array", "items": {"enum": ["</arg_value></tool_call>", "<|c"]}, "maxItems": 2},
}
HELD = {
    "get": {"properties": PROPERTIES, "required": ["count"], "additionalProperties": False, "$defs": {"unit": UNIT}},
    "get_time": {"properties": {}, "additionalProperties": False},
    "ns.get-2": {"properties": {"flag": {"const": True}}, "additionalProperties": {"enum": [1, 2]}},
}
VALID = [
    ("get", {"text": "a <b> é\n", "short": "abc", "unit": "1", "count": 7, "maybe": "x", "or_list": "y"}),
    ("get_time", {}),
    ("ns.get-2", {"other": 2}),
]


def own_reply(family, calls):
    return FORMATS[family][1](calls).replace("'", '"')


@every_format
@pytest.mark.parametrize("special", [False, True])
def test_what_a_forced_grammar_allows_is_read_and_fits_its_schema(tokenizers, family, special):
    (parser, _), rng = FORMATS[family], random.Random(family)
    plan = planned(tokenizers[special], parser, HELD, tool_choice="required", prompt="<|open|>response<|sep|>")
    model = Model(tokenizers[special], plan)
    assert model.can_write(own_reply(family, VALID[:1] if parser.one_call_a_turn else VALID))
    for wrong in ("get", {"count": 2}), ("get", {}), ("other", {}), ("get_time", {"a": 1}), ("ns.get-2", {"a": 3}):
        assert not model.can_write(own_reply(family, [wrong]))
    closer = getattr(parser, "value_closer", parser.closer or '"')
    check_random_calls(model, rng, [model.write(rng, closer) for _ in range(3)], HELD)


@every_format
@pytest.mark.parametrize("special", [False, True])
def test_strict_tools_are_called_or_not(tokenizers, family, special):
    parser, tokenizer = FORMATS[family][0], tokenizers[special]
    thinks = parser.reasoning or formats.THINK
    plan = planned(tokenizer, parser, HELD, thinks if parser.opener else None, strict=True)
    model, call = Model(tokenizer, plan), own_reply(family, VALID[:1])
    thought = f"{thinks.opener}Hm.{thinks.closer}{thinks.bridge}" if parser.opener else ""
    text = with_text(family, "Wait.") if parser.opener else ""
    for reply, content, calls in (
        (thought + text + call, text and "Wait.", VALID[:1]),
        (f"{thought}{thinks.content_opener}[1] {{a}} <b>{thinks.content_closer}", "[1] {a} <b>", []),
    ):
        assert model.can_write(reply), reply
        reasoning, *rest = parse(plan.layout, reply)
        assert (reasoning, rest[0], loaded(rest[1])) == (thought and "Hm.", content, calls)
    assert not model.can_write(thought + own_reply(family, [("get", {"count": 2})]))


@every_format
@pytest.mark.parametrize("special", [False, True])
def test_calls_or_json_follow_reasoning_that_may_be_left_out(tokenizers, family, special):
    parser, tokenizer = FORMATS[family][0], tokenizers[special]
    thinks = parser.reasoning or formats.THINK
    asked = Constraint("response_format", StructuredOutputsParams(json={"type": ["object", "array"]}))
    plan = planned(tokenizer, parser, HELD, thinks, constraint=asked)
    model = Model(tokenizer, plan)
    for thought in ("", f"{thinks.opener}Hm.{thinks.closer}{thinks.bridge}"):
        assert model.can_write(reply := thought + own_reply(family, VALID[:1])), reply
        assert parse(plan.layout, reply)[:2] == (thought and "Hm.", "")
        assert loaded(parse(plan.layout, reply)[2]) == VALID[:1]
        for answer in ('{"name": "Ada", "age": 3}', '{"a": "<function=get>"}', "[false]"):
            assert model.can_write(reply := thought + thinks.content_opener + answer + thinks.content_closer), reply
            assert parse(plan.layout, reply) == (thought and "Hm.", answer, [])
        assert not model.can_write(thought + thinks.content_opener + "Hello")
    assert not model.can_write(f"{thinks.opener}Hm.")


@pytest.mark.parametrize(
    "given", [{"regex": r"y\w+"}, {"choice": ["yes", "no"]}, {"grammar": 'root ::= "yes"'}, {"grammar": 'start: "yes"'}]
)
@pytest.mark.parametrize("thinks", [formats.THINK, formats.KIMI_K3_THINK, formats.INKLING_THINK])
def test_a_constraint_holds_the_content_within_its_markup(tokenizers, thinks, given):
    asked = Constraint("structured_outputs", StructuredOutputsParams(**given))
    model = Model(tokenizers[True], planned(tokenizers[True], formats.HERMES, {}, thinks, constraint=asked))
    reply = f"{thinks.opener}Hm.{thinks.closer}{thinks.bridge}{thinks.content_opener}%s{thinks.content_closer}"
    assert model.can_write(reply % "yes")
    assert not model.can_write(reply % "maybe")


@pytest.mark.parametrize("family", ["qwen3 coder", "pythonic", "functiongemma"])
def test_parameters_that_only_json_can_be_held_to(tokenizers, family):
    schemas = {"get": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}}
    parser, tokenizer = FORMATS[family][0], tokenizers[False]
    model = Model(tokenizer, planned(tokenizer, parser, schemas, tool_choice="required"))
    assert model.can_write(own_reply("hermes", [("get", {"b": 1})]))
    assert not model.can_write(own_reply("hermes", [("get", {})]))
    with pytest.raises(RequestError, match=r"strict tool cannot be enforced, as .* anyOf"):
        planned(tokenizer, parser, schemas, strict=True)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (':get{text:<|"|>a<|"|>}', {"text": "a"}),
        ('call:get(text:<|"|>a)<|"|>, count: 2)', {"text": "a)", "count": 2}),
        ('call:get{"text":"a\\n",flag:True,nothing:None,}', {"text": "a\n", "flag": True, "nothing": None}),
        ('call:get{count:<|"|>2<|"|>,text:12,more_text:null}', {"count": 2, "text": "12", "more_text": None}),
        ("call:get{options:{a b:[1,word", {"options": {"a b": [1, "word"]}}),
    ],
)
def test_the_slips_of_gemma_are_read(tokenizers, written, arguments):
    _, content, calls = parse(free_layout(tokenizers, "gemma 4"), f"<|tool_call>{written}<tool_call|>")
    assert (content, loaded(calls)) == ("", [("get", arguments)])


@pytest.mark.parametrize("special", [False, True])
def test_gemma_s_nested_values_are_held_to_their_schemas_in_its_own_form(tokenizers, special):
    node = {"type": "object", "required": ["Name"], "additionalProperties": False}
    children = {"type": "array", "items": {"$ref": "#/$defs/node"}, "minItems": 1, "maxItems": 2}
    node["properties"] = {"below": children, "Name": {"type": "string"}}
    schema = {"properties": {"tree": {"$ref": "#/$defs/node"}, "any": {}}, "$defs": {"node": node}}
    plan = planned(tokenizers[special], formats.GEMMA4, {"get": schema}, tool_choice="required")
    model, rng = Model(tokenizers[special], plan), random.Random(0)

    def call(text):
        return f"<|tool_call>call:get{{{text}}}<tool_call|>".replace("'", '<|"|>')

    assert model.can_write(call("any:{é b:[1,'',{}]},tree:{below:[{Name:'b'},{Name:'c'}],Name:'a'}"))
    for wrong in ("{}", "{Name:1}", "{below:[],Name:''}", "{below:[{Name:''},{Name:''},{Name:''}],Name:''}"):
        assert not model.can_write(call(f"tree:{wrong}"))
    check_random_calls(model, rng, [model.write(rng, '<|"|>') for _ in range(4)], {"get": schema})


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("<tool_response|>", "<|channel>thought\n<channel|>Yes.", ("", "Yes.")),
        ("<tool_response|><|channel>thought\n", "Hm.<channel|>Yes.", ("Hm.", "Yes.")),
        ("<|channel>thought\n<channel|>", "thought\nYes.", ("", "thought\nYes.")),
    ],
)
def test_gemma_s_channel_is_read_though_thinking_is_off(tokenizers, prompt, reply, expected):
    plan = planned(tokenizers[True], formats.GEMMA4, {}, prompt=prompt, template_kwargs={"enable_thinking": False})
    assert parse(plan.layout, reply)[:2] == expected
