"""A GGUF file's tokenizer. The file has the tokens and their merges or scores, but only a name for how text is split.

Where llama.cpp approximates a model's original tokenizer, this follows the original.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, normalizers, processors

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.gguf.file import MAX_ARRAY_ITEMS
from surefoot.checkpoint.gguf.vocabulary import MERGES, PREFIX, TOKENS, Kind, Vocabulary, array
from surefoot.host.memory import collector_paused
from surefoot.tokenizer import tiktoken
from surefoot.tokenizer.steps import SPACE, use_byte_level, use_sentencepiece
from surefoot.tokenizer.template_sources import Source

_OTHER_TOKENIZER = "Give the original model as --tokenizer."
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
# Special in the original. The converter takes that from them, as llama.cpp's parser would not see them.
_GEMMA4_MARKERS = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    ignore_merges: bool = False  # A piece that is a token is taken whole.
    nfc: bool = False
    add_bos: bool = False


_LEAD, _CONTRACTION, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(digits: str, letter: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The letters that have a case, but for the few that DeepSeek's list of them lacks.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68}"
    r"\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _ASIAN,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3": _Splitting(_by_words(_THREE_DIGITS), ignore_merges=True, add_bos=True),
        "smaug-bpe glm4 glm5": _Splitting(_by_words(_THREE_DIGITS), ignore_merges=True),
        "dbrx chatglm-bpe": _Splitting(_by_words(_THREE_DIGITS)),
        "qwen2 deepseek-r1-qwen": _Splitting(_by_words(_DIGIT), nfc=True),
        "qwen35": _Splitting(_by_words(_DIGIT, r"\p{L}\p{M}"), nfc=True),
        "tekken pixtral": _Splitting(_by_case(_DIGIT), ignore_merges=True, add_bos=True),
        "tekken-num3": _Splitting(_by_case(_FROM_THE_RIGHT), ignore_merges=True, add_bos=True),
        "gpt-4o llama4": _Splitting(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"), ignore_merges=True),
        "kimi-k2": _Splitting((tiktoken.PATTERN,), ignore_merges=True),
        "gpt-2 phi-2 granite-docling": _Splitting((_GPT2,)),
        "smollm starcoder refact minerva-7b": _Splitting((_DIGIT, _GPT2)),
        "deepseek-llm": _Splitting(_DEEPSEEK_LLM),
        "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
        "deepseek-v3": _Splitting(_DEEPSEEK_V3),
    }.items()
    for name in names.split()
}


class GgufTokenizer:
    """The backend, and what tokenizer_config.json and the templates' files would say."""

    @collector_paused()
    def __init__(self, metadata: Config, name: str) -> None:
        self._metadata = metadata
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        self._model = metadata.text(key := f"{PREFIX}model", "")
        if self._model not in builders:
            raise metadata.error(key, f"but only {', '.join(builders)} are known. {_OTHER_TOKENIZER}")
        if metadata.flag(key := f"{PREFIX}normalizer.lowercase", False):
            raise metadata.error(key, f"which is not supported. {_OTHER_TOKENIZER}")
        self._vocabulary = vocabulary = Vocabulary(metadata)
        self.backend, add_bos = builders[self._model]()
        self.backend.add_tokens(list(self._added_tokens()))
        ids = {role: vocabulary.id_of(key) for role, key in _ROLES.items()}
        named = {f"{role}_token": vocabulary.tokens[each] for role, each in ids.items() if each is not None}
        # A role makes its token special, and some files give one to a comma for want of a better id.
        self.settings = Config({role: token for role, token in named.items() if len(token) > 1}, name)
        # Gemma 4 needs its BOS, which its first files did not ask for.
        add_bos = metadata.flag(f"{PREFIX}add_bos_token", add_bos) or self._model == "gemma4"
        first, last = ids["bos"] if add_bos else None, ids["eos"] if self._flag("add_eos_token", False) else None
        self._surround(first, last)
        bos = None if first is None else vocabulary.tokens[first]
        self.templates: dict[str, Source] = {
            kind: (_starting_with(bos, metadata.text(key)), f"{key} of {name}")
            for kind, key in _TEMPLATES.items()
            if metadata.text(key, "")
        }

    def _flag(self, key: str, default: bool) -> bool:
        return self._metadata.flag(PREFIX + key, default)

    def _byte_level(self) -> tuple[tokenizers.Tokenizer, bool]:
        """Each builder also says whether a BOS is added if the file does not say."""
        name = self._metadata.text(key := f"{PREFIX}pre", "")
        if name not in SPLITTINGS:
            problem = "so it does not say how text is split" if name in ("", "default") else "which is not known"
            raise self._metadata.error(key, f"{problem}. {_OTHER_TOKENIZER}")
        splitting = SPLITTINGS[name]
        is_ranked = name == "kimi-k2" and not self._metadata.raw(MERGES)
        merges = self._every_merge(self._normal_tokens()) if is_ranked else self._listed_merges()
        backend = self._bpe(merges, ignore_merges=splitting.ignore_merges)
        use_byte_level(backend, splitting.patterns)
        if self._flag("normalizer.nfc", splitting.nfc):
            backend.normalizer = normalizers.NFC()
        return backend, splitting.add_bos

    def _sentencepiece(self) -> tuple[tokenizers.Tokenizer, bool]:
        """It joins the two neighbours that make the token of the highest score."""
        vocabulary, key = self._vocabulary, f"{PREFIX}scores"
        scores = array(self._metadata, key, {float, int}, "a score for each token", len(vocabulary.tokens))
        score_of = {token: scores[vocabulary.ids[token]] for token in self._normal_tokens()}
        if len(set(score_of.values())) == 1:
            # From a tokenizer.json the converter takes no scores. Ids follow them, but for the runs of spaces.
            score_of = {token: -vocabulary.ids[token] if token.strip(SPACE) else -math.inf for token in score_of}
        # Of equal scores the leftmost pair is joined first, so a run of spaces grows from its left.
        merges = self._every_merge(sorted(score_of, key=lambda token: (-score_of[token], -len(token))))
        # Only new files say where a space is put. Mistral's originals with these markers put none after one.
        usual = "first" if "[INST]" in vocabulary.ids else "each"
        scheme = self._metadata.text(key := f"{PREFIX}metaspace.prepend_scheme", usual)
        if scheme not in (usual, "first", "always", "never"):
            raise self._metadata.error(key, f"which is not known. {_OTHER_TOKENIZER}")
        return self._with_marked_spaces(merges, scheme if self._flag("add_space_prefix", True) else "never"), True

    def _gemma4(self) -> tuple[tokenizers.Tokenizer, bool]:
        return self._with_marked_spaces(self._listed_merges(), "never"), True

    def _with_marked_spaces(self, merges: list[tuple[str, str]], scheme: str) -> tokenizers.Tokenizer:
        vocabulary = self._vocabulary
        unknown = None if (token_id := vocabulary.id_of("unknown")) is None else vocabulary.tokens[token_id]
        backend = self._bpe(merges, byte_fallback=True, unk_token=unknown, fuse_unk=True)
        use_sentencepiece(backend, scheme)
        return backend

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> tokenizers.Tokenizer:
        """As in llama.cpp, a merge counts only if it makes a token of two others. Checking each is slow."""
        ids, options = self._vocabulary.ids, {name: value for name, value in options.items() if value is not None}
        # The library raises an error for such a merge, but panics if it is longer than every token.
        if _most_bytes(map("".join, merges)) <= _most_bytes(ids):
            with suppress(Exception):
                return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
        merges = [(left, right) for left, right in merges if left + right in ids and left in ids and right in ids]
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))

    def _normal_tokens(self) -> list[str]:
        pairs = zip(self._vocabulary.tokens, self._vocabulary.kinds, strict=True)
        return [token for token, kind in pairs if kind == Kind.NORMAL]

    def _listed_merges(self) -> list[tuple[str, str]]:
        listed = array(self._metadata, MERGES, {str}, "strings")
        return [merge.partition(" ")[::2] for merge in listed]

    def _every_merge(self, tokens: list[str]) -> list[tuple[str, str]]:
        """All the ways to make each token of two others."""
        ids = self._vocabulary.ids
        every = (
            (left, right)
            for token in tokens
            for cut in range(len(token) - 1, 0, -1)
            if (left := token[:cut]) in ids and (right := token[cut:]) in ids
        )
        if len(merges := list(islice(every, MAX_ARRAY_ITEMS + 1))) > MAX_ARRAY_ITEMS:
            raise self._metadata.error(TOKENS, f"which makes over {MAX_ARRAY_ITEMS:,} merges. {_OTHER_TOKENIZER}")
        return merges

    def _added_tokens(self) -> Iterator[AddedToken]:
        vocabulary, metadata = self._vocabulary, self._metadata
        ends = vocabulary.end_ids()  # Early files give some of these as ordinary tokens.
        # Phi-3's markers take the whitespace after them, which no file records.
        title = f"{metadata.raw('general.architecture')} {metadata.text('general.name', '')}".lower()
        strips = self._model == "llama" and re.search("phi[- ]?3", title) is not None
        is_kimi = metadata.raw(f"{PREFIX}pre") == "kimi-k2"  # The converter makes all of its added tokens special.
        for token_id, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True)):
            if kind == Kind.NORMAL and token_id not in ends:
                continue
            is_special = kind in (Kind.CONTROL, Kind.UNKNOWN) or token_id in ends or vocabulary.is_padding(token, kind)
            if is_special or kind == Kind.USER_DEFINED:
                is_special |= self._model == "gemma4" and _GEMMA4_MARKERS.fullmatch(token) is not None
                is_special &= not (is_kimi and token in ("<think>", "</think>"))
                rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
                yield AddedToken(token, special=is_special, normalized=False, rstrip=rstrip)

    def _surround(self, first: int | None, last: int | None) -> None:
        """The names stand for ids alone, as a token's own text might not parse in a template."""
        ids = {name: token_id for name, token_id in (("first", first), ("last", last)) if token_id is not None}
        if ids:
            pieces = [name for name in ("first", "$A", "last") if name in ids or name == "$A"]
            self.backend.post_processor = processors.TemplateProcessing(pieces, special_tokens=list(ids.items()))


def _most_bytes(texts: Iterable[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _starting_with(bos: str | None, template: str) -> str:
    """llama.cpp adds the BOS to a chat too, and so some converters take it out of the template."""
    return template if bos is None or "bos_token" in template or bos in template else "{{ bos_token }}" + template


def what_the_file_says(metadata: Config) -> dict[str, Any]:
    """For a digest that is the same in every release."""
    return {key: value for key, value in metadata.fields.items() if key.startswith(PREFIX)}
