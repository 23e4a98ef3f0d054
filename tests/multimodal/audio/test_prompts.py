"""Prompts against mistral_common's, with the vocabulary of Mistral's that it ships."""

import base64
import json
import random
import sys
from importlib.resources import files
from types import SimpleNamespace

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.transcription.request import TranscriptionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from support.audio import as_file, saying, sound
from support.families import tiny_family
from support.families.voxtral import VOXTRAL, write_tekken
from surefoot import LLM, ConfigError, RequestError, SamplingParams
from surefoot.checkpoint.config import Config
from surefoot.config.options import EngineOptions
from surefoot.frontend.chat import ChatRequest, ToolUse, plan_replies
from surefoot.frontend.input_processor import InputProcessor
from surefoot.frontend.output_processor import OutputProcessor
from surefoot.frontend.parsers.history import with_fitted_ids
from surefoot.multimodal.audio.config import AudioConfig
from surefoot.multimodal.audio.processor import AudioProcessor
from surefoot.multimodal.inputs import Clip
from surefoot.outputs import CompletionOutput
from surefoot.tokenizer.mistral import transcription
from surefoot.tokenizer.tokenizer import Tokenizer

WORDS = 20_000  # Of its 130,000, which take seconds to load.
SHORT, LONG = as_file(sound(0.2)), as_file(sound(30.1, rate=8000), 8000)
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Zürich"}'}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tekken")
    content = json.loads((files("mistral_common") / "data" / "tekken_240911.json").read_bytes())
    content["config"]["default_vocab_size"], content["vocab"] = WORDS, content["vocab"][:WORDS]
    del content["image" if "image" in content else "multimodal"]
    write_tekken(folder, content, 30.0)
    return Tokenizer.open(str(folder)), MistralTokenizer.from_file(folder / "tekken.json")


def ids_of(tokenizer, chat):
    info = SimpleNamespace(audio=AudioConfig.read(Config({}), 24), max_model_len=32768, vocab_size=WORDS)
    return InputProcessor(info, tokenizer, EngineOptions(model="unused")).encode_chat(chat).token_ids


def test_text(both):
    ours, theirs = both
    generator = random.Random(0)
    bits = [*"aeinrst  \n\t.'/0", "the", "ing", "É", "ß", "日本語", "привет", "🙂", "\r\n", "[INST]", "</s>", "[AUDIO]"]
    for _ in range(300):
        text = "".join(generator.choices(bits, k=generator.randrange(40)))
        assert ours.encode(text) == theirs.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
        assert ours.decode(ours.encode(text)) == text
    assert ours.eos_token_id == 2 and ours.special_ids == set(range(1000))


@pytest.mark.parametrize(
    ("messages", "more"),
    [
        (saying(SHORT), {}),
        (saying("Is [AUDIO] this", LONG, SHORT, "or [/INST] that?"), {}),
        ([*saying(SHORT, "a"), *saying("b"), turn("assistant", "Yes.  "), *saying("c", SHORT)], {}),
        ([turn("system", "Be brief."), turn("user", " Hi"), turn("user", "there")], {}),
        ([turn("user", "Hi"), turn("assistant", "Well,", prefix=True)], {}),
        (
            [
                *(turn("user", "Hi"), turn("assistant", "Hello"), *saying(SHORT)),
                *(turn("assistant", None, tool_calls=[CALL]), turn("tool", '{"sky": 1}', tool_call_id=CALL["id"])),
            ],
            {"tools": [TOOL]},
        ),
    ],
)
def test_conversations(both, messages, more):
    ours, theirs = both
    unfinished = "prefix" in messages[-1]
    chat = ours.read_chat(messages, not unfinished, unfinished, {"tools": more.get("tools")})
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages, **more))
    assert ids_of(ours, chat) == expected.tokens


