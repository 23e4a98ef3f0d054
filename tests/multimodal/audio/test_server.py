"""Audio through `surefoot serve`, as the openai client and vLLM's users send it."""

import base64
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.audio import Pipe, as_file, input_audio, saying, sound, through_ffmpeg
from support.engines import REFERENCE, client_of, engine_for, play
from support.families import tiny_family
from support.families.voxtral import VOXTRAL, WINDOW_TOKENS
from support.serving import events, serving
from surefoot import SamplingParams
from surefoot.multimodal.audio.decoding import decode
from surefoot.multimodal.inputs import Clip
from surefoot.tokenizer.chat import Chat, Marker

ROUTE = "/v1/audio/transcriptions"
FILE = as_file(sound(1.2, rate=44100), 44100, "FLAC")
ENCODED = base64.b64encode(FILE).decode()
GREEDY = {"temperature": 0, "max_tokens": 6}
SHORT = {"max_completion_tokens": 6}
# Room for the features of 30 windows.
LITTLE_ROOM = "import surefoot.server.app as app; app.MAX_BYTES_OF_ALL_FEATURES = 30 * 80 * 20 * 4"


@pytest.fixture(scope="module")
def server():
    flags = ["--served-model-name", "tiny", "--cudagraph-capture-sizes", 64, "--max-num-batched-tokens", 64]
    with serving(tiny_family(VOXTRAL), *flags, prelude=LITTLE_ROOM) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def expected():
    """The reference run's text, for FILE and these pieces after it."""
    with engine_for(tiny_family(VOXTRAL), **REFERENCE) as engine:

        def text(*pieces, **sampling):
            opening = [*map(Marker, ("<s>", "[INST]", "[BEGIN_AUDIO]")), Clip(FILE, "file")]
            rest = [Marker(piece) if piece.startswith("[") else piece for piece in pieces]
            prompt = client_of(engine).inputs.encode_chat(Chat.of(opening + rest))
            return play(engine, [(prompt, SamplingParams(**GREEDY | sampling))])[0].text

        yield text


def asking(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "Who?"}]}]


def audio_url(url):
    return {"type": "audio_url", "audio_url": {"url": url}}


def test_chats_in_every_spelling_at_once(server, client, expected):
    parts = [
        input_audio(FILE),
        audio_url(f"data:audio/flac;base64,{ENCODED}"),
        audio_url(f"data:application/octet-stream;base64,{base64.urlsafe_b64encode(FILE).decode().rstrip('=')}"),
        {"type": "input_audio", "input_audio": {"data": base64.encodebytes(FILE).decode(), "format": "mp3"}},
    ]

    def reply(part):
        return client.chat.completions.create(model="tiny", messages=asking(part), extra_body={"echo": True}, **GREEDY)

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(reply, parts))
    assert {each.choices[0].message.content for each in replies} == {expected("Who?", "[/INST]")}
    count = server.http.post("/tokenize", json={"messages": asking(parts[0])}).json()["count"]
    assert replies[0].usage.prompt_tokens == count == 8 + 2 * WINDOW_TOKENS
    report = server.http.get("/graphs").json()
    assert report["runners"]["target"]["steps"]["eager"] == report["audio_encoders"]["target"]["graphs"] == 0
    assert server.metric("surefoot:audio_windows_total") == report["audio_encoders"]["target"]["windows"] == 2
    assert "audio encoder runs outside graphs" in server.log


