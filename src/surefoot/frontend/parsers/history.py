"""The ids of calls, and earlier calls as a family's template needs them, whichever server or client made them."""

import hashlib
import re
import uuid
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any


class CallIds(Enum):
    RANDOM = auto()
    NINE_CHARACTERS = auto()  # Mistral's templates refuse any other.
    NUMBERED = auto()  # Kimi reads the function's name from the id, and counts through the conversation.

    def new(self, name: str, number: int) -> str:
        """`number` is that of the calls before it, in the whole conversation."""
        return self.fitted(f"call_{uuid.uuid4().hex[:24]}", name, number)

    def fitted(self, given: str, name: str, number: int) -> str:
        if self is CallIds.NUMBERED:
            return f"functions.{name}:{number}"
        if self is CallIds.NINE_CHARACTERS and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()[:9]
        return given


def calls_of(message: object) -> list[Any]:
    """Messages have not been checked yet. What is wrong with them is left for the tokenizer to refuse."""
    match message:
        case {"tool_calls": list(calls)}:
            return calls
    return []


def with_fitted_ids(messages: Sequence[Any], ids: CallIds) -> list[Any]:
    new_ids: dict[str, str] = {}  # Clients may use an id again, so a result belongs to the latest call that had it.
    fitted, number = [], 0
    for message in messages:
        calls = []
        for call in calls_of(message):
            match call:
                case {"id": str(given), "function": {"name": str(name)}}:
                    new_ids[given] = ids.fitted(given, name, number)
                    call = {**call, "id": new_ids[given]}
            calls.append(call)
            number += 1
        match message:
            case {"tool_call_id": str(given)} if given in new_ids:
                message = {**message, "tool_call_id": new_ids[given]}
        fitted.append({**message, "tool_calls": calls} if calls else message)
    return fitted
