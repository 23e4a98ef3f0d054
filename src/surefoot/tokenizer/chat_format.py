"""Lays a conversation out as a prompt: by the model's chat template, or in Mistral's format."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from surefoot.config.checks import RESERVED_TEMPLATE_VARIABLES
from surefoot.errors import RequestError
from surefoot.multimodal.inputs import ImagePart
from surefoot.multimodal.parts import has_audio, no_audio_encoder
from surefoot.tokenizer.chat import IMAGE, Chat, Piece
from surefoot.tokenizer.chat_template import ChatTemplate
from surefoot.tokenizer.markup import Markup
from surefoot.tokenizer.messages import IMAGE_MARKS, Messages, normalize_messages
from surefoot.tokenizer.mistral import MistralFormat
from surefoot.tokenizer.unprinted import describe, with_everything_printed

_CONTINUING_FIELDS = ("prefix", "partial")  # How the APIs of Mistral, DeepSeek and Kimi ask to continue a message.


class ChatFormat:
    def __init__(
        self,
        name: str,
        templates: Mapping[str, ChatTemplate],
        markup: Markup,
        *,
        trusted: bool,
        template_was_given: bool,
        mistral: MistralFormat | None,
        marks_audio: bool,
    ) -> None:
        """If `trusted`, a marker's name in a message is that marker."""
        self._name = name
        self._templates = templates
        self._markup = markup
        self._trusted = trusted
        self._template_was_given = template_was_given
        self._marks_audio = marks_audio
        self._in_mistral_format = not templates and (mistral is not None or marks_audio)
        self._mistral = mistral or MistralFormat()
        self.exists = "default" in templates or self._in_mistral_format

    def read(
        self,
        messages: object,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        example_call: str | None = None,
    ) -> Chat:
        """Audio always takes Mistral's format, as a template has no way to place it."""
        if (with_audio := has_audio(messages)) and not self._marks_audio:
            raise no_audio_encoder("messages")
        if with_audio and self._template_was_given:
            raise RequestError("Audio cannot be placed by --chat-template. Serve the model without it.", "messages")
        if not (self.exists or with_audio):
            raise RequestError(
                f"{self._name} has no default chat template. Give one with --chat-template, or send a plain prompt.",
                "messages",
            )
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message cannot be combined with add_generation_prompt. Set the latter to false.",
                "continue_final_message",
            )
        variables = _check_variables(template_kwargs)
        in_mistral_format = self._in_mistral_format or with_audio
        images: list[ImagePart] = []
        normalized = normalize_messages(messages, in_mistral_format, images)
        for name in _CONTINUING_FIELDS:
            if normalized[-1].get(name) is True and not continue_final_message:
                raise RequestError(f"A message's {name} has no effect. Set continue_final_message.", "messages")
        if in_mistral_format:
            documents = describe((), variables.get("documents") or ())
            chat = self._mistral.conversation(normalized, variables.get("tools"), documents, continue_final_message)
            chat = _with_images(chat.pieces, images) if images else chat
        else:
            variables = {**variables, "add_generation_prompt": add_generation_prompt}
            chat = self._render(normalized, variables, continue_final_message, example_call, images)
        check_unicode(chat.text, "messages")
        return chat

    def _render(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        unfinished: bool,
        example_call: str | None,
        images: Sequence[ImagePart],
    ) -> Chat:
        uses_tools = variables.get("tools") is not None and "tool_use" in self._templates
        template = self._templates["tool_use" if uses_tools else "default"]
        messages = with_everything_printed(template, template.with_known_roles(messages), variables, example_call)
        render = template.render_unfinished if unfinished else template.render
        chat = Chat(render(messages, variables)) if self._trusted else self._markup.split(render, messages, variables)
        if not images:
            return chat
        # Messages may have moved.
        ordered = [images[int(number)] for message in messages for number in IMAGE_MARKS.findall(message["content"])]
        return _with_images(chat.pieces or self._markup.pieces(chat.text), ordered)


def _with_images(pieces: Sequence[Piece], images: Sequence[ImagePart]) -> Chat:
    """The marks that are still in the text become pieces."""
    split: list[Piece] = []
    for piece in pieces:
        parts = enumerate(IMAGE_MARKS.split(piece)) if isinstance(piece, str) else [(0, piece)]
        split += [IMAGE if index % 2 else part for index, part in parts if part]
    return replace(Chat.of(split), images=images)


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text holds the lone surrogate U+{ord(text[error.start]):04X}. Send valid Unicode.", param
        ) from error


def _check_variables(template_kwargs: object) -> Mapping[str, Any]:
    if template_kwargs is None:
        return {}
    if not isinstance(template_kwargs, Mapping):
        raise RequestError("chat_template_kwargs must be an object.", "chat_template_kwargs")
    for name in RESERVED_TEMPLATE_VARIABLES:
        if name in template_kwargs:
            raise RequestError(f"chat_template_kwargs cannot set {name}. Remove it.", "chat_template_kwargs")
    for name in ("tools", "documents"):
        items = template_kwargs.get(name) or ()
        if not isinstance(items, list | tuple) or not all(isinstance(item, Mapping) for item in items):
            raise RequestError(f"{name} must be a list of objects.", name)
    return template_kwargs
