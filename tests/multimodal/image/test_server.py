"""Images through `surefoot serve`, as the clients of its three APIs send them."""

import re

import pytest

from support.apis import anthropic_client, message, openai_client, prompt_tokens, respond, text_of
from support.families.vision import IMAGE_ID, QWEN3_5
from support.images import as_file, data_url, image_url, in_base64, noise, showing, tiny_vision
from support.serving import serving

PICTURE = noise(30, 24)
GREEDY = {"temperature": 0, "logit_bias": {str(token): -100 for token in range(4)}}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(PICTURE)}}
PART = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
LOUD = """
import surefoot.multimodal.image.processor as processor

def upright_rgb(image, real=processor.upright_rgb):
    print("decoded", (image := real(image)).tobytes()[:8].hex(), flush=True)
    return image

processor.upright_rgb = upright_rgb
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--served-model-name=tiny", "--cudagraph-capture-sizes=64", "--max-num-batched-tokens=64"]
    flags += ["--allowed-local-media-path", folder, "--allowed-media-domains", "a.invalid", "b.invalid"]
    with serving(
        tiny_vision(QWEN3_5), *flags, "--media-io-kwargs", '{"video": {"num_frames": -1}}', prelude=LOUD
    ) as server:
        yield server


def chat(server, messages, **body):
    reply = server.ask(messages=messages, max_tokens=8, **GREEDY, **body)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def in_responses(server, items, **body):
    reply = respond(server, input=items, max_output_tokens=8, **GREEDY, **body)
    return text_of(reply["output"][0]), reply["usage"]["input_tokens"]


def in_messages(server, messages, **body):
    reply = message(server, messages=messages, max_tokens=8, **GREEDY, **body)
    return reply["content"][0]["text"], prompt_tokens(reply)


def test_the_three_apis_agree(server, folder):
    expected = chat(server, showing(PICTURE, "What?"))
    assert chat(server, showing(noise(30, 24, 1), "What?"))[0] != expected[0]
    (folder / "a.png").write_bytes(as_file(PICTURE))
    by_url = {"type": "image", "source": {"type": "url", "url": (folder / "a.png").as_uri()}}
    assert in_responses(server, showing(PART, {"type": "input_text", "text": "What?"})) == expected
    assert in_messages(server, showing(BLOCK, "What?")) == in_messages(server, showing(by_url, "What?")) == expected
    counted = anthropic_client(server).messages.count_tokens(model="tiny", messages=showing(BLOCK, "What?"))
    tokens = server.http.post("/tokenize", json={"messages": showing(PICTURE, "What?")}).json()["tokens"]
    assert counted.input_tokens == len(tokens) == expected[1] and tokens.count(IMAGE_ID) == 20
    assert openai_client(server).models.list().data[0].input_modalities == ["text", "image"]
    assert server.metric("surefoot:encoded_images_total", runner="target") == 2
    assert server.metric("vllm:prefix_cache_hits_total") > 0


def test_an_image_in_a_tools_result(server):
    asking, call = showing("Look"), {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = showing("Here", PICTURE, role="tool")[0] | {"tool_call_id": "1"}
    expected = chat(server, [*asking, {"role": "assistant", "tool_calls": [call]}, result])
    assert expected[1] > 20 + chat(server, asking)[1]
    items = [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}]
    items += [
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Here"}, PART]}
    ]
    assert in_responses(server, [*asking, *items]) == expected
    use = showing({"type": "tool_use", "id": "1", "name": "f", "input": {}}, role="assistant")
    block = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Here"}, BLOCK]}
    assert in_messages(server, [*asking, *use, *showing(block)]) == expected


def test_mm_processor_kwargs_reach_every_api(server):
    smaller = {"mm_processor_kwargs": {"max_pixels": 4 * 36}}
    expected = chat(server, showing(PICTURE), **smaller)
    assert expected[1] == chat(server, showing(PICTURE))[1] - 18
    assert in_responses(server, showing(PART), **smaller) == in_messages(server, showing(BLOCK), **smaller) == expected


def test_truncation_drops_old_images(server):
    turns = [each for _ in range(30) for each in (*showing(PART), {"role": "assistant", "content": "Yes."})]
    assert 300 < in_responses(server, [*turns, *showing("And?")], truncation="auto")[1] < 512


def test_truncation_decodes_no_image_twice(server):
    parts = [PART | {"image_url": data_url(noise(30, 24, seed))} for seed in range(30)]
    items = [each for part in parts for each in (*showing(part), {"role": "assistant", "content": "Yes."})]
    before = len(server.log)
    reply = server.http.post("/v1/responses", json={"input": items[:-1], "truncation": "auto", "max_output_tokens": 1})
    decoded = re.findall(r"decoded (\w+)", server.log[before:])
    assert reply.status_code == 200 and 1 < len(decoded) == len(set(decoded)) < 30


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat/completions", {"messages": showing(as_file(PICTURE)[:200])}, "damaged or incomplete"),
        ("chat/completions", {"messages": showing(image_url("http://c.invalid/a"))}, "--allowed-media-domains"),
        ("chat/completions", {"messages": showing(*[PICTURE] * 30)}, "maximum context length"),
        ("chat/completions", {"messages": showing(PICTURE), "media_io_kwargs": {"image": {"a": 1}}}, "media_io_kwargs"),
        ("responses", {"input": showing({"type": "input_image", "file_id": "a"})}, "stores no files"),
        ("responses", {"input": showing(PART | {"image_url": "data:,AAAA"})}, "is not a JPEG"),
        ("messages", {"messages": showing(BLOCK | {"source": {"type": "file"}})}, "No file is stored"),
        ("messages", {"messages": showing(BLOCK | {"source": {"type": "base64", "data": "!"}})}, "not base64"),
    ],
)
def test_refusals(server, route, body, words):
    response = server.http.post(f"/v1/{route}", json=body | {"max_tokens": 1} if route == "messages" else body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]
    assert "Traceback" not in server.log
