"""What is taken as in vLLM: loose types, fields that have no effect, and values that clients send for "none"."""

import logging
import typing

import pytest
from openai.types import completion_create_params
from openai.types.audio import transcription_create_params
from openai.types.chat import completion_create_params as chat_create_params

from surefoot.errors import RequestError
from surefoot.server import wire
from surefoot.server.openai.requests import ChatFields, CompletionFields
from surefoot.server.openai.transcriptions import TranscriptionForm
from surefoot.server.tokenize import TokenizeChat

PROMPT = {"prompt": "a", "max_tokens": 3, "seed": 1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"messages": HELLO, "max_tokens": 3, "seed": 1, "ignore_eos": True}


def ids(server, body):
    return server.ask(**body, return_token_ids=True)["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("loose", "plain"),
    [
        ({"max_tokens": 3.0}, {}),
        ({"max_tokens": "3", "seed": "1", "ignore_eos": "true", "stream": "false", "n": 1.0}, {}),
        ({"temperature": "0.7", "top_k": "5", "echo": 0}, {"temperature": 0.7, "top_k": 5}),
        (
            {"logit_bias": {"70": "9"}, "allowed_token_ids": [70.0, "71"]},
            {"logit_bias": {"70": 9}, "allowed_token_ids": [70, 71]},
        ),
        ({"prompt": [[5.0, 6]]}, {"prompt": [5, 6]}),
        ({"model": ""}, {}),
        ({"top_p": 0, "temperature": 1.5}, {"temperature": 0}),
    ],
)
def test_a_loose_spelling_is_the_plain_one(server, loose, plain):
    assert ids(server, PROMPT | loose) == ids(server, PROMPT | plain)


@pytest.mark.parametrize("body", [PROMPT, CHAT])
def test_what_cannot_change_the_answer_is_taken(server, body):
    others = {
        "chat_id": "c1",
        "verbosity": "medium",
        "prompt_cache_options": {"ttl": "30m"},
        "stream_interval": 4,
        "spaces_between_special_tokens": False,
        "length_penalty": 0.5,
        "best_of": 1,
        "use_beam_search": "false",
        "thinking_token_budget": -1,
        "mm_processor_kwargs": {"fps": 2},
        "stream_options": {"other": 1},
        "response_format": {"type": "text", "other": 1},
        "structured_outputs": {"json_object": False, "_backend": "auto", "disable_any_whitespace": True},
    }
    assert ids(server, body | others) == ids(server, body)
    assert server.log.count("'chat_id', which has no effect") == 1
    assert server.stream(**body, prompt_logprobs=0)[-1]["choices"][0]["finish_reason"] == "length"


def test_the_small_routes_are_as_loose(server):
    tokens = server.http.post("/tokenize", json={"prompt": "ab", "add_special_tokens": "false", "other": 1}).json()
    loose = {"tokens": [float(token) for token in tokens["tokens"]], "other": 1}
    assert server.http.post("/detokenize", json=loose).json() == {"prompt": "ab"}


def test_the_seed_minus_one_is_no_seed(server):
    def replies(seed):
        return {tuple(ids(server, PROMPT | {"seed": seed, "temperature": 100, "max_tokens": 8})) for _ in range(3)}

    assert (len(replies(-1)), len(replies(-2))) == (3, 1)


def test_truncation_from_either_side(server):
    body = PROMPT | {"prompt": [5, 6, 7, 8], "return_token_ids": True}
    for side, kept in (("right", [5, 6, 7]), ("left", [6, 7, 8]), (None, [6, 7, 8])):
        cut = server.ask(**body, truncate_prompt_tokens=3, truncation_side=side)
        plain = server.ask(**body | {"prompt": kept})
        assert cut["choices"][0]["prompt_token_ids"] == kept
        assert (cut["choices"], cut["usage"]) == (plain["choices"], plain["usage"])
    cut, plain = (server.ask(**CHAT, return_token_ids=True, truncate_prompt_tokens=kept) for kept in (7, None))
    assert cut["prompt_token_ids"] == plain["prompt_token_ids"][-7:]


def test_the_prompts_text_comes_once(server, reference_llm):
    text = reference_llm.chat(HELLO)[0].prompt
    assert server.ask(**CHAT, return_prompt_text=True)["prompt_text"] == text
    first, *rest = server.stream(**CHAT, return_prompt_text=True, n=2)
    assert first["prompt_text"] == text
    assert not any("prompt_text" in each for each in (*rest, server.ask(**CHAT)))


def test_the_log_names_few_fields_once_each_and_as_text(monkeypatch, caplog):
    monkeypatch.setattr(wire, "_ignored_names", set())
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            CompletionFields.parse(PROMPT | {"temprature": 0, "a\n\x1b[2J" + "b" * 1000: "private"})
        odd, misspelt = caplog.messages
        assert "Did it mean temperature?" in misspelt
        assert odd.isprintable()
        assert len(odd) < 200
        for number in range(wire.MOST_IGNORED_NAMES):
            CompletionFields.parse(PROMPT | {f"field{number}": 1})
    assert len(caplog.messages) == wire.MOST_IGNORED_NAMES
    assert "No further ones" in caplog.messages[-1]
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    ("form", "theirs"),
    [
        (ChatFields, chat_create_params.CompletionCreateParamsStreaming),
        (CompletionFields, completion_create_params.CompletionCreateParamsStreaming),
        (TranscriptionForm, transcription_create_params.TranscriptionCreateParamsStreaming),
    ],
)
def test_each_of_openais_fields_is_taken_refused_or_harmless(form, theirs):
    harmless = {"metadata", "prediction", "safety_identifier", "service_tier", "store", "user"}
    others = typing.get_type_hints(theirs).keys() - form.model_fields.keys() - form.lacking.keys() - harmless
    assert [name for name in others if not name.startswith("prompt_cache_")] == []


def test_what_would_change_a_prompt_or_a_transcription_is_refused():
    with pytest.raises(RequestError, match="chat_template is not supported"):
        TokenizeChat.parse({"messages": HELLO, "chat_template": "{{ 1 }}"})
    assert TranscriptionForm.parse({"file": b"", "n": "1", "chunking_strategy": "auto", "other": "x"}).file == b""
    for name in ("n", "chunking_strategy[type]", "keywords[]"):
        with pytest.raises(RequestError, match="is not supported") as refusal:
            TranscriptionForm.parse({"file": b"", name: "2"})
        assert refusal.value.param == name
