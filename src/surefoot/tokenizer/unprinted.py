"""Finds what a chat template would leave out of a conversation, and writes that in where it is printed."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from surefoot.errors import RequestError
from surefoot.tokenizer.chat_template import ChatTemplate, TemplateError
from surefoot.tokenizer.messages import Messages, as_json, in_order_of_calls, without_marks

# A trial run has a numbered tag at the end of each text. Digits survive any filter.
_TAG = "9071426385"
_TAGGED = re.compile(rf"{_TAG}(\d{{8}})")
_LISTS = ("tools", "documents")
# After the lists and the tools' results, a developer's message may become the system's, join one, and be the user's.
_MOST_TRIALS = 6
_PLAIN_CALL = '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'

# "content" or "tool_calls" and the index of a message, or "tools" or "documents" and the index of one.
_Place = tuple[str, int]


def with_everything_printed(
    template: ChatTemplate, messages: Messages, variables: Mapping[str, Any], example_call: str | None
) -> Messages:
    """`example_call` is for a template that has a format of calls, and yet does not list the tools."""
    if any(len(message.get("tool_calls", ())) > 1 for message in messages) and template.takes_one_call_a_turn:
        messages = _with_a_turn_for_each_call(messages)
    described: set[_Place] = set()
    for _ in range(_MOST_TRIALS):
        if not (lost := _unprinted(template, messages, variables) - described):
            return messages
        tools, documents = (_lost_items(name, variables, lost) for name in _LISTS)
        if preamble := describe(tools, documents, example_call):
            described |= {place for place in lost if place[0] in _LISTS}
            messages = _with_preamble(template, messages, preamble)
        else:
            left_out, messages = messages[min(index for _, index in lost)], _moved(messages, lost)
    raise RequestError(
        f"The chat template leaves out a message of the role {left_out['role']}, which starts "
        f"{without_marks(left_out['content'])[:40]!r}. Remove or move it, or give another template with "
        "--chat-template.",
        "messages",
    )


def describe(tools: Iterable[object], documents: Iterable[object], example_call: str | None = None) -> str:
    paragraphs = []
    if lines := "".join(f"{as_json(tool)}\n" for tool in tools):
        how = f"To call one, write:\n{example_call or _PLAIN_CALL}"
        paragraphs.append(f"You may call these functions:\n<tools>\n{lines}</tools>\n{how}")
    if lines := "".join(f"{as_json(document)}\n" for document in documents):
        paragraphs.append(f"You may use these documents:\n<documents>\n{lines}</documents>")
    return "\n\n".join(paragraphs)


def _unprinted(template: ChatTemplate, messages: Messages, variables: Mapping[str, Any]) -> set[_Place]:
    places: list[_Place] = []

    def tagged(item: Any, key: str | None, place: _Place) -> Any:
        if not isinstance(item, Mapping) or not isinstance(item.get(key), str):
            return item
        places.append(place)
        return {**item, key: f"{item[key]}{_TAG}{len(places) - 1:08}"}

    def named(item: Any, place: _Place) -> Any:
        if isinstance(item, Mapping) and "function" in item:
            return {**item, "function": tagged(item["function"], "name", place)}
        return tagged(item, "name", place)

    def tagged_message(index: int, message: dict[str, Any]) -> Any:
        if calls := message.get("tool_calls"):  # Many formats have no room for text beside a call.
            return message | {"tool_calls": [named(call, ("tool_calls", index)) for call in calls]}
        return tagged(message, "content", ("content", index)) if message["content"].strip() else message

    trial = dict(variables)
    if tools := variables.get("tools"):
        trial["tools"] = [named(tool, ("tools", index)) for index, tool in enumerate(tools)]
    if documents := variables.get("documents"):
        trial["documents"] = [
            tagged(each, _longest_field(each), ("documents", index)) for index, each in enumerate(documents)
        ]
    try:
        text = template.render([tagged_message(*each) for each in enumerate(messages)], trial)
    except TemplateError:
        if misplaced := {("content", index) for index in _misplaced_system(template, messages)}:
            return misplaced
        if "tool" in template.roles:
            return set()  # The real run gives the template's own reason.
        # One that is older than tools may insist that the user and the assistant take turns.
        return {("content", index) for index, message in enumerate(messages) if message["role"] == "tool"}
    printed = set(map(int, _TAGGED.findall(text)))
    return {place for number, place in enumerate(places) if number not in printed}


def _misplaced_system(template: ChatTemplate, messages: Messages) -> Iterator[int]:
    place = "first"
    for index, message in enumerate(messages):
        if message["role"] not in ("system", "developer"):
            place = "later"
            continue
        if place in template.refused_system_places:
            yield index
        if place == "first":
            place = "second"


def _with_a_turn_for_each_call(messages: Messages) -> Messages:
    """Each call is followed by its result."""
    turns: Messages = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result or not turns or len(calls := turns[-1].get("tool_calls", ())) < 2:
            turns += group
            continue
        results, turn = in_order_of_calls(group, calls), turns.pop()
        for place, call in enumerate(calls):
            turns += [turn | {"tool_calls": [call]}, *results[place : place + 1]]
            turn = {"role": "assistant", "content": ""}
        turns += results[len(calls) :]
    return turns


def _longest_field(document: Mapping[str, Any]) -> str | None:
    texts = (name for name, value in document.items() if isinstance(value, str))
    return max(texts, key=lambda name: len(document[name]), default=None)


def _lost_items(name: str, variables: Mapping[str, Any], lost: set[_Place]) -> list[object]:
    return [item for index, item in enumerate(variables.get(name) or ()) if (name, index) in lost]


def _with_preamble(template: ChatTemplate, messages: Messages, text: str) -> Messages:
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [_joined([first, {"content": text}]), *rest]
    messages = [{"role": "system", "content": text}, *messages]
    return messages if template.takes_system else _moved(messages, {("content", 0)})


def _moved(messages: Messages, lost: set[_Place]) -> Messages:
    """Each message that is lost takes the next plainer role, and joins its neighbours of that role."""
    moved: list[tuple[dict[str, Any], bool]] = []
    for index, message in enumerate(messages):
        role, is_lost = message["role"], ("content", index) in lost
        beside = [each["role"] for each in (*messages[max(0, index - 1) : index], *messages[index + 1 : index + 2])]
        if ("tool_calls", index) in lost:
            fields = {name: value for name, value in message.items() if name != "tool_calls"}
            message = fields | {"content": "\n".join(filter(None, [message["content"], *_calls(message)]))}
        elif is_lost and role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif is_lost and (role == "developer" or (role == "system" and "system" not in beside)):
            message = message | {"role": "system" if role == "developer" else "user"}
        moved.append((message, is_lost))
    joined: Messages = []
    for role, group in groupby(moved, lambda each: each[0]["role"]):
        run, were_lost = zip(*group, strict=True)
        joined += [_joined(run)] if any(were_lost) and role in ("system", "user") else run
    return joined


def _calls(message: Mapping[str, Any]) -> Iterable[str]:
    for call in message["tool_calls"]:
        written = {name: call["function"][name] for name in ("name", "arguments")}
        yield f"<tool_call>\n{as_json(written)}\n</tool_call>"


def _joined(messages: Iterable[dict[str, Any]]) -> dict[str, Any]:
    first, *rest = messages
    return first | {"content": "\n\n".join(filter(None, (each["content"] for each in (first, *rest))))}
