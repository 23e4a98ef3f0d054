"""Vocabularies of byte strings in order of rank, and Kimi's tiktoken.model, which holds only those."""

from base64 import b64decode
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import AddedToken

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.reading import read_text
from surefoot.errors import CheckpointError, one_line
from surefoot.tokenizer.steps import use_byte_level
from surefoot.tokenizer.token_bytes import BYTE_OF_CHARACTER

_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
_CLASS = "tokenization_kimi.TikTokenTokenizer"
_SPECIAL_TOKENS = 256
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
PATTERN = "|".join(
    (
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)


def ranked_tokenizer(
    tokens: Sequence[bytes], pattern: str, specials: Sequence[AddedToken], specials_first: bool = False
) -> tokenizers.Tokenizer:
    """`pattern` matches the pieces that merges stay within. A ValueError says what is wrong with the tokens."""
    entries = [token.decode("latin-1").translate(_CHARACTER_OF_BYTE) for token in tokens]
    names, known = [special.content for special in specials], set(entries)
    ids = {entry: index for index, entry in enumerate(names + entries if specials_first else entries + names)}
    if len(ids) < len(entries) + len(names):
        raise ValueError("two tokens are the same")
    if not known.issuperset(BYTE_OF_CHARACTER):
        raise ValueError("some bytes have no token")
    # tiktoken joins the two neighbours that make the token of the lowest rank, however they divide it.
    merges = [
        (entry[:cut], entry[cut:])
        for entry in entries
        for cut in range(1, len(entry))
        if entry[:cut] in known and entry[cut:] in known
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=True))
    use_byte_level(backend, [pattern])
    backend.add_tokens(list(specials))
    return backend


def load_kimi_tokenizer(path: Path, settings: Config) -> tokenizers.Tokenizer:
    """`settings` is tokenizer_config.json."""
    if _CLASS not in str(settings.raw("auto_map")):
        raise settings.error(
            "auto_map",
            f"and {path.name} can be read only for {_CLASS}, since it does not say how text is split. "
            "Give a --tokenizer that has a tokenizer.json.",
        )
    try:
        tokens = _read_ranks(read_text(path))
        ids = range(len(tokens), len(tokens) + _SPECIAL_TOKENS)
        return ranked_tokenizer(tokens, PATTERN, [_special_token(settings, token_id) for token_id in ids])
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"{path} is not a valid tokenizer: {one_line(error)}. Download it again.") from error


def _read_ranks(text: str) -> list[bytes]:
    """A line is a token in base64, and its rank."""
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if any(len(line) != 2 for line in lines):
        raise ValueError("a line is not a token and its rank")
    ranked = {int(rank): b64decode(token, validate=True) for token, rank in lines}
    if ranked.keys() != set(range(len(lines))):
        raise ValueError("the ranks do not count up from 0")
    return [ranked[rank] for rank in range(len(lines))]


def _special_token(settings: Config, token_id: int) -> tokenizers.AddedToken:
    entry = settings.section("added_tokens_decoder").section(str(token_id))
    text = entry.text("content", f"<|reserved_token_{token_id}|>")
    return tokenizers.AddedToken(text, special=entry.flag("special", not entry), normalized=False)