def test_a_call_that_was_read_can_be_sent_back(both):
    """Beside it is one whose id another server made."""
    ours, theirs = both
    chat = ChatRequest(messages=[turn("user", "Hi")], tools=[TOOL], tool_choice="auto")
    layout = plan_replies(chat, ToolUse.of(chat), "", ours, skips_special=True).layout
    reply = '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Zürich"}, "id": "abcdefghi"}]'
    read, _ = OutputProcessor(layout, str).push(CompletionOutput(0, reply, finish_reason="stop"))
    ids = [read.id, "toolu_01A09q90qw90lq917835lq9"]
    calls = [{"id": each, "type": "function", "function": {"name": read.name, "arguments": read.text}} for each in ids]
    results = [turn("tool", "Sun", tool_call_id=each) for each in ids]
    messages = [*chat.messages, turn("assistant", None, tool_calls=calls), *results]
    fitted = with_fitted_ids(messages, layout.tools.ids)
    assert fitted[2] == results[0]
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=fitted, tools=[TOOL]))
    assert ids_of(ours, ChatRequest(messages=messages, tools=[TOOL]).render(ours)) == expected.tokens


@pytest.mark.parametrize("language", [None, "fr"])
def test_transcriptions(both, language):
    ours, theirs = both
    request = TranscriptionRequest(audio={"data": base64.b64encode(LONG).decode(), "format": "wav"}, language=language)
    assert ids_of(ours, transcription(Clip(LONG, "file"), language, "")) == theirs.encode_transcription(request).tokens


def test_a_prompt_has_at_most_forty_minutes():
    audio_processor = AudioProcessor(AudioConfig.read(Config({}), 24), 1 << 17)
    with pytest.raises(RequestError, match="A prompt may have 2,400 s"):
        audio_processor.process([Clip(as_file(sound(2401, rate=1000), 1000, "FLAC"), "file")], 1 << 17, "file")


def test_a_released_folder_and_a_fine_tune_with_a_template(tmp_path):
    model, greedy = tiny_family(VOXTRAL), SamplingParams(temperature=0, max_tokens=4)
    for name in ("config.json", "tekken.json"):
        (tmp_path / name).symlink_to(model / name)
    shard = "model-00001-of-00001.safetensors"
    (tmp_path / shard).symlink_to(model / "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": shard}}))
    (tmp_path / "consolidated.safetensors").write_text("Never opened.")
    with LLM(tmp_path, enforce_eager=True) as llm:
        (released,) = llm.chat(saying(SHORT, "[AUDIO]?"), greedy)
        sizing = {"mm_processor_kwargs": {"sampling_rate": 8000}}
        assert llm.chat(saying("?"), greedy, **sizing)[0].outputs == llm.chat(saying("?"), greedy)[0].outputs
        with pytest.raises(RequestError, match="Leave out mm_processor_kwargs"):
            llm.chat(saying(SHORT), greedy, **sizing)
    assert released.prompt == "<s>[INST][BEGIN_AUDIO][AUDIO][AUDIO]?[/INST]"
    Tokenizer.open(str(model))._backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("[INST]{{ messages[0].content }}")
    with LLM(tmp_path, enforce_eager=True) as llm:
        tuned, text = llm.chat([saying(SHORT, "[AUDIO]?"), saying("?")], greedy)
    assert tuned == released and text.prompt_token_ids == [3, 40 + ord("?")]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda content: content["config"].update(version="v99"), 'version is "v99"'),
        (lambda content: content.pop("vocab"), "lacks the field 'vocab'"),
        (lambda content: content["vocab"].pop(0), "some bytes have no token"),
    ],
)
def test_a_bad_tekken_file_is_refused(tmp_path, edit, cause):
    edit(content := json.loads((tiny_family(VOXTRAL) / "tekken.json").read_text()))
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=cause):
        Tokenizer.open(str(tmp_path))


def test_audio_is_refused_where_it_cannot_be_heard(tiny, monkeypatch):
    model = tiny_family(VOXTRAL)
    for tokenizer in (None, model):
        with LLM(tiny, tokenizer=tokenizer, enforce_eager=True) as llm:
            with pytest.raises(RequestError, match="no audio encoder"):
                llm.chat(saying(SHORT))
            assert "audio_encoders" not in llm.graph_report()
    with pytest.raises(RequestError, match="cannot be placed by --chat-template"):
        Tokenizer.open(str(model), chat_template="{{ 1 }}").read_chat(saying(SHORT))
    monkeypatch.setitem(sys.modules, "av", None)
    with LLM(model, enforce_eager=True) as llm:
        with pytest.raises(RequestError, match=r"pip install 'surefoot\[audio\]'"):
            llm.chat(saying(SHORT))
        assert llm.chat(saying("Text needs nothing."))[0].outputs[0].token_ids
