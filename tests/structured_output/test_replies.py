"""Constrained replies obey their grammar, equal the reference run, and disturb no other request."""

import json
import re
import threading

import pytest
import torch

from support.engines import (
    FIXED_DRAFTS,
    PATHS,
    crowd,
    engine_for,
    hold_device_for_two_steps,
    make_requests,
    params,
    paths_taken,
    play,
    reference,
    run_to_the_end,
    stream_updates,
)
from support.tiny_drafters import write_tiny_drafter
from surefoot import LLM, RequestError, SamplingParams, StructuredOutputsParams
from surefoot.config.speculative import NO_DRAFTS
from surefoot.outputs import CompletionOutput, append_delta

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[xy]{20,30}$"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "grün"]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_pattern": " "},
}
X, Y = 91, 92
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 64}


def constrained(index=1, options=None, **constraint):
    options = {"max_tokens": 300, "ignore_eos": False, "min_tokens": 0} | (options or {})
    return params(index, structured_outputs=StructuredOutputsParams(**constraint), **options)


def half_constrained():
    # The bias makes a drafter's guesses inside the name likely to be allowed.
    return [
        (ids, constrained(index, {"logit_bias": {X: 9, Y: 9}}, json=SCHEMA) if index % 2 else plain)
        for index, (ids, plain) in enumerate(crowd(8))
    ]


def assert_fits_the_schema(reply):
    person = json.loads(reply.text)
    assert (reply.finish_reason, list(person)) == ("stop", ["name", "age", "tags"])
    assert re.fullmatch("[xy]{20,30}", person["name"])
    assert 0 <= person["age"] <= 120
    assert set(person["tags"]) <= {"red", "grün"}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, max_num_seqs=4) as llm:
        yield llm


@pytest.mark.parametrize(
    ("drafter", "mode"),
    [
        (None, "FULL"),
        ("ngram", "FULL"),
        ("ngram", "PIECEWISE"),
        ("itself", "FULL"),
        ("itself", "NONE"),
        ("dflash", "FULL"),
        ("dspark", "FULL"),
    ],
)
def test_a_json_schema_on_half_of_the_batch(tiny, tmp_path, long_mask_waits, drafter, mode):
    model = tiny if drafter == "itself" else drafter
    if drafter in ("dflash", "dspark"):
        write_tiny_drafter(model := tmp_path, tiny, drafter, dtype=torch.bfloat16)
    speculation = {"model": model, "num_speculative_tokens": 3, **FIXED_DRAFTS} if drafter else NO_DRAFTS
    prompts = half_constrained()
    with engine_for(tiny, mode, speculative_config=speculation, **SMALL) as engine:
        if not drafter:
            hold_device_for_two_steps(engine)
        replies = play(engine, prompts)
        assert replies == reference(tiny, prompts)
        assert replies[::2] == reference(tiny, crowd(8))[::2]
        for reply in replies[1::2]:
            assert_fits_the_schema(reply)
        before = engine.stats()
        assert before.counters.grammar_masks >= sum(len(reply.token_ids) for reply in replies[1::2])
        assert before.counters.grammar_waits > 0 if drafter else before.counters.overlapped_steps > 0
        assert (before.counters.forced_drafts > 10) == (drafter == "ngram")
        assert (before.counters.draft_masks > 50) == (drafter not in (None, "ngram"))
        assert paths_taken(engine) == PATHS[mode]
        if drafter:
            assert play(engine, prompts[1::2]) == replies[1::2]
            assert engine.stats().acceptance.accepted_tokens > before.acceptance.accepted_tokens + 10
        if drafter == "itself":
            assert engine.stats().acceptance.accepted_tokens == engine.stats().acceptance.draft_tokens


def test_forced_tokens_are_drafts_and_overlap_returns_once_a_lookup_knows_them(tiny, long_mask_waits):
    text = "the quick brown fox jumps over a lazy dog, 0123456789 times"
    prompts = [([5], constrained(0, choice=[text]))]
    with engine_for(
        tiny, speculative_config={"method": "suffix", "num_speculative_tokens": 7, **FIXED_DRAFTS}
    ) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)
        first, length = engine.stats(), len(reference(tiny, prompts)[0].token_ids)
        assert first.counters.steps <= length / 8 + 4 and first.counters.forced_drafts > 0.7 * length
        assert first.acceptance.accepted_tokens == first.acceptance.draft_tokens
        # The first token is not forced, and the lookup soon has the rest.
        cycle = [([5], constrained(0, regex="[xy](abcdefgh){36}"))]
        hold_device_for_two_steps(engine)
        assert play(engine, cycle) == reference(tiny, cycle)
        then = engine.stats().counters
    assert then.overlapped_steps > first.counters.overlapped_steps
    assert then.grammar_waits - first.counters.grammar_waits < 20 < 30 < then.steps - first.counters.steps


