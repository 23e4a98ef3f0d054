"""Text and conversations to token ids, and back."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import tokenizers

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import USUAL_ACCESS, HubAccess, ModelFiles, locate, locate_folder
from surefoot.checkpoint.gguf.files import GgufFiles
from surefoot.checkpoint.reading import read_text
from surefoot.errors import CheckpointError, RequestError, one_line
from surefoot.multimodal.inputs import Clip
from surefoot.tokenizer.chat import Chat, Marker, Piece
from surefoot.tokenizer.chat_format import ChatFormat, check_unicode
from surefoot.tokenizer.chat_template import ChatTemplate
from surefoot.tokenizer.gguf import GgufTokenizer, what_the_file_says
from surefoot.tokenizer.markup import Markup
from surefoot.tokenizer.mistral import BEGIN_AUDIO, TEKKEN, TEKKEN_ROLES, load_tekken
from surefoot.tokenizer.template_sources import find_chat_templates
from surefoot.tokenizer.tiktoken import load_kimi_tokenizer
from surefoot.tokenizer.token_bytes import Spelling
from surefoot.tokenizer.tokenizer_config import (
    SPLITTING_KEYS,
    add_listed_tokens,
    add_named_tokens,
    apply_settings,
    read_extra_tokens,
    read_listed_tokens,
    read_named_tokens,
    resolve_class,
)


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self,
        files: ModelFiles,
        chat_template: str | None = None,
        trusted: bool = False,
        content_format: str = "auto",
        template_defaults: Mapping[str, object] | None = None,
    ) -> None:
        self.template_defaults = template_defaults or {}  # Variables, for a chat that does not set them.
        self.name = files.name
        self._opened_with = (files, chat_template, trusted, content_format)
        gguf = GgufTokenizer(files.tokenizer_metadata(), self.name) if isinstance(files, GgufFiles) else None
        self.settings = settings = gguf.settings if gguf else Config.read(files.find("tokenizer_config.json"))
        token_map = Config.read(files.find("special_tokens_map.json"))
        self.named_tokens = read_named_tokens(settings, token_map)
        sources = (
            gguf.templates if gguf and chat_template is None else find_chat_templates(files, settings, chat_template)
        )
        listed = read_listed_tokens(files, settings)
        if gguf:
            file, path, self._backend, mistral = "GGUF file", Path(self.name), gguf.backend, None
        # This file is fetched last, so that a cache that holds it also holds the optional ones.
        elif file := next(filter(files.has, _FILES), ""):
            path = files.fetch(file)
            self._backend, mistral = load_tekken(path) if file == TEKKEN else (_LOADERS[file](path, settings), None)
        else:
            raise files.missing("tokenizer.json", "Save one with transformers, or give another --tokenizer.")
        self._file = file
        if file == TEKKEN:
            self.named_tokens = TEKKEN_ROLES | self.named_tokens
            # As in mistral_common, text is never taken for a marker, unless a template has to write them.
            self._backend.encode_special_tokens = not sources
        resolved = resolve_class(self._backend, settings, files)
        apply_settings(self._backend, resolved)
        self._spelling = Spelling(self._backend, path)
        self._spelled: dict[int, bytes] = {}  # Every step asks, for every request.
        add_listed_tokens(self._backend, listed, self.name)
        self.eos_token_id = self._find_eos_token_id()
        add_named_tokens(self._backend, [*self.named_tokens.values(), *read_extra_tokens(settings, token_map)])
        self._added_by_files = self._backend.get_added_tokens_decoder()
        self.extra_tokens = read_extra_tokens(resolved, token_map)
        add_named_tokens(self._backend, self.extra_tokens)
        added = self._backend.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        templates = {name: ChatTemplate(*source, self.named_tokens, content_format) for name, source in sources.items()}
        self.markup = Markup(self._backend, templates.values())
        chats = ChatFormat(
            self.name,
            templates,
            self.markup,
            trusted=trusted,
            template_was_given=chat_template is not None,
            mistral=mistral,
            marks_audio=self.is_special(BEGIN_AUDIO.name),
        )
        self.read_chat, self.has_chat_template = chats.read, chats.exists
        self.strips_leading_space = self._spelling.strips_leading_space
        self._path, self._splitting = path, [settings.raw(key) for key in SPLITTING_KEYS]
        self.template_sources = {name: template.source for name, template in templates.items()}
        self.date_formats = sorted({each for template in templates.values() for each in template.date_formats})

    @staticmethod
    def is_in(files: ModelFiles) -> bool:
        return isinstance(files, GgufFiles) or any(map(files.has, _FILES))

    @staticmethod
    def locate(source: str, revision: str | None, access: HubAccess = USUAL_ACCESS) -> ModelFiles:
        """For a tokenizer that is named apart from its model. Its own files win over a GGUF file beside them."""
        with suppress(CheckpointError):
            if Tokenizer.is_in(files := locate_folder(source, revision, access)):
                return files
        return locate(source, revision, access)

    @classmethod
    def open(
        cls, source: str, revision: str | None = None, chat_template: str | None = None, trusted: bool = False
    ) -> "Tokenizer":
        """`source` names a model. `chat_template`, a path or a template, replaces the model's own.

        Only `trusted` messages can hold special tokens.
        """
        return cls(locate(source, revision), chat_template, trusted)

    def with_chat_format(self, chat_template: str | None, content_format: str | None) -> "Tokenizer":
        """Reads its files again, as the template decides which tokens are markers. None keeps what it has."""
        files, own_template, trusted, own_format = self._opened_with
        template = own_template if chat_template is None else chat_template
        return Tokenizer(files, template, trusted, content_format or own_format, self.template_defaults)

    @cached_property
    def digests(self) -> dict[str, str]:
        """Of the "tokenizer" and the "chat template", by what their files say: not by their place or by the release."""
        added = {
            token_id: [token.content, token.special, token.lstrip, token.rstrip]
            for token_id, token in self._added_by_files.items()
        }
        if isinstance(files := self._opened_with[0], GgufFiles):
            stated: object = what_the_file_says(files.tokenizer_metadata())
        else:
            stated = [read_text(self._path), self._splitting, added, self.named_tokens]
        parts = {"tokenizer": stated, "chat template": self.template_sources}
        return {
            name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()
        }

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text, "prompt")
        # The batch call is the one that releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_prompt(self, chat: Chat, add_special_tokens: bool = False) -> list[int]:
        if chat.images:
            raise RequestError(
                f"{chat.images[0].where} is an image, and only text is taken here. Remove it.", "messages"
            )
        if not chat.pieces:
            return self.encode(chat.text, add_special_tokens)
        # Mistral's format is the whole prompt.
        before, after = self.around_a_text if add_special_tokens and self.template_sources else ([], [])
        return [*before, *self.encode_pieces(chat.pieces), *after]

    def encode_pieces(self, pieces: Iterable[Piece]) -> list[int]:
        checked = []
        for piece in pieces:
            if isinstance(piece, Clip):
                raise RequestError(f"{piece.where} is audio, and only text is taken here. Remove it.", "messages")
            if isinstance(piece, Marker) and piece.name not in self.markup.ids:
                raise RequestError(
                    f"The tokenizer of {self.name} lacks {piece.name}. Give the model's own --tokenizer."
                )
            checked.append(piece)
        return self.markup.encode(checked)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        data = b"".join(self.token_bytes(token_id, skip_special_tokens) for token_id in ids)
        return (data.removeprefix(b" ") if self.strips_leading_space else data).decode(errors="replace")

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes:
        """What the token adds in the middle of a text. Spare ids past the vocabulary add nothing."""
        if not 0 <= token_id < 2**32 or (skip_special_tokens and token_id in self.special_ids):
            return b""
        if (spelled := self._spelled.get(token_id)) is None:
            if (token := self._backend.id_to_token(token_id)) is None:
                return b""
            spelled = self._spelled[token_id] = self._spelling.to_bytes(token)
        return spelled

    def token_text(self, token_id: int) -> str:
        """As `token_bytes`, with U+FFFD for part of a character."""
        return self.token_bytes(token_id).decode(errors="replace")

    def vocabulary_entry(self, token_id: int) -> str | None:
        """As tokenizer.json spells it."""
        entry: str | None = self._backend.id_to_token(token_id)
        return entry

    def token_id(self, entry: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(entry)
        return token_id

    def is_special(self, entry: str) -> bool:
        return self.token_id(entry) in self.special_ids

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab(with_added_tokens=True))

    @property
    def base_vocab_size(self) -> int:
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    @cached_property
    def max_token_chars(self) -> int:
        return max(map(len, self.vocabulary()))

    @cached_property
    def around_a_text(self) -> tuple[list[int], list[int]]:
        """The special tokens that are added before any text, and after it."""
        encoding = self._backend.encode("a")
        is_added = encoding.special_tokens_mask
        return encoding.ids[: is_added.index(0)], encoding.ids[len(is_added) - is_added[::-1].index(0) :]

    def _find_eos_token_id(self) -> int | None:
        if (text := self.named_tokens.get("eos_token")) is None:
            return None
        if (token_id := self.token_id(text)) is None:
            raise CheckpointError(
                f"The eos_token of {self.name}, {text!r}, is not in its {self._file}. Fix tokenizer_config.json."
            )
        return token_id


def _load_json(path: Path, _settings: Config) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise CheckpointError(
            f"{path} is not a valid tokenizer: {one_line(error)}. Download it again, or upgrade the tokenizers package."
        ) from error
    # Settings left over from training would cut, pad or randomize prompts.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    return backend


_LOADERS = {"tokenizer.json": _load_json, "tiktoken.model": load_kimi_tokenizer}
_FILES = (*_LOADERS, TEKKEN)  # The first that a model has is used.
