"""The steps around the BPE of a byte-level or a SentencePiece tokenizer, for one that is built or changed here."""

from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

SPACE = "\u2581"  # As SentencePiece spells it.


def use_byte_level(backend: tokenizers.Tokenizer, patterns: Iterable[str]) -> None:
    """Each pattern divides the pieces that the one before it left. Merges stay within a piece."""
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()


def use_sentencepiece(backend: tokenizers.Tokenizer, prepend_scheme: str) -> None:
    """Beside Metaspace's schemes there is `each`: even a piece of text that starts with a space gets one more."""
    if prepend_scheme == "each":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
        backend.pre_tokenizer = None
    else:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps if prepend_scheme == "never" else [*steps, decoders.Strip(" ", 1)])
