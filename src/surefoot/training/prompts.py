"""The user's prompts, as the token ids to train on."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from pathlib import Path

from surefoot.bulk.encoding import as_messages
from surefoot.bulk.prompt_file import Content, blaming, read_prompt_file
from surefoot.checkpoint import Tokenizer
from surefoot.errors import ConfigError, RequestError

MAX_FILE_BYTES = 64 << 20
MAX_PROMPT_TOKENS = 2048


def encode_prompt(tokenizer: Tokenizer, content: Content) -> list[int]:
    """A text is a user's message, or plain text for a model that has no chat template."""
    if tokenizer.has_chat_template:
        return tokenizer.encode_chat(as_messages(content))
    if not isinstance(content, str):
        raise RequestError("The model has no chat template to render messages with. Give a string.")
    return tokenizer.encode(content)


def read_prompts(path: Path, tokenizer: Tokenizer, context: int) -> list[Sequence[int]]:
    """The distinct prompts, in the file's order. `context` is the model's, of which a prompt may take half."""
    most_tokens = min(MAX_PROMPT_TOKENS, context // 2)
    prompts: dict[bytes, Sequence[int]] = {}
    for prompt in read_prompt_file(path, MAX_FILE_BYTES):
        with blaming(prompt.place):
            token_ids = array("i", encode_prompt(tokenizer, prompt.content))
            if len(token_ids) > most_tokens:
                raise RequestError(
                    f"The prompt has {len(token_ids):,} tokens, and the limit is {most_tokens:,}. Shorten or remove it."
                )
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
