"""Reads the user's prompts: a line of text each, or JSON Lines."""

import hashlib
import json
import re
from array import array
from collections.abc import Sequence
from pathlib import Path

from surefoot.checkpoint import Tokenizer
from surefoot.checkpoint.messages import normalize_messages
from surefoot.errors import ConfigError, RequestError

MAX_FILE_BYTES = 64 << 20
MAX_PROMPT_TOKENS = 2048
_LINE_END = re.compile(r"\r*\n|\r")  # str.splitlines would also cut at separators that JSON strings may hold.
_FORMS = 'Give a string, {"prompt": "..."} or {"messages": [...]} on each line.'


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """As a user's message, or as plain text for a model that has no chat template."""
    if tokenizer.has_chat_template:
        return tokenizer.encode_chat([{"role": "user", "content": text}])
    return tokenizer.encode(text)


def read_prompts(path: Path, tokenizer: Tokenizer, context: int) -> list[Sequence[int]]:
    """The distinct prompts, in the file's order. `context` is the model's, of which a prompt may take half."""
    lines = [(number, line.strip("\ufeff").strip()) for number, line in enumerate(_read_lines(path), 1)]
    lines = [(number, line) for number, line in lines if line]
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or all(_opens_json(line) for _, line in lines[:1])
    most_tokens = min(MAX_PROMPT_TOKENS, context // 2)
    prompts: dict[bytes, Sequence[int]] = {}
    for number, line in lines:
        try:
            if "\0" in line:
                raise RequestError("It holds a NUL character. Give a text file.")
            token_ids = array("i", _encode_json(tokenizer, line) if is_json else encode_prompt(tokenizer, line))
            if len(token_ids) > most_tokens:
                raise RequestError(
                    f"The prompt has {len(token_ids):,} tokens, and the limit is {most_tokens:,}. Shorten or remove it."
                )
        except RequestError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        prompts[token_ids.tobytes()] = token_ids
    if len(prompts) < 2:
        raise ConfigError(
            f"{path} needs at least 2 distinct prompts, as some are held out, and it has {len(prompts)}. "
            "Add more, or leave out --prompts."
        )
    return list(prompts.values())


def prompts_digest(prompts: Sequence[Sequence[int]]) -> str:
    """Of the tokens, so that a file may be moved or saved in another encoding between runs."""
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(json.dumps(list(prompt)).encode())
    return digest.hexdigest()


def _read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the prompts in {path}: {error.strerror}. Check --prompts.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for prompts. Give a part of it.")
    encoding = json.detect_encoding(data)
    try:
        return _LINE_END.split(data.decode(encoding))
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(error.object[: error.start].decode(encoding, errors="replace")))
        raise ConfigError(f"{path}, line {number}: It is not Unicode text. Save the file as UTF-8.") from None


def _opens_json(line: str) -> bool:
    return re.match(r'[\[\s]*(\{\s*("|$)|$)', line) is not None


def _encode_json(tokenizer: Tokenizer, line: str) -> list[int]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise RequestError(f"It is not valid JSON. {_FORMS}") from None
    match record:
        case {"messages": given} if given is not None:
            messages = normalize_messages(given)
            # A data set's own last reply is dropped: the drafter must learn what this model would say.
            if len(messages) > 1 and messages[-1]["role"] == "assistant":
                messages.pop()
            if not tokenizer.has_chat_template:
                raise RequestError("The model has no chat template to render messages with. Give a string.")
            return tokenizer.encode_chat(messages)
        case str(text) | {"prompt": str(text)} if text.strip():
            return encode_prompt(tokenizer, text)
        case _:
            raise RequestError(f"It holds no prompt. {_FORMS}")
