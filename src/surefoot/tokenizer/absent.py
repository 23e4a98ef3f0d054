"""What stands in for the tokenizer with `skip_tokenizer_init`."""

import sys
from pathlib import Path
from typing import Any, NoReturn

from surefoot.checkpoint.files import FolderFiles
from surefoot.errors import RequestError
from surefoot.tokenizer.tokenizer import Tokenizer


def needs_tokenizer(what: str, param: str) -> RequestError:
    return RequestError(
        f"{what} needs a tokenizer, and the engine has skip_tokenizer_init. Use token ids, or start without that.",
        param,
    )


class NoTokenizer(Tokenizer):
    """Its vocabulary is empty, so every id decodes to no text."""

    max_token_chars = sys.maxsize

    def __init__(self) -> None:
        super().__init__(FolderFiles("no tokenizer", Path(__file__).with_name("empty")))
        self.read_chat = _refuse_chat

    def encode(self, text: str, add_special_tokens: bool = True) -> NoReturn:
        raise needs_tokenizer("A prompt of text", "prompt")

    def token_text(self, token_id: int) -> str:
        """Logprobs are keyed by this, so no two may be alike."""
        return f"token_id:{token_id}"

    def with_chat_format(self, chat_template: str | None, content_format: str | None) -> NoReturn:
        _refuse_chat()


def _refuse_chat(*_: Any, **__: Any) -> NoReturn:
    raise needs_tokenizer("A chat", "messages")
