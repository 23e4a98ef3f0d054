"""A vocabulary in tiktoken's form, which is byte strings in order of rank, as a tokenizer that gives the same ids."""

from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from surefoot.checkpoint.text.spelling import BYTE_OF_CHARACTER

_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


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
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(list(specials))
    return backend