@pytest.mark.parametrize("ranks", [1, 2])
def test_forced_tokens_spare_a_model_drafter_and_follow_its_drafts(tiny, long_mask_waits, ranks):
    prompts, speculation = half_constrained()[:4], {"model": tiny, "num_speculative_tokens": 5}
    with engine_for(tiny, speculative_config=speculation, tensor_parallel_size=ranks, **SMALL) as engine:
        engine.drafting.dictate([3], lookups=[5])
        assert play(engine, prompts) == reference(tiny, prompts)
        stats = engine.stats()
    model, lookup = stats.drafting.drafters["model"], stats.drafting.drafters["lookup"]
    assert model.accepted_tokens == model.draft_tokens > 20 and lookup.accepted_tokens > 10
    assert stats.counters.forced_drafts > 10 and stats.counters.draft_masks > 10


def test_preemption_takes_the_grammar_back_too(tiny, long_mask_waits):
    prompts = half_constrained()
    speculation = {"model": "ngram", "num_speculative_tokens": 3, **FIXED_DRAFTS}
    with engine_for(tiny, num_gpu_blocks_override=10, speculative_config=speculation, **SMALL) as engine:
        assert play(engine, prompts) == reference(tiny, prompts)
        assert engine.stats().counters.preemptions > 2


TAGS = {"structures": [{"begin": "<f>", "schema": {"enum": [1, 2]}, "end": "</f>"}], "triggers": ["<f>"]}
SPECIAL_TAGS = {"structures": [{"begin": "<|turn|>(", "schema": {"const": 5}, "end": ")"}], "triggers": ["<|turn|>"]}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-c]+\.<\|eos\|>"}, r"[0-9]{3}-[a-c]+\.<\|eos\|>"),
        ({"choice": ["yes", 'a "no"', "🙂\n"]}, 'yes|a "no"|🙂\n'),
        ({"choice": [f"{number}!" for number in range(1000)]}, r"\d+!"),
        ({"grammar": 'start: "(" /[a-z]/ ("," /[a-z]/)? ")"'}, r"\([a-z](,[a-z])?\)"),
        ({"grammar": 'root ::= "SELECT " ("a" | "b")'}, "SELECT [ab]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
    ids=["regex", "choice", "many choices", "lark", "gbnf", "schema as text"],
)
def test_each_kind_of_constraint(llm, constraint, pattern):
    (result,) = llm.generate("a", constrained(options={"n": 8, "temperature": 100}, **constraint))
    assert all(re.fullmatch(pattern, output.text) and output.finish_reason == "stop" for output in result.outputs)
    assert len({output.text for output in result.outputs}) > 1


def test_json_object_and_allowed_token_ids_together(llm):
    allowed = [1, *llm._engine.tokenizer.encode('{}":7', add_special_tokens=False)]
    (result,) = llm.generate("a", constrained(options={"allowed_token_ids": allowed, "n": 4}, json_object=True))
    assert all(
        isinstance(json.loads(output.text), dict) and set(output.token_ids) <= set(allowed) for output in result.outputs
    )


@pytest.mark.parametrize(
    ("tags", "letters", "calls"), [(TAGS, "<f>12/", r"<f>[12]</f>"), (SPECIAL_TAGS, "<|turn|>(5)", r"<\|turn\|>\(5\)")]
)
def test_a_structural_tag_binds_only_after_its_trigger(llm, tags, letters, calls):
    allowed = llm._engine.tokenizer.encode(letters, add_special_tokens=False)
    options = {
        "allowed_token_ids": allowed,
        "temperature": 100,
        "n": 4,
        "max_tokens": 400,
        "skip_special_tokens": False,
    }
    (result,) = llm.generate("a", constrained(options=options, structural_tag=json.dumps(tags)))
    texts = [output.text for output in result.outputs]
    assert any(re.search(calls, text) for text in texts)
    # The reply's end may cut a call short.
    assert all(tags["triggers"][0] not in re.sub(calls, "|", text)[:-12] for text in texts)
    assert all(re.sub(calls, "", text)[:-12] for text in texts)


