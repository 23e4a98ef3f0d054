"""A text or a conversation, as the commands take them, to token ids."""

from typing import TYPE_CHECKING, Any

from surefoot.bulk.prompt_file import Prompt
from surefoot.errors import RequestError

if TYPE_CHECKING:
    from surefoot.engine.core import EngineCore
    from surefoot.multimodal.inputs import Prompt as Encoded


def as_messages(prompt: Prompt) -> list[Any]:
    return [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content


def chat_arguments(prompt: Prompt) -> tuple[list[Any], bool, bool, dict[str, Any]]:
    """Those of the tokenizer's `read_chat` and `encode_chat`."""
    given = prompt.chat_fields
    variables = {name: given[name] for name in ("tools", "documents") if name in given}
    return (
        as_messages(prompt),
        given.get("add_generation_prompt", True),
        given.get("continue_final_message", False),
        variables | given.get("chat_template_kwargs", {}),
    )


def as_raw_text(prompt: Prompt, remedy: str = "Leave out --raw, or give only text.") -> str:
    if not isinstance(prompt.content, str) or prompt.chat_fields:
        name = next(iter(prompt.chat_fields), "messages")
        raise RequestError(f"The field {name} needs a chat template. {remedy}")
    return prompt.content


def encode(engine: "EngineCore", prompt: Prompt, raw: bool) -> "list[int] | Encoded":
    if raw:
        return engine.intake.encode(as_raw_text(prompt))
    if not engine.tokenizer.has_chat_template:
        raise RequestError(f"{engine.options.model} has no chat template. Add --raw, or give one with --chat-template.")
    return engine.intake.encode_chat(engine.tokenizer.read_chat(*chat_arguments(prompt)), param="prompt")
