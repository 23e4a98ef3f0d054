"""The user's prompts, as the token ids to train on."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.bulk.encoding import as_chat, as_messages, as_raw_text
from surefoot.bulk.prompt_file import Prompt, PromptFile, blaming, without_last_reply
from surefoot.bulk.settings import digest
from surefoot.errors import ConfigError, RequestError
from surefoot.tokenizer.tokenizer import Tokenizer

MAX_PROMPT_TOKENS = 2048


@dataclass(frozen=True)
class Prompts:
    """The distinct prompts, in the file's order."""

    token_ids: list[Sequence[int]]
    digest: str  # Of what they say. Their tokens may change with the release, or with a template that prints the date.
    former_digest: str  # What Surefoot 0.2 stored for the same file, if it was asked for.


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """A text is a user's message, or plain text for a model that has no chat template."""
    if tokenizer.has_chat_template:
        return tokenizer.encode_prompt(as_chat(prompt).render(tokenizer))
    return tokenizer.encode(as_raw_text(prompt, "The model has none, so give only text."))


def read_prompts(file: PromptFile, tokenizer: Tokenizer, context: int, former: Tokenizer | None = None) -> Prompts:
    """`context` is the model's, of which a prompt may take half. `former` reads special tokens in messages."""
    most_tokens = min(MAX_PROMPT_TOKENS, context // 2)
    prompts: dict[bytes, Sequence[int]] = {}
    digests: dict[str, None] = {}
    former_tokens: dict[str, None] = {}
    for prompt in file.read_once():
        with blaming(prompt.place):
            token_ids = array("i", encode_prompt(tokenizer, prompt))
            if len(token_ids) > most_tokens:
                raise RequestError(
                    f"The prompt has {len(token_ids):,} tokens, and the limit is {most_tokens:,}. Shorten or remove it."
                )
            if former:
                former_tokens[json.dumps(encode_prompt(former, _as_in_0_2(prompt)))] = None
        prompts[token_ids.tobytes()] = token_ids
        digests[digest([as_messages(prompt), prompt.chat_fields])] = None
    if len(prompts) < 2:
        raise ConfigError(
            f"{file.path} needs at least 2 distinct prompts, as some are held out, and it has {len(prompts)}. "
            "Add more, or leave out --prompts."
        )
    former_digest = hashlib.sha256("".join(former_tokens).encode()).hexdigest()
    return Prompts(list(prompts.values()), digest(list(digests)), former_digest)


def _as_in_0_2(prompt: Prompt) -> Prompt:
    """It ignored a line's other fields."""
    kept_a_reply = isinstance(prompt.content, list) and not prompt.chat_fields.get("add_generation_prompt", True)
    return Prompt(without_last_reply(as_messages(prompt)) if kept_a_reply else prompt.content, prompt.place)