def test_a_grammar_can_begin_after_a_token(tiny, long_mask_waits):
    sampling = constrained(options={"logit_bias": {X: 7, 1: -5}}, regex="[0-9]{4}")
    (free,) = reference(tiny, [([5], params(1, logit_bias=sampling.logit_bias, max_tokens=300))])
    with engine_for(
        tiny, max_num_seqs=2, speculative_config={"model": tiny, "num_speculative_tokens": 4, **FIXED_DRAFTS}
    ) as engine:
        for trigger in list(dict.fromkeys(free.token_ids))[:6]:
            (reply,), errors = run_to_the_end(
                engine, make_requests(engine, [([5], sampling)], grammar_after_token=trigger)
            )
            end = free.token_ids.index(trigger) + 1
            assert (errors, reply.token_ids[:end], reply.logprobs[:end]) == (
                {},
                free.token_ids[:end],
                free.logprobs[:end],
            )
            assert re.fullmatch("[0-9]{4}", engine.tokenizer.decode(reply.token_ids[end:]))
        assert engine.stats().acceptance.accepted_tokens > 0


def test_a_grammar_that_fails_midway_fails_only_its_request(tiny):
    endless = constrained(grammar='start: /[a-c]{6}/ /[0-9]/ rest\nrest: "a" rest')
    prompts = [*crowd(2), ([5], endless), half_constrained()[1]]
    with engine_for(
        tiny, speculative_config={"model": "ngram", "num_speculative_tokens": 3, **FIXED_DRAFTS}, **SMALL
    ) as engine:
        replies, errors = run_to_the_end(engine, make_requests(engine, prompts))
        assert list(errors) == [2]
        assert re.match("The grammar of structured_outputs failed in this reply: .*Too many items", errors[2])
        assert re.match("[a-c]{6}[0-9]", replies.pop(2).text)
        assert replies == reference(tiny, prompts[:2] + prompts[3:])
        assert (engine.stats().counters.failed_steps, engine.stats().used_blocks) == (0, 0)


def test_a_request_whose_mask_is_late_sits_steps_out(tiny):
    prompts = [half_constrained()[1], *crowd(3)]
    with engine_for(
        tiny, speculative_config={"model": "ngram", "num_speculative_tokens": 3, **FIXED_DRAFTS}, **SMALL
    ) as engine:
        slow, *others = requests = make_requests(engine, prompts)
        matcher, others_done = slow.matcher, threading.Event()
        real = matcher.masks

        def stuck_midway(*arguments):
            assert matcher.followed < 4 or others_done.wait(20)
            return real(*arguments)

        matcher.masks = stuck_midway
        replies = {request: CompletionOutput(0) for request in requests}
        for update in stream_updates(engine, requests):
            append_delta(replies[update.request], update.delta)
            if all(replies[other].finish_reason for other in others):
                others_done.set()
        assert list(replies.values()) == reference(tiny, prompts)
        assert engine.stats().counters.late_masks > 0


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


LOOP = {}
LOOP["items"] = LOOP
CHAIN = "start: a0\n" + "".join(f"a{index}: a{index + 1}\n" for index in range(16000)) + 'a16000: "x"'


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({}, "has no constraint. Give exactly one of"),
        ({"regex": "a", "json_object": True}, "has regex and json_object"),
        ({"json": "{"}, "json is not valid JSON"),
        ({"json": [1]}, "json must be a JSON object"),
        ({"json": {"const": float("nan")}}, "cannot be written as JSON"),
        ({"json": nested(65)}, "nested more than 64 deep"),
        ({"json": LOOP}, "nested more than 64 deep"),
        ({"json": "[" * 100_000}, "nested more than 64 deep"),
        ({"json": {"type": "wish"}}, "json cannot be used: .*wish"),
        ({"json": {"$ref": "other.json"}}, "json cannot be used"),
        ({"json": {"type": "array", "uniqueItems": True}}, "json cannot be used: .*uniqueItems"),
        ({"regex": "a" * 262_145}, "longer than 262,144 characters"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "\ud800"}, "lone surrogate"),
        ({"choice": []}, "at least one string"),
        ({"choice": ["a", 1]}, "Each of structured_outputs.choice must be a string"),
        ({"grammar": "start: missing"}, "grammar cannot be used: .*missing"),
        ({"grammar": 'start: a "x"\na[stop="b"]: /.*/'}, "rollback not supported"),
        ({"grammar": CHAIN}, "its references go too deep"),
        ({"structural_tag": {"triggers": []}}, "needs the lists"),
        ({"structural_tag": TAGS | {"triggers": ["<g"], "padding": "x" * 3000}}, "begins with none of the triggers"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals(llm, constraint, message):
    with pytest.raises(RequestError, match=message) as refusal:
        make_requests(llm._engine.core, [([5], constrained(**constraint))])
    assert refusal.value.param == "structured_outputs"
    assert "\n" not in str(refusal.value)


def test_ignore_eos_is_refused():
    with pytest.raises(RequestError, match="ignore_eos cannot be combined"):
        SamplingParams(ignore_eos=True, structured_outputs=StructuredOutputsParams(regex="a"))
