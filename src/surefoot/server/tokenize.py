"""`/tokenize`, `/detokenize` and `/tokenizer_info`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from surefoot.errors import RequestError
from surefoot.frontend.client import EngineClient
from surefoot.server.answer import Caller
from surefoot.server.openai.requests import Conversation
from surefoot.server.wire import Json, WireObject
from surefoot.tokenizer.absent import needs_tokenizer
from surefoot.tokenizer.chat import Chat
from surefoot.tokenizer.tokenizer import Tokenizer

# Clients count tokens to learn whether a text fits, so a text may be well past the context.
_MOST_CHARACTERS = 1 << 20
_CHARACTERS_PER_POSITION = 8
_MOST_IDS = 1 << 19  # One token may spell hundreds of bytes.


class _Tokenize(WireObject):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(_Tokenize):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Conversation, _Tokenize):
    pass


class Detokenize(WireObject):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0)]] = Field(fail_fast=True)


def tokenize(engine: EngineClient, caller: Caller, given: Mapping[str, Any]) -> Json:
    fields = TokenizeChat.parse(given) if given.get("messages") is not None else TokenizeText.parse(given)
    if isinstance(fields, TokenizeChat):
        chat, param = fields.chat().render(engine.tokenizer), "messages"
    else:
        chat, param = Chat(fields.prompt), "prompt"
    tokens = token_ids(engine, caller, chat, fields.add_special_tokens, param)
    entries = map(engine.tokenizer.vocabulary_entry, tokens) if fields.return_token_strs else None
    return {"count": len(tokens), "max_model_len": engine.info.max_model_len, "tokens": tokens, "token_strs": entries}


def token_ids(engine: EngineClient, caller: Caller, chat: Chat, add_special_tokens: bool, param: str) -> Sequence[int]:
    if len(text := chat.text) > (most := max(_MOST_CHARACTERS, _CHARACTERS_PER_POSITION * engine.info.max_model_len)):
        raise RequestError(f"The text has {len(text):,} characters, and the limit is {most:,}. Split it.", param)
    return engine.inputs.tokenize(chat, add_special_tokens, param, caller.left).token_ids


def detokenize(engine: EngineClient, given: Mapping[str, Any]) -> Json:
    if engine.options.skip_tokenizer_init:
        raise needs_tokenizer("/detokenize", "tokens")
    tokens = Detokenize.parse(given).tokens
    if len(tokens) > (most := max(_MOST_IDS, engine.info.max_model_len)):
        raise RequestError(f"tokens has {len(tokens):,} ids, and the limit is {most:,}. Split it.", "tokens")
    if max(tokens, default=0) >= (size := engine.info.vocab_size):
        raise RequestError(f"An id in tokens is past the vocabulary. Send ids from 0 to {size - 1:,}.", "tokens")
    return {"prompt": engine.tokenizer.decode(tokens, skip_special_tokens=False)}


def tokenizer_info(tokenizer: Tokenizer) -> Json:
    """tokenizer_config.json without its paths, and with the named tokens and the chat templates that are in use."""
    stored = {name: value for name, value in tokenizer.settings.fields.items() if not name.endswith(("_file", "_path"))}
    info = {"tokenizer_class": "PreTrainedTokenizerFast", **stored, **tokenizer.named_tokens}
    if sources := tokenizer.template_sources:
        info["chat_template"] = sources if len(sources) > 1 else next(iter(sources.values()))
    return info
