"""Checks a conversation, and brings it to the form that chat templates expect."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, TypeVar

from surefoot.errors import RequestError
from surefoot.multimodal.inputs import ImagePart
from surefoot.multimodal.parts import is_audio, is_image, read_clip, read_image

Messages = list[dict[str, Any]]
_Result = TypeVar("_Result", bound=Mapping[str, Any])

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # Clients and templates use any of these.

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Where clients of other APIs put content. Any other field that we do not know only describes the message.
_MEDIA_FIELD = re.compile(r"(\w+_)?(image|audio|video|file|attachment|document)s?(_(url|id|data|embed)s?)?", re.I)
# Claude Code opens its system prompt with this line. It differs in each request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")
# In a message's text, this and a number stand for an image. No client can guess it, and digits survive any filter.
_IMAGE_MARK = f"{secrets.randbits(100):031}"
IMAGE_MARKS = re.compile(rf"{_IMAGE_MARK}(\d{{7}})")


def normalize_messages(messages: object, keep_parts: bool = False, images: list[ImagePart] | None = None) -> Messages:
    """Return copies whose content is a string. Fields that are null are dropped, and harmless ones pass through.

    With `keep_parts` the content is a list of strings and clips instead. Images are added to `images`, and a mark
    with that number takes the place of each. Without that list, which `keep_parts` needs, they are left out.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    found = [] if images is None else images
    copies = [_normalize(message, f"messages[{index}]", keep_parts, found) for index, message in enumerate(messages)]
    if images is None and found:
        return [each | {"content": without_marks(each["content"])} for each in copies]
    return copies


def without_marks(text: str) -> str:
    """For a text that a client may see, who could otherwise forge them."""
    return IMAGE_MARKS.sub("", text)


def as_json(value: object, param: str = "messages") -> str:
    """For a part of a conversation that a prompt shows in JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.dumps(value, ensure_ascii=False)
    raise RequestError("A tool, a call or a document cannot be written as JSON. Give plain data.", param)


def in_order_of_calls(results: Iterable[_Result], calls: Sequence[Mapping[str, Any]]) -> list[_Result]:
    """Those that answer none of the calls come last."""
    order = {str(call.get("id")): place for place, call in enumerate(calls)}
    return sorted(results, key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))


def _normalize(message: object, where: str, keep_parts: bool, images: list[ImagePart]) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
        raise RequestError(f'{where} must be an object with a role, such as "user".', "messages")
    _refuse_other_content(message, where)
    role = message["role"].lower() if message["role"].lower() in _ROLES else message["role"]
    refusal = None if message.get("content") else message.get("refusal")
    match refusal or message.get("content"):
        case str(text):
            parts = [text]
        case list(parts):
            pass
        case None if role in ("assistant", "tool") or "content" in message:  # a turn of calls, or an empty result
            parts = []
        case _:
            raise RequestError(f"{where}.content must be a string or a list of text parts.", "messages")
    if role == "system" and any(map(_thought_in, parts)):  # Magistral's prompt shows how to think.
        marked = ((_thought_in(part), part, f"{where}.content[{index}]") for index, part in enumerate(parts))
        parts = ["".join(thought or _part_text(part, place) for thought, part, place in marked)]
    shown: list[Any] = []
    thoughts = []
    for index, part in enumerate(parts):
        match part:
            case {"type": "thinking", "thinking": str(thought)} if role == "assistant":
                thoughts.append(thought)
            case _ if keep_parts and is_audio(part):
                shown.append(read_clip(part, f"{where}.content[{index}]"))
            case _ if is_image(part):
                shown.append(f"{_IMAGE_MARK}{len(images):07}")
                images.append(read_image(part, f"{where}.content[{index}]"))
            case _:
                text = _part_text(part, f"{where}.content[{index}]")
                if (rest := _BILLING_LINE.sub("", text) if role == "system" else text) or not text:
                    shown.append(rest)
    content = shown if keep_parts else _joined(shown)
    # Clients send back the messages that they got, nulls and all, and templates test whether a field is defined.
    fields = {name: value for name, value in message.items() if value is not None} | {"role": role, "content": content}
    older_call = fields.pop("function_call", None)
    if calls := fields.pop("tool_calls", None) or (older_call and [{"type": "function", "function": older_call}]):
        if role != "assistant":
            raise RequestError(f"{where} has tool_calls, which only the assistant makes. Change its role.", "messages")
        if not isinstance(calls, list):
            raise RequestError(f"{where}.tool_calls must be a list.", "messages")
        fields["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if reasoning := next(filter(None, map(fields.get, REASONING_FIELDS)), None) or "\n".join(thoughts):
        fields |= dict.fromkeys(REASONING_FIELDS, reasoning)
    return fields


def _joined(texts: list[str]) -> str:
    """Texts get a line each. Nothing comes between an image and its neighbours."""
    runs = groupby(texts, lambda text: text.startswith(_IMAGE_MARK))
    return "".join(("" if is_image else "\n").join(run) for is_image, run in runs)


def _thought_in(part: object) -> str:
    match part:
        case {"type": "thinking", "thinking": str(thought)}:
            return f"[THINK]{thought}[/THINK]"
    return ""


def _refuse_other_content(fields: dict[Any, Any], where: str) -> None:
    for name, value in fields.items():
        if value and _MEDIA_FIELD.fullmatch(str(name)[:100]):
            raise RequestError(
                f"{where} has {name[:100]}, which the model cannot be shown. Remove it, or send it as content.",
                "messages",
            )


def _tool_call(call: object, where: str) -> dict[str, Any]:
    """The API carries arguments as JSON text, but templates expect an object, and would quote the text."""
    match call:
        case {"function": {"name": str()} as function} if isinstance(call, dict) and isinstance(function, dict):
            arguments = function.get("arguments") or {}
        case _:
            raise RequestError(
                f'{where} must have the form {{"function": {{"name": ..., "arguments": ...}}}}.', "messages"
            )
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a call that was botched or cut off stays text
            arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _part_text(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "text" | "input_text" | "output_text", "text": str(text), **others}:
            _refuse_other_content(others, where)
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError(
                f"{where} has the type {kind[:40]!r}, but only text, image and audio parts are supported.", "messages"
            )
        case _:
            raise RequestError(f'{where} must have the form {{"type": "text", "text": "..."}}.', "messages")
