"""Compiles grammars for one model's vocabulary, or refuses them. Any thread may use it."""

import json
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from surefoot.checkpoint import Tokenizer
from surefoot.engine.grammar import translation
from surefoot.engine.grammar.cursor import Grammar, cause_of, mask_of
from surefoot.engine.grammar.params import PARAM, GrammarSource
from surefoot.errors import EngineError, RequestError

_REMEMBERED_GRAMMARS = 32
# A longer one is tried out in a process of its own first.
_LONGEST_HARMLESS = 2048


class _Vocabulary:
    """What llguidance reads. The bytes are the detokenizer's own, so the grammar sees the text that the user will."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token_ids[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self._special = {token for token in tokenizer.special_ids if token < size}.union(eos_token_ids)
        self.special_token_ids = sorted(self._special)
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=list(eos_token_ids))

    def __call__(self, text: str) -> list[int]:
        """Spells text that the grammar forces, as the model would expect it if that gives these very bytes."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        spelled = (self.tokens[token] for token in ids if token < len(self.tokens) and token not in self._special)
        if b"".join(spelled) == text.encode() or not hasattr(self, "compiled"):
            return ids
        return self.compiled.greedy_tokenize(text)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        if not eos_token_ids:
            raise RequestError(f"This model has no end of sequence, so it cannot end a reply for {PARAM}.", PARAM)
        vocabulary = _Vocabulary(tokenizer, vocab_size, sorted(eos_token_ids))
        self._tokenizer = vocabulary.compiled
        self._special_tokens = [tokenizer.token_text(token) for token in vocabulary.special_token_ids]
        self._eos_token_ids = eos_token_ids
        self._vocab_size = vocab_size
        self.compile = lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    def _compile(self, source: GrammarSource) -> Grammar:
        try:
            matcher = LLMatcher(self._tokenizer, self._translate(source), log_level=0, limits=translation.LIMITS)
            first_mask = mask_of(matcher, self._vocab_size)
            if not matcher.is_error() and not first_mask.any():
                raise ValueError("no token can begin it")
            # Drafts and preemption need to take tokens back, which some of Lark's options rule out.
            probe = matcher.deep_copy()
            probe.consume_token(int(np.unpackbits(first_mask.view(np.uint8), bitorder="little").argmax()))
            if not probe.rollback(1):
                raise ValueError(probe.get_error())
        except ValueError as error:
            raise RequestError(f"{PARAM}.{source.kind} cannot be used: {cause_of(error)}. Correct it.", PARAM) from None
        return Grammar(matcher, first_mask, self._vocab_size, self._eos_token_ids)

    def _translate(self, source: GrammarSource) -> str:
        if len(source.text) <= _LONGEST_HARMLESS:
            return translation.translate(*source, self._special_tokens)
        trial = subprocess.run(
            [sys.executable, "-P", translation.__file__],
            input=json.dumps([*source, self._special_tokens]),
            capture_output=True,
            text=True,
            start_new_session=True,  # Ctrl-C is not for it.
        )
        if trial.returncode < 0:
            raise ValueError(
                f"its references go too deep, or it takes more than {translation.TRIAL_SECONDS} s to compile"
            )
        if trial.returncode:
            raise EngineError(f"The process that tries grammars out failed: {trial.stderr.strip()[-200:]}")
        result: dict[str, str] = json.loads(trial.stdout)
        if "error" in result:
            raise ValueError(result["error"])
        return result["grammar"]
