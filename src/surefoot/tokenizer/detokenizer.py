"""Turns a reply's tokens into text as they arrive."""

import codecs
from collections.abc import Sequence
from itertools import islice

from surefoot.tokenizer.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3  # of a UTF-8 character


def last_spelled(tokenizer: Tokenizer, token_ids: Sequence[int], skip_special_tokens: bool) -> list[int]:
    """All of a prompt that a detokenizer needs. Finding it takes long if the prompt ends in many special tokens."""
    spelled = (token_id for token_id in reversed(token_ids) if tokenizer.token_bytes(token_id, skip_special_tokens))
    return list(islice(spelled, _MAX_UNFINISHED_BYTES))[::-1]


class Detokenizer:
    """The pieces add up to what the reply adds to the decoded prompt, and none ends inside a character."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        skip_special_tokens: bool,
        kept_ids: Sequence[int] = (),
    ) -> None:
        """`kept_ids` are special tokens that are never skipped."""
        self._tokenizer = tokenizer
        self._kept_ids = kept_ids
        self._skip_special_tokens = skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        tail = b"".join(map(tokenizer.token_bytes, last_spelled(tokenizer, prompt_token_ids, skip_special_tokens)))
        self._utf8.decode(tail)  # a prompt given as ids may end inside a character, which the reply then completes
        self._strip_space = tokenizer.strips_leading_space and not tail

    def push(self, token_id: int) -> str:
        """Return the characters that this token completes."""
        data = self._tokenizer.token_bytes(token_id, self._skip_special_tokens and token_id not in self._kept_ids)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Return U+FFFD if the reply ended inside a character."""
        return self._utf8.decode(b"", final=True)
