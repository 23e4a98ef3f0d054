"""Makes the guides of requests. Any thread may use it."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from surefoot.engine.grammar.cursor import Cursor, Mask
from surefoot.engine.grammar.guide import Guide, MaskSource, MaskThreads
from surefoot.engine.grammar.trigger import Trigger
from surefoot.sampling_params import StructuredOutputsParams, grammar_source
from surefoot.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from surefoot.engine.grammar.compiler import GrammarCompiler


class Guides:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._threads = MaskThreads()
        self._first_use = threading.Lock()
        self._triggers: dict[int, Trigger] = {}

    def cursors(
        self, params: StructuredOutputsParams, allowed: Mask, after_token: int | None, cache_salt: str | None
    ) -> Callable[[], Cursor]:
        """Compiles the grammar. The result makes a cursor for each reply."""
        source = grammar_source(params)
        with self._first_use:
            compiler = self._compiler
        grammar = compiler.compile(source, cache_salt)
        trigger = None if after_token is None else self._trigger(after_token)
        return lambda: Cursor(grammar, allowed, trigger)

    def guide(self, cursor: MaskSource, prompt_len: int) -> Guide:
        return Guide(cursor, self._threads, prompt_len)

    def _trigger(self, token: int) -> Trigger:
        if token not in self._triggers:
            spellings = [self._tokenizer.token_bytes(each) for each in range(self._vocab_size)]
            self._triggers[token] = Trigger(token, spellings)
        return self._triggers[token]

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from surefoot.engine.grammar.compiler import GrammarCompiler

        return GrammarCompiler(self._tokenizer, self._vocab_size, self._eos_token_ids)
