"""Harmony: what gpt-oss writes is read, what its grammars allow is read and valid, and it is all taken back."""

import json
import random

import pytest
from frontend.test_parsers import HELD, NAMES, VALID, WORDS, Model, check_random_calls, cut, loaded, planned

from support import harmony
from support.harmony import ANALYSIS, CALL_HEADERS, FINAL, NEXT, PREAMBLE
from support.markup import as_json, parse, parse_pieces, write_tokenizer
from surefoot.errors import ConfigError
from surefoot.frontend.chat import ChatRequest, Constraint
from surefoot.frontend.parsers import TOOL_PARSERS, announce_parsers, choose_parsers
from surefoot.sampling_params import StructuredOutputsParams
from surefoot.tokenizer.tokenizer import Tokenizer

CALLS = TOOL_PARSERS["openai"]
PROMPT, THOUGHT = "<|start|>user<|message|>Q<|end|><|start|>assistant", f"{ANALYSIS}Hm.{NEXT}"
ASKED = [{"role": "user", "content": "Q"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.open(write_tokenizer(tmp_path_factory.mktemp("harmony"), True, harmony.TEMPLATE))


def plan_for(tokenizer, schemas=HELD, prompt=PROMPT, **fields):
    return planned(tokenizer, CALLS, schemas, prompt=prompt, **fields)


def call(name, arguments, header=CALL_HEADERS[0]):
    return header % name + as_json(arguments, separators=(",", ":"))


def asking(**given):
    return Constraint("response_format", StructuredOutputsParams(**given))


def test_messages_parse_back_to_themselves(tokenizer):
    layout, rng = plan_for(tokenizer).layout, random.Random(0)

    def text():
        pieces = (rng.choice([rng.choice(WORDS), rng.choice(harmony.MARKERS) + " x"]) for _ in range(rng.randint(1, 5)))
        return "".join(pieces)

    for _ in range(200):
        thoughts, said = ([text() for _ in range(rng.randrange(3))] for _ in range(2))
        calls = [(rng.choice(NAMES), {text(): [text(), NEXT + FINAL]}) for _ in range(rng.randrange(3))]
        messages = [ANALYSIS + each for each in thoughts] + [rng.choice([PREAMBLE, FINAL]) + each for each in said]
        reply = NEXT.join(messages + [call(*each, rng.choice(CALL_HEADERS)) for each in calls])
        reasoning, content, parsed, may_run = parse_pieces(layout, cut(rng, reply))
        assert (reasoning, content, loaded(parsed)) == ("\n".join(thoughts), "\n".join(said), calls), reply
        assert may_run == bool(calls)


def test_no_cut_changes_what_is_read_from_any_markup(tokenizer):
    layout, rng = plan_for(tokenizer).layout, random.Random(0)
    pieces = [*harmony.MARKERS, *WORDS, NEXT, ANALYSIS, FINAL, " to=", "functions.get", "final", " json", "<|", "{}"]
    for _ in range(500):
        reply = "".join(rng.choices(pieces, k=rng.randrange(14)))
        assert parse_pieces(layout, cut(rng, reply)) == parse_pieces(layout, [reply]), reply


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" No header at all.", ("", " No header at all.", [])),
        ("<|channel|>final It forgot a marker.", ("", " It forgot a marker.", [])),
        (f"{ANALYSIS}Hm.<|start|>assistant{FINAL}A<|end|>", ("Hm.", "A", [])),
        (f"{ANALYSIS}Hm.<|end|>{FINAL}A", ("Hm.", "A", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        ("<|channel|>commentary to=assistant<|message|>A", ("", "A", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        ("<|channel|>commentary to=functions.get<|message|>Not JSON", ("", "Not JSON", [])),
        ("<|channel|>commentary to=get code<|message|> {}", ("", "", [("get", "{}")])),
        (
            "<|channel|>commentary to=functions.get<|channel|>commentary json<|message|>{}",
            ("", "", [("get", "{}")]),
        ),
    ],
)
def test_a_slip_loses_nothing(tokenizer, reply, expected):
    assert parse(plan_for(tokenizer).layout, reply) == expected


@pytest.mark.parametrize("header", CALL_HEADERS)
def test_a_reply_that_is_cut_off_shows_no_markup_and_no_call_may_run(tokenizer, header):
    layout, ids = plan_for(tokenizer).layout, tokenizer.encode(THOUGHT + call("get", {"text": "rm -rf /tmp/a"}, header))
    for end in range(len(ids)):
        reasoning, content, _, may_run = parse_pieces(layout, [tokenizer.decode(ids[:end], False)])
        assert "Hm.".startswith(reasoning) and (content, may_run) == ("", False), tokenizer.decode(ids[:end], False)


def test_the_work_grows_with_the_reply(tokenizer):
    calls = [("get", {"text": "word " * 20_000})]
    reply = ANALYSIS + "<|end|> .\n" * 5000 + NEXT + call(*calls[0])
    pieces = [reply[start : start + 40] for start in range(0, len(reply), 40)]
    assert loaded(parse_pieces(plan_for(tokenizer).layout, pieces)[2]) == calls


def test_what_a_forced_grammar_allows_is_read_and_fits_its_schema(tokenizer):
    schemas, rng = HELD | {"a b": HELD["get_time"]}, random.Random(0)
    plan = plan_for(tokenizer, schemas, tool_choice="required")
    model = Model(tokenizer, plan)
    for header, made in zip(CALL_HEADERS, [*VALID, ("a b", {})], strict=True):
        assert model.can_write(call(*made, header)) and model.can_write(reply := THOUGHT + call(*made, header))
        assert loaded(parse(plan.layout, reply)[2]) == [made]
    for wrong in (call("get", {"count": 2}), call("other", {}), f"{FINAL}A", THOUGHT, ""):
        assert not model.can_write(wrong)
    check_random_calls(model, rng, [model.write(rng, rng.choice(['"', "<|end|>"])) for _ in range(6)], schemas)


def test_strict_tools_are_called_or_not(tokenizer):
    model = Model(tokenizer, plan_for(tokenizer, strict=True))
    assert model.can_write(f"{THOUGHT}{PREAMBLE}Wait.{NEXT}{call(*VALID[0])}") and model.can_write(f"{THOUGHT}{FINAL}A")
    assert not any(model.can_write(THOUGHT + call("get", {"count": 2}, header)) for header in CALL_HEADERS)


def test_with_the_choice_none_nothing_can_be_called(tokenizer):
    model = Model(tokenizer, plan_for(tokenizer, tool_choice="none"))
    assert model.can_write(f"{THOUGHT}{FINAL}A") and not model.can_write(THOUGHT + call(*VALID[0]))
    assert plan_for(tokenizer, {}, tool_choice="none").constraint is plan_for(tokenizer).constraint is None


def test_json_is_in_the_final_message_unless_a_tool_is_called(tokenizer):
    plan = plan_for(tokenizer, constraint=asking(json={"type": "array"}))
    model, answer = Model(tokenizer, plan), json.dumps([NEXT + call("get_time", {})])
    assert model.can_write(THOUGHT + call(*VALID[0])) and not model.can_write(f"{THOUGHT}{FINAL}A")
    assert model.can_write(f"{FINAL}[1]") and model.can_write(
        f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>[]"
    )
    assert parse(plan.layout, THOUGHT + FINAL + answer) == ("Hm.", answer, [])


TAG = {"structures": [{"begin": "may", "schema": {"const": 1}, "end": "."}], "triggers": ["may"]}


@pytest.mark.parametrize(
    "given", [{"regex": r"y\w+"}, {"choice": ["yes", "no"]}, {"grammar": 'root ::= "yes"'}, {"structural_tag": TAG}]
)
def test_any_constraint_holds_the_final_message(tokenizer, given):
    model = Model(tokenizer, plan_for(tokenizer, {}, constraint=asking(**given)))
    assert model.can_write(f"{ANALYSIS}maybe{NEXT}{FINAL}yes") and not model.can_write(f"{THOUGHT}{FINAL}maybe")


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning"),
    [
        (f"{PROMPT}{FINAL}I say ", "yes", ""),
        (PROMPT + ANALYSIS, f"Hm.{NEXT}{FINAL}yes", "Hm."),
        (f"{PROMPT}{FINAL}A<|end|>", f"<|start|>assistant{THOUGHT}{FINAL}yes", "Hm."),
    ],
)
def test_the_reply_goes_on_where_the_prompt_ends(tokenizer, prompt, reply, reasoning):
    free, held = (plan_for(tokenizer, {}, prompt, constraint=each) for each in (None, asking(choice=["yes"])))
    assert parse(free.layout, reply) == parse(held.layout, reply) == (reasoning, "yes", [])
    assert Model(tokenizer, held).can_write(reply)


def test_a_forced_call_closes_a_message_that_is_continued(tokenizer):
    plan = plan_for(tokenizer, prompt=f"{PROMPT}{FINAL}I look.", tool_choice="required")
    assert Model(tokenizer, plan).can_write(reply := NEXT + call("get_time", {}))
    assert parse(plan.layout, reply) == ("", "", [("get_time", "{}")])


def test_it_needs_no_flag_and_takes_no_other_parser(tokenizer):
    for names in ((None, None), ("auto", "auto"), ("openai", None), (None, "openai_gptoss")):
        assert choose_parsers(tokenizer, *names) == (CALLS, CALLS.reasoning)
    for names in (("hermes", "openai_gptoss"), (None, "deepseek_v3")):
        with pytest.raises(ConfigError, match="go only with each other"):
            announce_parsers(tokenizer, *names)


@pytest.mark.parametrize(("asked", "written"), [("none", "low"), ("medium", "medium"), ("max", "high")])
def test_the_effort_is_the_nearest_of_its_three(tokenizer, asked, written):
    chat = ChatRequest(messages=ASKED, template_kwargs={"reasoning_effort": asked})
    assert f"Effort {written}<|end|>" in chat.render(tokenizer).text


@pytest.mark.parametrize(("content", "shown"), [(None, "Hm."), ("Wait.", "Hm.\n\nWait.")])
def test_a_turn_is_taken_back_as_it_came(tokenizer, content, shown):
    made = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "fg"]
    messages = [*ASKED, {"role": "assistant", "content": content, "reasoning": "Hm.", "tool_calls": made}, *results]
    parameters = {"properties": {"a": {"enum": [1, 2], "default": 1}}}
    tools = [
        {"type": "function", "function": each} for each in ({"name": "f"}, {"name": "g", "parameters": parameters})
    ]
    turns = [f"{CALL_HEADERS[1] % name}{{}}<|call|><|start|>tool<|message|>{name.upper()}{NEXT}" for name in "fg"]
    assert ChatRequest(messages=messages, tools=tools).render(tokenizer).text == (
        f"<|start|>system<|message|>Effort medium f:  g:  = 1<|end|>{PROMPT}{ANALYSIS}{shown}{NEXT}{''.join(turns)}"
    )
