"""Keeps a conversation's text apart from its template's markup, so that no message can open or close a turn.

A template is a program that mixes the two in any way. So it is run a second time, on inputs in which the characters
that delimit markers are masked. The markers that this run gives are the template's own.
"""

import json
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

from surefoot.errors import RequestError
from surefoot.tokenizer.chat import Chat, Marker
from surefoot.tokenizer.chat_template import ChatTemplate
from surefoot.tokenizer.messages import Messages

# A model writes these inside its own turn, and system messages teach them. Templates also look for them there.
_WITHIN_A_TURN = ("<think>", "</think>", "<tool_call>", "</tool_call>", "[THINK]", "[/THINK]")
_TRUSTED_ROLES = ("system", "developer", "assistant")
_LOOKS_LIKE_A_MARKER = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_BARS = "|\uff5c"  # Some templates put the brackets around a key of the input.
_MASKS = range(0x20000, 0x2A6D7)  # Rare ideographs. They are printable, so that `repr` leaves them alone.

Render = Callable[[Messages, Mapping[str, Any]], str]


class Markup:
    """The markers of a model: its special tokens, and the other added tokens that its templates write."""

    def __init__(self, backend: tokenizers.Tokenizer, templates: Collection[ChatTemplate]) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        turns = "\n".join(template.sample for template in templates)
        written = "\n".join([turns, *(template.source for template in templates)])
        self.ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if len(token.content.strip()) > 1
            and (token.special or (_LOOKS_LIKE_A_MARKER.fullmatch(token.content) and token.content in written))
        }
        self._names = {token_id: name for name, token_id in self.ids.items()}
        self._marker = _any_of(self.ids)
        inner = [name for name, token_id in self.ids.items() if not self._added[token_id].special and name not in turns]
        self._within_a_turn = _any_of([*_WITHIN_A_TURN, *inner])
        ends = {end for name in self.ids for end in (name[0], name[-1]) if not end.isalnum() and not end.isspace()}
        self._delimiters = sorted(ends.union(_BARS))
        self._words = [name for name in self.ids if not ends.intersection(name)]  # Markers with no delimiter.

    def split(self, render: Render, messages: Messages, variables: Mapping[str, Any]) -> Chat:
        """`variables` are those that came with the request."""
        text = render(messages, variables)
        masks = _unused_masks([*self._delimiters, *(word[0] for word in self._words)], text)
        masked = self._masked_inputs(messages, variables, masks)
        if masked == (messages, variables):
            return Chat(text, self.pieces(text))
        pieces = self.pieces(render(*masked))
        chat = Chat.of(_replaced(pieces, {mask: character for character, mask in masks.items()}))
        if chat.text == text:
            return chat
        # The template looks at the masked characters, or escapes them.
        if _markers(as_written := self.pieces(text)) == _markers(pieces):
            return Chat(text, as_written)
        escapes = {json.dumps(mask)[1:-1]: json.dumps(character)[1:-1] for character, mask in masks.items()}
        return Chat.of(_replaced(chat.pieces, escapes))

    def pieces(self, text: str) -> list[str | Marker]:
        """Of a trusted text, in which a marker's name is that marker."""
        return [Marker(part) if index % 2 else part for index, part in enumerate(self._marker.split(text)) if part]

    def encode(self, pieces: Sequence[str | Marker]) -> list[int]:
        """The ids of the joined text, in which only the pieces that are markers become such."""
        if not self._backend.encode_special_tokens:
            ids = self._backend.encode_batch_fast([Chat.of(pieces).text], add_special_tokens=False)[0].ids
            if [self._names[each] for each in ids if each in self._names] == _markers(pieces):
                return list(ids)
        plain, aliases, real_ids = self._with_aliases
        text = "".join(piece if isinstance(piece, str) else aliases[piece.name] for piece in pieces)
        encoding, token_ids = plain.encode_batch([text])[0], []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in real_ids:
                token_ids.append(real_ids[token_id])
            elif token_id in self._names and self._names[token_id] in text[start:end]:  # Merges have led to a marker.
                token_ids += [token.id for letter in self._names[token_id] for token in plain.model.tokenize(letter)]
            else:
                token_ids.append(token_id)
        return token_ids

    @cached_property
    def _with_aliases(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that knows the markers only by names that no client can guess, those names, and its ids' meaning.

        Encoding the pieces one by one would not do: a marker may strip the spaces beside it, and SentencePiece puts a
        space before the first piece alone.
        """
        plain = tokenizers.Tokenizer(self._backend.model)  # The vocabulary is shared.
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        secret = secrets.token_hex(12)
        aliases = {name: f"<{secret} {token_id}>" for name, token_id in self.ids.items()}
        renamed = {
            token_id: tokenizers.AddedToken(
                aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            if token.content in aliases
            else token
            for token_id, token in self._added.items()
        }
        plain.add_tokens(list(renamed.values()))
        own_ids = {token.content: own_id for own_id, token in plain.get_added_tokens_decoder().items()}
        return plain, aliases, {own_ids[token.content]: token_id for token_id, token in renamed.items()}

    def _masked_inputs(
        self, messages: Messages, variables: Mapping[str, Any], masks: Mapping[str, str]
    ) -> tuple[Messages, Mapping[str, Any]]:
        swaps = {character: masks[character] for character in self._delimiters}
        swaps |= {word: masks[word[0]] + word[1:] for word in self._words}

        def masked(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {masked(key): masked(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [*map(masked, value)] if isinstance(value, list) else (*map(masked, value),)
            return _swapped(value, swaps) if isinstance(value, str) else value

        def masked_message(message: dict[str, Any]) -> dict[str, Any]:
            fields = {name: masked(value) for name, value in message.items()} | {"role": message["role"]}
            if message["role"] in _TRUSTED_ROLES:
                parts = enumerate(self._within_a_turn.split(message["content"]))
                fields["content"] = "".join(part if index % 2 else masked(part) for index, part in parts)
            return fields

        try:
            return [*map(masked_message, messages)], {name: masked(value) for name, value in variables.items()}
        except RecursionError:
            raise RequestError("The messages are nested too deeply. Flatten them.", "messages") from None


def _unused_masks(characters: Iterable[str], text: str) -> dict[str, str]:
    used = set() if text.isascii() else set(text)
    unused = (mask for mask in map(chr, _MASKS) if mask not in used)
    try:
        return {character: next(unused) for character in characters}
    except StopIteration:
        raise RequestError(
            "The messages hold nearly all of CJK Extension B, of which a few must be free. Send less of it.", "messages"
        ) from None


def _swapped(text: str, swaps: Mapping[str, str]) -> str:
    for old, new in swaps.items():
        text = text.replace(old, new)
    return text


def _replaced(pieces: Iterable[Any], swaps: Mapping[str, str]) -> list[str | Marker]:
    return [_swapped(piece, swaps) if isinstance(piece, str) else piece for piece in pieces]


def _markers(pieces: Iterable[str | Marker]) -> list[str]:
    return [piece.name for piece in pieces if isinstance(piece, Marker)]


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest. It branches as a trie does, so a thousand names cost no more than a few."""

    def branches(endings: Sequence[str]) -> str:
        options = []
        for _, group in groupby(filter(None, endings), lambda ending: ending[0]):
            shared = os.path.commonprefix(alike := list(group))  # noqa: RUF071  (not paths)
            options.append(re.escape(shared) + branches([ending[len(shared) :] for ending in alike]))
        return f"(?:{'|'.join(options)}){'?' * ('' in endings)}" if options else ""

    return re.compile(f"({branches(sorted(set(names))) or '(?!)'})")
