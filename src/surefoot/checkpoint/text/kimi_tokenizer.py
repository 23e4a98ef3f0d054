"""Kimi's tiktoken.model. The file has only the ranks; the rest is in the checkpoint's code, and so is stated here."""

from base64 import b64decode
from pathlib import Path

import tokenizers

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.reading import one_line, read_text
from surefoot.checkpoint.text.ranked_bytes import ranked_tokenizer
from surefoot.errors import CheckpointError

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