def test_transcriptions(client, expected):
    def transcribe(**fields):
        return client.audio.transcriptions.create(model="tiny", file=FILE, extra_body=SHORT | {"seed": 3}, **fields)

    plain, whole = expected("[/INST]", "[TRANSCRIBE]"), transcribe()
    assert (whole.text, whole.usage.seconds, whole.finish_reason) == (plain, 2, "length")
    with pytest.raises(openai.BadRequestError, match=r"max_completion_tokens after 6 tokens.* json"):
        transcribe(response_format="text", prompt="")
    drawn = ({"model": "tiny", "file": FILE, "temperature": 100, "extra_body": {"seed": seed}} for seed in range(20))
    create = client.audio.transcriptions.create
    ending = next(fields for fields in drawn if create(**fields).finish_reason == "stop")
    assert create(response_format="text", **ending) == create(**ending).text
    hinted = expected("Zoë", "[/INST]", "lang:fr", "[TRANSCRIBE]", temperature=0.8, seed=3)
    assert transcribe(language="fr-CA", prompt="Zoë", temperature=0.8).text == hinted != plain
    *deltas, done = transcribe(stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"} and done.type == "transcript.text.done"
    assert "".join(each.delta for each in deltas) == done.text == plain


def test_a_recording_in_webm_with_empty_fields_as_a_web_form_sends_them(server):
    def transcribe(data, **fields):
        response = server.http.post(ROUTE, data=SHORT | fields, files={"file": ("blob", data)})
        assert response.status_code == 200, response.text
        return response.json()

    recording = through_ffmpeg(sound(1), "webm", "libopus", Pipe())
    plain = transcribe(as_file(decode(recording, 16000, 32000)))
    assert transcribe(recording) == transcribe(recording, language="", temperature="", model="", stream="") == plain


def test_a_stream_as_vllm_writes_it(server, expected):
    fields = {"stream": "True", "stream_include_usage": "true", **SHORT}
    *chunks, last = events(server.http.post(ROUTE, data=fields, files={"file": FILE}).iter_lines())
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["delta"]["content"] for choice in choices) == expected("[/INST]", "[TRANSCRIBE]")
    assert [choice["finish_reason"] for choice in choices[-2:]] == [None, "length"]
    assert last["usage"]["completion_tokens"] == 6


@pytest.mark.parametrize(
    ("fields", "file", "status", "cause"),
    [
        ({}, b"", 400, "The audio in file is empty"),
        ({}, FILE[:9000], 400, "cut off"),
        ({}, as_file(sound(41, rate=1000), 1000), 400, "context length is 512 tokens, which leaves room for 40 s"),
        ({}, as_file(sound(25, rate=1000), 1000), 429, "decoded images and audio"),
        ({}, bytes(33 << 20), 413, "32 MiB"),
        ({"model": "other"}, FILE, 404, "does not exist"),
        ({"response_format": "srt"}, FILE, 400, "response_format must be 'json' or 'text'"),
        ({"timestamp_granularities[]": ["word", "segment"]}, FILE, 400, "timestamp_granularities[] is not supported"),
        ({"language": "English"}, FILE, 400, "two letters"),
        ({"language": ["en", "fr"]}, FILE, 400, "language twice"),
        ({"temperature": "nan"}, FILE, 400, "temperature must be a finite number"),
        ({"temperature": "-1"}, FILE, 400, "temperature"),
        ({"prompt": b"\xff"}, FILE, 400, "prompt is not UTF-8"),
        ({"prompt": "a" * 70000}, FILE, 400, "limit of 64 KiB"),
        ({str(number): "" for number in range(70)}, FILE, 400, "limit of 64 parts"),
        ({"file": "audio.wav"}, None, 400, "multipart/form-data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_transcription_gets_its_cause(server, fields, file, status, cause):
    response = server.http.post(ROUTE, data=fields, files=None if file is None else {"file": file})
    assert response.status_code == status and cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": asking(audio_url("https://example.invalid/a.wav"))}, "--allowed-media-domains"),
        ({"messages": asking(audio_url("file:///nowhere/a.wav"))}, "--allowed-local-media-path"),
        ({"messages": asking(audio_url("data:audio/wav;base64,<é>"))}, "is not base64"),
        ({"messages": asking({"type": "input_audio"})}, "must have the form"),
        ({"messages": saying("a", b"RIFF")}, "The audio in messages[0].content[1] is not in a supported format"),
        ({"messages": saying(*[sound(0.01)] * 47)}, "each clip counts as a multiple of 0.8 s"),
        ({"messages": [{"role": "system", "content": "a"}, *saying(FILE)]}, "no system message"),
        ({"messages": [{"role": "assistant", "content": [input_audio(FILE)]}]}, "Only a user's message"),
        ({"messages": saying(FILE), "truncate_prompt_tokens": 5}, "cannot be truncated"),
        ({"messages": saying(FILE), "mm_processor_kwargs": {"sampling_rate": 8000}}, "Leave out mm_processor_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_gets_its_cause(server, body, cause):
    response = server.post(**body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_form_that_is_cut_off(server):
    body = b'--a\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + FILE
    response = server.http.post(ROUTE, content=body, headers={"content-type": "multipart/form-data; boundary=a"})
    assert response.status_code == 400 and "cut off" in response.text
