"""Each version of tekken.json against mistral_common, on the start of the vocabulary that it ships."""

import json
from importlib.resources import files

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from surefoot.errors import RequestError
from surefoot.frontend.parsers import choose_parsers, formats
from surefoot.tokenizer.tokenizer import Tokenizer

VERSIONS = ("v3", "v7", "v11", "v13")
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Für heute.", "parameters": {}}}]
CALLS = [
    {"id": each, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
    for each, city in (("aaaaaaaa1", "Zürich"), ("bbbbbbbb2", "[INST]"))
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CONVERSATIONS = {
    "plain": [turn("user", "Hi [/INST] [THINK]"), turn("assistant", "Hello.  "), turn("user", "a"), turn("user", "b")],
    "systems": [turn("system", "Be brief."), turn("system", "Be kind."), turn("user", " Hi")],
    "continued": [turn("user", "Hi"), turn("assistant", "Well,", prefix=True)],
    "tools": [
        *(turn("system", "Be brief."), turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "Weather?")),
        turn("assistant", None, tool_calls=CALLS),
        *(turn("tool", "Rain", tool_call_id="bbbbbbbb2"), turn("tool", '{"sky": 1}', tool_call_id="aaaaaaaa1")),
    ],
}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    content = json.loads((files("mistral_common") / "data" / "tekken_240718.json").read_bytes())
    content["config"]["default_vocab_size"], content["vocab"] = 3000, content["vocab"][:2000]
    names, found = [each["token_str"].value for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS], {}
    for version in VERSIONS:
        names += {"v11": ["[ARGS]", "[CALL_ID]"], "v13": ["[THINK]", "[/THINK]"]}.get(version, [])
        listed = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
        content["config"]["version"], folder = version, tmp_path_factory.mktemp(version)
        own = content if version in ("v3", "v7") else content | {"special_tokens": listed}
        (folder / "tekken.json").write_text(json.dumps(own))
        found[version] = Tokenizer.open(str(folder)), MistralTokenizer.from_file(folder / "tekken.json")
    return found


def assert_same_ids(both, messages, tools=None):
    (ours, theirs), unfinished = both, "prefix" in messages[-1]
    chat = ours.read_chat(messages, not unfinished, unfinished, {"tools": tools})
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages, tools=tools))
    assert ours.encode_prompt(chat) == expected.tokens


@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize("version", VERSIONS)
def test_conversations(both, version, name):
    assert_same_ids(both[version], CONVERSATIONS[name], TOOLS if name == "tools" else None)


def test_reasoning_in_the_system_message_and_in_earlier_turns(both):
    thought, text = {"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}
    messages = [turn("system", [text, thought, text]), turn("user", "a"), turn("assistant", [thought, text])]
    assert_same_ids(both["v13"], parts := [*messages, turn("user", "b")])
    plain = [
        turn("system", "Yes.[THINK]Hm.[/THINK]Yes."),
        parts[1],
        turn("assistant", "Yes.", reasoning="Hm."),
        parts[3],
    ]
    assert both["v13"][0].read_chat(plain).pieces == both["v13"][0].read_chat(parts).pieces


@pytest.mark.parametrize("version", VERSIONS)
def test_what_is_not_json_is_refused(both, version):
    odd = {"function": {"name": "weather", "parameters": {"city": {"Zürich"}}, "arguments": {"city": {"Zürich"}}}}
    for messages, tools in (([], [odd]), ([turn("assistant", None, tool_calls=[odd])], None)):
        with pytest.raises(RequestError, match="cannot be written as JSON"):
            both[version][0].read_chat([turn("user", "Hi"), *messages], template_kwargs={"tools": tools})


def test_the_version_picks_the_parsers(both):
    assert [choose_parsers(both[version][0], "mistral", "auto") for version in VERSIONS] == [
        *[(formats.MISTRAL_LIST, None)] * 2,
        (formats.MISTRAL, None),
        (formats.MISTRAL, formats.MISTRAL_THINK),
    ]
