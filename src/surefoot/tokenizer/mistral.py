"""Mistral's tokenizer file, tekken.json, and the prompts of its versions, which have no chat template."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.reading import read_json
from surefoot.errors import CheckpointError, RequestError, one_line
from surefoot.multimodal.inputs import Clip
from surefoot.tokenizer.chat import Chat, Marker, Piece
from surefoot.tokenizer.messages import as_json, in_order_of_calls
from surefoot.tokenizer.tiktoken import ranked_tokenizer

TEKKEN = "tekken.json"
TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>"}

_MOST_SPECIALS = 1 << 16
BEGIN_AUDIO = Marker("[BEGIN_AUDIO]")
_BEGIN, _END, _TOOL_CALLS = Marker("<s>"), Marker("</s>"), Marker("[TOOL_CALLS]")
_THINK = re.compile(r"(\[/?THINK\])")
# Up to version 7, a file that lists no special tokens has these.
_FIRST_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_NO_TEXT = {"role": "user", "content": []}
_ROLES = {"developer": "system", "function": "tool", **{role: role for role in ("system", "user", "assistant", "tool")}}
_Message = Mapping[str, Any]


def load_tekken(path: Path) -> tuple[tokenizers.Tokenizer, "MistralFormat"]:
    """The special tokens have the first ids. The file lists more ordinary ones than the model has."""
    content = read_json(path)
    config = Config(content, str(path)).section("config")
    config.require("version", "v3", "v7", "v11", "v13")  # Each lays a conversation out differently.
    version = int(config.text("version", "v7")[1:])
    size, reserved = config.integer("default_vocab_size"), config.integer("default_num_special_tokens")
    if reserved > min(size, _MOST_SPECIALS):
        raise config.error("default_num_special_tokens", "which is too many. Download the file again.")
    try:
        named = dict(enumerate(_FIRST_SPECIALS))
        if version > 7 or content.get("special_tokens"):
            named = {entry["rank"]: entry["token_str"] for entry in content["special_tokens"]}
        names = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(reserved)]
        specials = [tokenizers.AddedToken(name, special=True, normalized=False) for name in names]
        tokens = [
            base64.b64decode(entry["token_bytes"], validate=True) for entry in content["vocab"][: size - reserved]
        ]
        backend = ranked_tokenizer(tokens, config.text("pattern"), specials, specials_first=True)
        first = TEKKEN_ROLES["bos_token"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{first} $A", special_tokens=[(first, names.index(first))]
        )
    except CheckpointError:
        raise
    except Exception as error:  # the library raises nothing more specific
        fault = f"it lacks the field {error}" if isinstance(error, KeyError) else one_line(error)
        raise CheckpointError(f"{path} is not a valid tokenizer: {fault}. Download it again.") from error
    return backend, MistralFormat(version, "[THINK]" in names)


def transcription(clip: Clip, language: str | None, context: str) -> Chat:
    """The format has no place for `context`, so that goes where a user would write it."""
    hint = [f"lang:{language}"] if language else []
    return Chat.of([_BEGIN, *_within("INST", _joined([clip, context])), *hint, Marker("[TRANSCRIBE]")])


@dataclass(frozen=True)
class MistralFormat:
    version: int = 7
    has_think: bool = False  # Whether the tokenizer has [THINK].

    def conversation(self, messages: Sequence[_Message], tools: object, documents: str, unfinished: bool) -> Chat:
        """`messages` have been normalized, keeping their parts. The format has no place of its own for `documents`."""
        _check_roles(messages, unfinished)
        leading: list[Any] = [documents]
        if self.version < 7:  # The system's messages lead the user's last turn, and the user has the first.
            leading.insert(0, _text([each for each in messages if _role(each) == "system"]))
            messages = [each for each in messages if _role(each) != "system"]
            messages = messages if messages and _role(messages[0]) == "user" else [_NO_TEXT, *messages]
        runs = [(role, list(run)) for role, run in groupby(messages, _role)]
        users = [index for index, (role, _) in enumerate(runs) if role == "user"]
        if users:
            runs[users[-1]][1].insert(0, {"content": leading})
        elif tools or documents:
            raise RequestError("This model takes tools and documents only with a user's message. Add one.", "messages")
        pieces: list[Piece] = [_BEGIN]
        for index, (role, run) in enumerate(runs):
            if role == "user":
                if tools and index == users[0 if self.version >= 13 else -1]:
                    pieces += _within("AVAILABLE_TOOLS", [as_json(_described(tools), "tools")])
                pieces += _within("INST", _content(run))
            elif role == "assistant":
                pieces += self._assistant_turn(run)
            elif role == "tool":
                pieces += self._results(run, _calls(runs[index - 1][1]) if index else [])
            else:
                for message in run:
                    pieces += _within("SYSTEM_PROMPT", self._with_think_markers(_text([message])))
        return Chat.of(pieces[:-1] if unfinished else pieces)

    def _with_think_markers(self, text: str) -> list[Piece]:
        """System messages teach them, and clients send them back."""
        parts = _THINK.split(text) if self.has_think else [text]
        return [Marker(part) if index % 2 else part for index, part in enumerate(parts)]

    def _assistant_turn(self, messages: Sequence[_Message]) -> list[Piece]:
        thoughts = [str(each["reasoning"]) for each in messages if each.get("reasoning")]
        pieces = _within("THINK", _joined(thoughts)) if thoughts and self.has_think else []
        pieces += self._with_think_markers(_text(messages).rstrip(" "))
        calls = [_call(call) for call in _calls(messages)]
        if self.version < 11:
            return [*pieces, _TOOL_CALLS, as_json(calls), _END] if calls else [*pieces, _END]
        for call in calls:
            call_id: list[Piece] = [Marker("[CALL_ID]"), str(call["id"])] if self.version < 13 and "id" in call else []
            pieces += [_TOOL_CALLS, call["name"], *call_id, Marker("[ARGS]"), as_json(call["arguments"])]
        return [*pieces, _END]

    def _results(self, messages: Sequence[_Message], calls: Sequence[_Message]) -> Iterator[Piece]:
        if not all(isinstance(message.get("tool_call_id"), str) for message in messages):
            raise RequestError("A tool's message needs the tool_call_id of the call that it answers.", "messages")
        if self.version >= 13:  # It writes no ids, so only their order tells whose results they are.
            messages = in_order_of_calls(messages, calls)
        for message in messages:
            call_id, text = message["tool_call_id"], _text([message])
            if self.version < 7:
                yield from _within("TOOL_RESULTS", [_result_as_json(text, call_id)])
            else:
                labelled: list[Piece] = [call_id, Marker("[TOOL_CONTENT]")] if self.version < 13 else []
                yield from _within("TOOL_RESULTS", [*labelled, text])


def _role(message: _Message) -> str:
    return _ROLES[message["role"]]


def _check_roles(messages: Sequence[_Message], unfinished: bool) -> None:
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:
            raise RequestError(f"The role of messages[{index}] must be one of {', '.join(_ROLES)}.", "messages")
    roles = list(map(_role, messages))
    with_audio = {role for role, message in zip(roles, messages, strict=True) if Clip in map(type, message["content"])}
    if with_audio - {"user"}:
        raise RequestError("Only a user's message may hold audio. Move it to one.", "messages")
    if with_audio and "system" in roles:
        raise RequestError(
            "This model's format allows no system message beside audio. Put its text in the user's message.", "messages"
        )
    if unfinished and roles[-1] != "assistant":
        raise RequestError(
            "This model can continue only an assistant's message. Leave out continue_final_message.",
            "continue_final_message",
        )


def _within(name: str, pieces: Iterable[Piece]) -> list[Piece]:
    return [Marker(f"[{name}]"), *pieces, Marker(f"[/{name}]")]


def _content(messages: Sequence[_Message]) -> list[Piece]:
    return list(_joined(part for message in messages for part in message["content"]))


def _joined(parts: Iterable[str | Clip]) -> Iterator[Piece]:
    texts: list[str] = []
    for part in parts:
        if isinstance(part, Clip):
            yield from ("\n\n".join(texts), BEGIN_AUDIO, part)
            texts = []
        elif part:
            texts.append(part)
    yield "\n\n".join(texts)


def _text(messages: Sequence[_Message]) -> str:
    """Of those that cannot hold audio."""
    (text,) = _content(messages)
    return str(text)


def _calls(messages: Sequence[_Message]) -> list[_Message]:
    return [call for message in messages for call in message.get("tool_calls", ())]


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    written = {name: call["function"][name] for name in ("name", "arguments")}
    return written | {"id": call["id"]} if call.get("id") else written


def _result_as_json(text: str, call_id: str) -> str:
    with suppress(ValueError, RecursionError):
        return as_json({"content": json.loads(text or "{}"), "call_id": call_id})
    return as_json({"content": text, "call_id": call_id})


def _described(tools: Any) -> list[dict[str, Any]]:
    with suppress(TypeError, KeyError, AttributeError):
        functions = [tool["function"] for tool in tools]
        described = (
            {
                "name": each["name"],
                "description": each.get("description") or "",
                "parameters": each.get("parameters") or {},
            }
            for each in functions
        )
        return [{"type": "function", "function": function} for function in described]
    raise RequestError('Each tool must have the form {"function": {"name": ...}}.', "tools")
