"""Asks the Responses and Messages APIs, whole and streamed, and holds the replies to the types of their SDKs."""

import json
from collections import Counter
from copy import copy

import anthropic
import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support.serving import PATIENCE_SECONDS
from surefoot.errors import RequestError
from surefoot.tokenizer.tokenizer import Tokenizer

_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


def openai_client(server, key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, http_client=direct, max_retries=0)


def anthropic_client(server, key="unused"):
    direct = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, http_client=direct, max_retries=0, timeout=PATIENCE_SECONDS
    )


def named_events(text):
    """Each is named after its type."""
    assert text.isascii()
    events = []
    for event in filter(None, text.split("\n\n")):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def _without(value, *names):
    if isinstance(value, dict):
        return {name: _without(item, *names) for name, item in value.items() if name not in names}
    return [_without(item, *names) for item in value] if isinstance(value, list) else value


def _whole_and_events(server, route, body):
    whole, streamed = (server.http.post(route, json=body | {"stream": stream}) for stream in (False, True))
    assert (whole.status_code, streamed.status_code) == (200, 200), whole.text
    return whole.json(), named_events(streamed.text)


def respond(server, **body):
    """The whole response, which the events of the stream must add up to."""
    whole, events = _whole_and_events(server, "/v1/responses", {"seed": 1, **body})
    Response.model_validate(whole)
    for number, event in enumerate(events):
        assert _RESPONSE_EVENT.validate_python(event).sequence_number == number
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{whole['status']}"
    last = events[-1]["response"]
    varying = "id", "call_id", "created_at", "completed_at", "cached_tokens"
    assert _without(last, *varying) == _without(whole, *varying)
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last["output"]
    for index, item in enumerate(last["output"]):
        deltas = [event for event in events if event.get("item_id") == item["id"] and "delta" in event]
        assert {event["output_index"] for event in deltas} <= {index}
        assert "".join(event["delta"] for event in deltas) == text_of(item)
    return whole


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def message(server, **body):
    """The whole message, which the SDK must also make of the stream."""
    body = {"model": "", "max_tokens": 300, "seed": 1, **body}
    whole, events = _whole_and_events(server, "/v1/messages", body)
    anthropic.types.Message.model_validate(whole)
    snapshot, buffers = None, {}
    for event in map(_MESSAGE_EVENT.validate_python, events):
        snapshot = anthropic.lib.streaming._messages.accumulate_event(
            event=event, current_snapshot=snapshot, json_bufs=buffers
        )
    kinds = [event["type"] for event in events if event["type"] != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * len(whole["content"])
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]
    streamed = snapshot.to_dict()
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    varying = "id", "stop_details", "input_tokens", "cache_read_input_tokens"
    assert _without(streamed, *varying) == _without(whole, *varying)
    return whole


def prompt_tokens(message):
    return message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]


def corrupted(value):
    """Copies of it in each of which one value, at any depth, is missing or has another type."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        for other in (None, 7, "", "a", [], [7], {}, {"type": []}, *corrupted(item)):
            (changed := copy(value))[key] = other
            yield changed
        del (changed := copy(value))[key]
        yield changed


def outcomes(fields, body, model):
    """How many corrupted bodies give a prompt, and how many a refusal. Anything else is raised."""
    tokenizer, counts = Tokenizer.open(str(model)), Counter()
    for each in corrupted(body):
        try:
            fields.parse(each).chat_fields().chat().render(tokenizer)
            counts["prompt"] += 1
        except RequestError:
            counts["refusal"] += 1
    return counts
