"""The user's prompts, as the token ids to train on."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.bulk.encoding import as_messages, as_raw_text, chat_arguments
from surefoot.bulk.prompt_file import Prompt, PromptFile, blaming
from surefoot.bulk.settings import digest
from surefoot.checkpoint import Tokenizer
from surefoot.errors import ConfigError, RequestError

MAX_FILE_BYTES = 64 << 20
MAX_PROMPT_TOKENS = 2048


@dataclass(frozen=True)
class Prompts:
    """The distinct prompts, in the file's order."""

    token_ids: list[Sequence[int]]
    digest: str  # Of what they say. Their tokens may change with the release, or with a template that prints the date.

    @property
    def token_digest(self) -> str:
        """Which Surefoot 0.2 stored."""
        tokens = hashlib.sha256()
        for prompt in self.token_ids:
            tokens.update(json.dumps(list(prompt)).encode())
        return tokens.hexdigest()


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """A text is a user's message, or plain text for a model that has no chat template."""
    if tokenizer.has_chat_template:
        return tokenizer.encode_chat(*chat_arguments(prompt))
    return tokenizer.encode(as_raw_text(prompt, "The model has none, so give only text."))


def read_prompts(file: PromptFile, tokenizer: Tokenizer, context: int) -> Prompts:
    """`context` is the model's, of which a prompt may take half."""
    most_tokens = min(MAX_PROMPT_TOKENS, context // 2)
    prompts: dict[bytes, Sequence[int]] = {}
    digests: dict[str, None] = {}
    for prompt in file.read_once():
        with blaming(prompt.place):
            token_ids = array("i", encode_prompt(tokenizer, prompt))
            if len(token_ids) > most_tokens:
                raise RequestError(
                    f"The prompt has {len(token_ids):,} tokens, and the limit is {most_tokens:,}. Shorten or remove it."
                )
        prompts[token_ids.tobytes()] = token_ids
        digests[digest([as_messages(prompt), prompt.chat_fields])] = None
    if len(prompts) < 2:
        raise ConfigError(
            f"{file.path} needs at least 2 distinct prompts, as some are held out, and it has {len(prompts)}. "
            "Add more, or leave out --prompts."
        )
    return Prompts(list(prompts.values()), digest(list(digests)))
