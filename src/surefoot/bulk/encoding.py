"""A text or a conversation, as the commands take them, to a request."""

from typing import TYPE_CHECKING, Any

from surefoot.bulk.prompt_file import Prompt
from surefoot.errors import RequestError
from surefoot.frontend.chat import ChatRequest
from surefoot.sampling_params import SamplingParams

if TYPE_CHECKING:
    from surefoot.frontend.client import EngineClient
    from surefoot.frontend.output_processor import RequestState


def as_messages(prompt: Prompt) -> list[Any]:
    return [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content


def as_chat(prompt: Prompt) -> ChatRequest:
    given = prompt.chat_fields
    variables = {name: given[name] for name in ("tools", "documents") if name in given}
    return ChatRequest(
        messages=as_messages(prompt),
        add_generation_prompt=given.get("add_generation_prompt", True),
        continue_final_message=given.get("continue_final_message", False),
        template_kwargs=variables | given.get("chat_template_kwargs", {}),
    )


def as_raw_text(prompt: Prompt, remedy: str = "Leave out --raw, or give only text.") -> str:
    if not isinstance(prompt.content, str) or prompt.chat_fields:
        name = next(iter(prompt.chat_fields), "messages")
        raise RequestError(f"The field {name} needs a chat template. {remedy}")
    return prompt.content


def as_request(
    engine: "EngineClient", prompt: Prompt, raw: bool, params: SamplingParams, cache_salt: str | None = None
) -> "RequestState":
    from surefoot.frontend.input_processor import RequestOptions  # `--help` and `bench --url` must not load torch.

    options = RequestOptions(cache_salt=cache_salt)
    if raw:
        return next(engine.inputs.requests([engine.inputs.encode(as_raw_text(prompt))], params, options))
    if not engine.tokenizer.has_chat_template:
        raise RequestError(f"{engine.options.model} has no chat template. Add --raw, or give one with --chat-template.")
    chat = as_chat(prompt)
    if "tools" not in chat.variables(engine.tokenizer):  # A call would be parsed out of the text, and lost.
        chat = chat.with_parsers(engine.tokenizer)
    return engine.inputs.chat(chat, params, options, param="prompt")
