"""Mistral's tokenizer file, tekken.json, and the prompts of its version 7, which has no chat template."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.reading import read_json
from surefoot.errors import CheckpointError, RequestError, one_line
from surefoot.multimodal.inputs import Clip
from surefoot.tokenizer.chat import Chat, Marker, Piece
from surefoot.tokenizer.tiktoken import ranked_tokenizer

TEKKEN = "tekken.json"
TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>"}

_MOST_SPECIALS = 1 << 16
BEGIN_AUDIO = Marker("[BEGIN_AUDIO]")
_BEGIN, _END = Marker("<s>"), Marker("</s>")
_ROLES = {"developer": "system", "function": "tool", **{role: role for role in ("system", "user", "assistant", "tool")}}
_Message = Mapping[str, Any]


def load_tekken(path: Path, _settings: Config) -> tokenizers.Tokenizer:
    """The special tokens have the first ids. The file lists more ordinary ones than the model has."""
    content = read_json(path)
    config = Config(content, str(path)).section("config")
    config.require("version", "v7")  # The others lay a conversation out differently.
    size, reserved = config.integer("default_vocab_size"), config.integer("default_num_special_tokens")
    if reserved > min(size, _MOST_SPECIALS):
        raise config.error("default_num_special_tokens", "which is too many. Download the file again.")
    try:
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
    return backend


def transcription(clip: Clip, language: str | None, context: str) -> Chat:
    """The format has no place for `context`, so that goes where a user would write it."""
    hint = [f"lang:{language}"] if language else []
    return Chat.of([_BEGIN, *_within("INST", _joined([clip, context])), *hint, Marker("[TRANSCRIBE]")])


def conversation(messages: Sequence[_Message], tools: object, documents: str, unfinished: bool) -> Chat:
    """`messages` have been normalized, keeping their parts. The format has no place of its own for `documents`."""
    _check_roles(messages, unfinished)
    runs = [(role, list(run)) for role, run in groupby(messages, lambda message: _ROLES[message["role"]])]
    last_user = max((index for index, (role, _) in enumerate(runs) if role == "user"), default=None)
    if last_user is not None:
        runs[last_user][1].insert(0, {"content": [documents]})
    elif tools or documents:
        raise RequestError("This model takes tools and documents only with a user's message. Add one.", "messages")
    pieces: list[Piece] = [_BEGIN]
    for index, (role, run) in enumerate(runs):
        if role == "user":
            if tools and index == last_user:
                pieces += _within("AVAILABLE_TOOLS", [_as_json(_described(tools))])
            pieces += _within("INST", _content(run))
        elif role == "assistant":
            pieces += _assistant_turn(run)
        else:
            for message in run:
                pieces += _within("SYSTEM_PROMPT", _content([message])) if role == "system" else _result(message)
    return Chat.of(pieces[:-1] if unfinished else pieces)


def _check_roles(messages: Sequence[_Message], unfinished: bool) -> None:
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:
            raise RequestError(f"The role of messages[{index}] must be one of {', '.join(_ROLES)}.", "messages")
    roles = [_ROLES[message["role"]] for message in messages]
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


def _assistant_turn(messages: Sequence[_Message]) -> list[Piece]:
    (text,) = _content(messages)
    calls = [_call(call) for message in messages for call in message.get("tool_calls", ())]
    called: list[Piece] = [Marker("[TOOL_CALLS]"), _as_json(calls)] if calls else []
    return [str(text).rstrip(" "), *called, _END]


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    written = {name: call["function"][name] for name in ("name", "arguments")}
    return written | {"id": call["id"]} if call.get("id") else written


def _result(message: _Message) -> list[Piece]:
    if not isinstance(call_id := message.get("tool_call_id"), str):
        raise RequestError("A tool's message needs the tool_call_id of the call that it answers.", "messages")
    return _within("TOOL_RESULTS", [call_id, Marker("[TOOL_CONTENT]"), *_content([message])])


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


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
