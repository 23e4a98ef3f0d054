"""A text or a conversation, as the commands take them, to token ids."""

from typing import TYPE_CHECKING, Any

from surefoot.bulk.prompt_file import Content
from surefoot.errors import RequestError

if TYPE_CHECKING:
    from surefoot.engine.core import Engine
    from surefoot.engine.prompt import Prompt


def as_messages(content: Content) -> list[Any]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def as_raw_text(content: Content) -> str:
    if not isinstance(content, str):
        raise RequestError("Messages need the chat template, which --raw turns off. Leave out --raw, or give text.")
    return content


def encode(engine: "Engine", content: Content, raw: bool) -> "list[int] | Prompt":
    if raw:
        return engine.intake.encode(as_raw_text(content))
    if not engine.tokenizer.has_chat_template:
        raise RequestError(f"{engine.options.model} has no chat template. Add --raw, or give one with --chat-template.")
    return engine.intake.encode_chat(engine.tokenizer.read_chat(as_messages(content)), param="prompt")
