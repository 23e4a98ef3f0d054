"""The tokenizer that `LLM.get_tokenizer` gives: the part of transformers' interface that programs use for prompts."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from surefoot.config.checks import Checks
from surefoot.errors import RequestError
from surefoot.tokenizer.chat_template import ChatTemplate
from surefoot.tokenizer.messages import Messages
from surefoot.tokenizer.tokenizer import Tokenizer
from surefoot.tokenizer.tokenizer_config import USUAL_ROLES

_NO_LIMIT = int(1e30)  # transformers' value for a `model_max_length` that is not stated.
_TENSORS: dict[str, Callable[[Any], Any]] = {"pt": torch.tensor, "np": np.array}
_check = Checks(RequestError)


class BatchEncoding(dict[str, Any]):
    """Its keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _PlainTemplate(ChatTemplate):
    """It gets the messages as they are."""

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        return self._run(messages, variables)


class PreTrainedTokenizer:
    """Changing its attributes changes nothing in the engine."""

    pad_token: str | None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, settings = tokenizer, tokenizer.settings
        self.name_or_path = tokenizer.name
        stated = settings.raw("model_max_length")
        self.model_max_length = int(stated) if isinstance(stated, int | float) and stated < _NO_LIMIT else _NO_LIMIT
        self.padding_side = settings.raw("padding_side") or "right"
        self.truncation_side = settings.raw("truncation_side") or "right"
        sources = tokenizer.template_sources
        self.chat_template = dict(sources) if len(sources) > 1 else sources.get("default")
        self._roles = dict.fromkeys(USUAL_ROLES) | tokenizer.named_tokens
        vars(self).update(self._roles)

    def __getattr__(self, name: str) -> Any:
        """`eos_token_id` and its kin, which follow `eos_token` if that is changed."""
        if not name.endswith("_token_id") or (role := name.removesuffix("_id")) not in vars(self):
            raise AttributeError(f"The tokenizer has no {name}. For all of transformers' interface, load it with that.")
        return None if (token := getattr(self, role)) is None else self._tokenizer.token_id(token)

    def __len__(self) -> int:
        return len(self._vocabulary)

    @property
    def vocab_size(self) -> int:
        """Without the added tokens."""
        return self._tokenizer.base_vocab_size

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return {role: token for role in self._roles if (token := getattr(self, role)) is not None}

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self._tokenizer.extra_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return list(self.convert_tokens_to_ids(self.all_special_tokens))

    def get_vocab(self) -> dict[str, int]:
        return dict(self._vocabulary)

    def get_added_vocab(self) -> dict[str, int]:
        return {self.convert_ids_to_tokens(token_id): token_id for token_id in sorted(self._tokenizer.added_ids)}

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if not isinstance(tokens, str):
            return [*map(self.convert_tokens_to_ids, tokens)]
        return self.unk_token_id if (token_id := self._tokenizer.token_id(tokens)) is None else token_id

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids := _plain(ids), int):
            return self._tokenizer.vocabulary_entry(ids)
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [self._tokenizer.vocabulary_entry(token_id) for token_id in ids if token_id not in skipped]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        return str(self.decode(self.convert_tokens_to_ids(tokens)))

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens=add_special_tokens)))

    def encode(self, text: str, *, return_tensors: str | None = None, **options: Any) -> Any:
        return self(text, return_tensors=return_tensors, **options).input_ids

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool | None = None,
    ) -> BatchEncoding:
        texts = [text] if isinstance(text, str) else text
        if not isinstance(texts, list | tuple) or not all(isinstance(each, str) for each in texts):
            raise _check.refuse("text", text, "a string or a list of strings")
        if truncation is None:
            truncation = max_length is not None and padding is False
        most = self.model_max_length if max_length is None else _check.integer("max_length", max_length, 1)
        kept = _NO_LIMIT if truncation in (False, "do_not_truncate") else most
        rows = [self._encode(each, add_special_tokens, kept) for each in texts]
        columns: dict[str, Any] = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        if padding not in (False, "do_not_pad") and not (padding == "max_length" and most == _NO_LIMIT):
            self._pad(columns, most if padding == "max_length" else max(map(len, rows), default=0))
        if return_attention_mask is False:
            del columns["attention_mask"]
        if return_tensors is not None:
            convert = _TENSORS[_check.choice("return_tensors", return_tensors, tuple(_TENSORS))]
            return BatchEncoding({name: convert(column) for name, column in columns.items()})
        return BatchEncoding({name: column[0] if isinstance(text, str) else column for name, column in columns.items()})

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **_no_effect: Any) -> Any:
        """As in transformers, `clean_up_tokenization_spaces` does nothing to a BPE's text."""
        ids = [ids] if isinstance(ids := _plain(token_ids), int) else [*map(_plain, ids)]
        if ids and not isinstance(ids[0], int):
            return self.batch_decode(ids, skip_special_tokens)
        return self._tokenizer.decode(ids, skip_special_tokens)

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = False, **_no_effect: Any) -> list[str]:
        if (rows := [*map(_plain, sequences)]) and isinstance(rows[0], int):
            rows = [rows]
        return [self.decode(ids, skip_special_tokens) for ids in rows]

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        *,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        """The template alone decides the text, in which a special token's name is that token whoever wrote it."""
        if not conversation:
            raise RequestError("The conversation is empty. Give at least one message.", "messages")
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message cannot be combined with add_generation_prompt. Remove one.")
        if not all(isinstance(tool, Mapping) for tool in tools or ()):
            raise _check.refuse("tools", tools, "a list of dicts that hold their schemas")
        for name in ("return_assistant_tokens_mask", "sanitize_control_tokens", "tokenizer_kwargs"):
            if variables.get(name):
                raise RequestError(f"{name} is not supported. Load the tokenizer with transformers for that.", name)
        variables |= {"tools": tools, "documents": documents}
        source, several = self._template_source(chat_template, tools), isinstance(conversation[0], list | tuple)
        texts = [
            self._render(source, messages, variables, add_generation_prompt, continue_final_message)
            for messages in (conversation if several else [conversation])
        ]
        text = texts if several else texts[0]
        if not tokenize:
            return text
        sizes: dict[str, Any] = {"padding": padding, "truncation": truncation, "max_length": max_length}
        encoded = self(text, add_special_tokens=False, return_tensors=return_tensors, **sizes)
        return encoded if return_dict else encoded.input_ids

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self._tokenizer.vocabulary()

    def _encode(self, text: str, add_special_tokens: bool, most: int) -> list[int]:
        """Truncation spares the special tokens around the text."""
        ids = self._tokenizer.encode(text, add_special_tokens)
        if (excess := len(ids) - most) > 0:
            before, after = map(len, self._tokenizer.around_a_text) if add_special_tokens else (0, 0)
            start = before if self.truncation_side == "left" else max(before, most - after)
            del ids[start : min(start + excess, len(ids) - after)]
        return ids

    def _pad(self, columns: Mapping[str, list[list[int]]], length: int) -> None:
        if self.pad_token is None:
            raise RequestError("The tokenizer has no pad_token. Set it, such as to its eos_token.", "padding")
        for name, filler in (("input_ids", self.pad_token_id), ("attention_mask", 0)):
            for row in columns[name]:
                place = 0 if self.padding_side == "left" else len(row)
                row[place:place] = [filler] * (length - len(row))

    def _template_source(self, given: str | None, tools: object) -> str | None:
        if not isinstance(named := self.chat_template, Mapping):
            return given or named
        return named.get(given, given) if given else named.get("tool_use" * (tools is not None)) or named.get("default")

    def _render(
        self, source: str | None, messages: Any, variables: Mapping[str, Any], add_prompt: bool, unfinished: bool
    ) -> str:
        if source is None:  # Mistral's format, or else the error for a model without a template.
            return self._tokenizer.read_chat(messages, add_prompt, unfinished, variables).text
        if not all(isinstance(message, Mapping) for message in messages):
            raise _check.refuse("conversation", messages, "a list of dicts, or a list of such lists")
        messages = [{name: value for name, value in message.items() if value is not None} for message in messages]
        if unfinished and not isinstance(messages[-1].get("content"), str):
            raise RequestError("Only a message whose content is a string can be continued. Join its parts.", "messages")
        template = _compiled(source)
        variables = {**self.special_tokens_map, **variables, "add_generation_prompt": add_prompt}
        return (template.render_unfinished if unfinished else template.render)(messages, variables)


@lru_cache(maxsize=8)
def _compiled(source: str) -> ChatTemplate:
    return _PlainTemplate(source, "chat_template", {})


def _plain(ids: Any) -> Any:
    """Arrays and tensors as Python's own lists and integers."""
    return ids.tolist() if hasattr(ids, "tolist") else ids
