"""Checks a conversation, and brings it to the form that chat templates expect."""

from typing import Any

from surefoot.errors import RequestError


def normalize_messages(messages: object) -> list[dict[str, Any]]:
    """Return copies whose content is a string. Other fields, such as `name` and `tool_calls`, pass through."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    return [_normalize(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _normalize(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
        raise RequestError(f'{where} must be an object with a role, such as "user".', "messages")
    match message.get("content"):
        case str(content):
            pass
        case list(parts):
            content = "\n".join(_part_text(part, f"{where}.content[{index}]") for index, part in enumerate(parts))
        case None if message["role"] == "assistant":  # a turn that only called tools
            content = ""
        case _:
            raise RequestError(f"{where}.content must be a string or a list of text parts.", "messages")
    return {**message, "content": content}


def _part_text(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError(f"{where} has the type {kind[:40]!r}, but only text parts are supported.", "messages")
        case _:
            raise RequestError(f'{where} must have the form {{"type": "text", "text": "..."}}.', "messages")
