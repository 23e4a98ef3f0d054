"""The token sequences that `bad_words` rules out."""

from collections.abc import Sequence

from surefoot.backends.request_rows import BAD_WORDS_ROOM
from surefoot.checkpoint import Tokenizer
from surefoot.errors import RequestError


def spell_bad_words(words: Sequence[str], tokenizer: Tokenizer, vocab_size: int) -> list[list[int]]:
    """As vLLM does: each word bare, and after a space if that only changes its tokens and adds none."""
    spellings = []
    for word in words:
        try:
            bare, spaced = (tokenizer.encode(space + word.lstrip(), add_special_tokens=False) for space in ("", " "))
        except RequestError as error:
            raise RequestError(str(error), "bad_words") from None
        if not bare:
            raise RequestError(f"The bad word {word!r} has no token once its leading space is gone.", "bad_words")
        spellings += [bare, spaced] if len(spaced) == len(bare) and spaced[0] != bare[0] else [bare]
    if (needed := sum(1 + len(spelling) for spelling in spellings)) > BAD_WORDS_ROOM:
        raise RequestError(
            f"bad_words take {needed:,} tokens, with one to end each spelling, and there is room for "
            f"{BAD_WORDS_ROOM:,}. Give fewer or shorter words.",
            "bad_words",
        )
    # The model cannot say a word with a token that it lacks.
    return [spelling for spelling in spellings if max(spelling) < vocab_size]
