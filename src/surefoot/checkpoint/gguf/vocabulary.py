"""A GGUF file's tokens, which of them end a reply, and its defaults for sampling."""

import re
from enum import IntEnum
from typing import Any

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.file import quoted

PREFIX = "tokenizer.ggml."
TOKENS, MERGES = f"{PREFIX}tokens", f"{PREFIX}merges"

MAX_TOKENS = 1 << 20
MAX_TOKEN_CHARS = 1 << 10
MAX_VOCABULARY_CHARS = 1 << 23

_REMEDY = "Download the file again, or convert the model again."
_PADDING = re.compile(r"\[PAD\d+\]")  # The converter's name for a row of the embeddings that has no token.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file has room for one end token of each role, and most chat models have more. llama.cpp knows these by their text.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<EOT>", "\u2581<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|fim_pad|>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_GLM_ENDS = ("<|user|>", "<|observation|>")
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p", "mirostat", "xtc_probability", "penalty_last_n")
}


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def array(metadata: Config, key: str, kinds: set[type], what: str, length: int | None = None) -> list[Any]:
    """An array's items are of one type."""
    items = metadata.raw(key)
    if not isinstance(items, list) or (items and type(items[0]) not in kinds) or len(items) < (length or 0):
        raise metadata.error(key, f"but it must be a list of {what}. {_REMEDY}")
    return items if length is None else items[:length]


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        tokens = array(metadata, TOKENS, {str}, "strings")
        lengths = [*map(len, tokens)]
        if not 0 < len(tokens) <= MAX_TOKENS or max(lengths) > MAX_TOKEN_CHARS or sum(lengths) > MAX_VOCABULARY_CHARS:
            raise metadata.error(
                TOKENS,
                f"but it must have 1 to {MAX_TOKENS:,} tokens, with at most {MAX_TOKEN_CHARS:,} characters in each and "
                f"{MAX_VOCABULARY_CHARS:,} in all. {_REMEDY}",
            )
        self.kinds: list[int] = [Kind.NORMAL] * len(tokens)
        if (key := f"{PREFIX}token_type") in metadata:
            self.kinds = array(metadata, key, {int}, "a type for each token", len(tokens))
        while len(self.kinds) > 1 and self.is_padding(tokens[len(self.kinds) - 1], self.kinds[-1]):
            self.kinds.pop()
        self.size = len(tokens)  # With the padding at its end, which `tokens` lacks as the original tokenizer does.
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens[: len(self.kinds)])]
        self.ids = dict(zip(self.tokens, range(len(tokens)), strict=False))
        if len(self.ids) < len(self.tokens):
            twice = next(token for index, token in enumerate(self.tokens) if self.ids[token] != index)
            raise metadata.error(TOKENS, f"which has {quoted(twice)} twice. {_REMEDY}")

    @staticmethod
    def is_padding(token: str, kind: int) -> bool:
        return kind != Kind.NORMAL and _PADDING.fullmatch(token) is not None

    def id_of(self, role: str) -> int | None:
        """Files give -1, signed or not, for a token that they lack."""
        key = f"{PREFIX}{role}_token_id"
        if key not in self._metadata:
            usual = _SENTENCEPIECE_IDS.get(role) if self._metadata.raw(f"{PREFIX}model") == "llama" else None
            return usual if usual is not None and usual < len(self.tokens) else None
        token_id = self._metadata.integer(key, minimum=-1)
        if role in ("bos", "eos") and self.size <= token_id != 2**32 - 1:
            raise self._metadata.error(key, f"but the vocabulary has only {self.size:,} tokens. {_REMEDY}")
        return token_id if 0 <= token_id < len(self.tokens) else None

    def end_ids(self) -> set[int]:
        is_glm = self._metadata.raw(f"{PREFIX}pre") in ("glm4", "glm5", "chatglm-bpe")
        ends = {*map(self.id_of, _ENDING_ROLES), *map(self.ids.get, _ENDS + _GLM_ENDS * is_glm)}
        # To Qwen and Gemma this is an HTML tag.
        if "</s>" in self.ids and self.kinds[self.ids["</s>"]] == Kind.CONTROL:
            ends.add(self.ids["</s>"])
        # In gpt-oss's format this ends one message of a reply, such as its reasoning.
        if "<|return|>" in self.ids and "<|call|>" in self.ids:
            ends.discard(self.ids.get("<|end|>"))
        return {token_id for token_id in ends if token_id is not None}


def generation_config(metadata: Config, name: str) -> Config:
    """What generation_config.json would say."""
    fields: dict[str, Any] = {}
    for key, own in _SAMPLING.items():
        value = metadata.raw(f"general.sampling.{key}")
        fields[own] = float(f"{value:.7g}") if isinstance(value, float) else value  # 0.6 as it was, before float32.
    if TOKENS in metadata:
        vocabulary = Vocabulary(metadata)
        fields["eos_token_id"] = sorted(vocabulary.end_ids())
        if (key := f"{PREFIX}suppress_tokens") in metadata:
            listed = array(metadata, key, {int}, "token ids")
            fields["suppress_tokens"] = sorted({token_id for token_id in listed if 0 <= token_id < vocabulary.size})
    return Config(fields, f"the settings for generation of {name}")
