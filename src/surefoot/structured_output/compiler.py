"""Compiles grammars for one model's vocabulary, or refuses them. Any thread may use it."""

import json
import logging
import threading
import time
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, StructTag, grammar_from

from surefoot.errors import RequestError, warn_once
from surefoot.sampling_params import PARAM, GrammarSource
from surefoot.structured_output import lark
from surefoot.structured_output.matcher import Mask, cause_of
from surefoot.structured_output.schema import enforceable
from surefoot.structured_output.trial import Passed, Trials, Vocabulary
from surefoot.tokenizer.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

CACHED_GRAMMARS = 32
CACHED_BYTES = 512 << 20
CACHED_MASK_SECONDS = 1.0  # A lexer grows with the masks that it makes.
_LONGEST_HOLD_SECONDS = 0.001


def translate(kind: str, text: str, special_tokens: Collection[str], unenforced: set[str] | None = None) -> str:
    """Raises ValueError. The keywords that it drops from any schema are added to `unenforced`."""
    unenforced = set() if unenforced is None else unenforced
    in_lark = partial(_in_lark, unenforced)
    match kind:
        case "json":
            schema = enforceable(json.loads(text), unenforced)
            return schema if isinstance(schema, str) else json.dumps({"grammars": [{"json_schema": schema}]})
        case "regex":
            return grammar_from("regex", text)
        case "choice":
            # As one terminal: the parser would hold an item for each string.
            return f"start: CHOICE\nCHOICE: {' | '.join(map(lark.literal, json.loads(text)))}"
        case "structural_tag":
            return lark.rewrite(structural_tags(json.loads(text), special_tokens), in_lark)
        case _:
            return lark.rewrite(grammar_from("grammar", text), in_lark)


def _in_lark(unenforced: set[str], given: Any) -> str:
    schema = enforceable(given if isinstance(given, dict) else {"allOf": [given]}, unenforced)
    return f"%lark {{\n{schema}\n}}" if isinstance(schema, str) else f"%json {json.dumps(schema)}"


def structural_tags(spec: dict[str, Any], special_tokens: Collection[str]) -> str:
    match spec:
        case {"format": {"type": "triggered_tags", "tags": [_, *_] as listed, "triggers": [*triggers], **others}}:
            if option := next((str(name) for name, value in others.items() if value), None):
                raise ValueError(f"{option[:40]!r} is not supported in triggered_tags")
            tags = [_tag(_as_structure(each), triggers) for each in listed]
        case {"format": dict()}:
            raise ValueError("its format must have the type triggered_tags, and the lists 'tags' and 'triggers'")
        case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
            tags = [_tag(structure, triggers) for structure in structures]
        case _:
            raise ValueError("it needs the lists 'structures' and 'triggers'")
    return StructTag.to_grammar(tags, assume_special=all(tag.trigger in special_tokens for tag in tags))


def _as_structure(tag: object) -> object:
    """From xgrammar's form."""
    match tag:
        case {"content": {"type": "json_schema", "json_schema": dict(schema), **others}, **ends}:
            if all(value in (None, False, "json") for value in others.values()):
                return ends | {"schema": schema}
    raise ValueError("the content of each tag must have the type json_schema, with the style json and no other option")


def _tag(structure: object, triggers: list[object]) -> StructTag:
    match structure:
        case {"begin": str(begin), "schema": dict(schema), "end": str(end)}:
            for trigger in triggers:
                if isinstance(trigger, str) and trigger and begin.startswith(trigger):
                    return StructTag(trigger=trigger, begin=begin, grammar=schema, end=end)
            raise ValueError(f"{begin!r} begins with none of the triggers")
    raise ValueError("each structure needs the strings 'begin' and 'end' and the object 'schema'")


class CompiledGrammar:
    """Shared by requests, which copy the matcher and never advance it.

    The copies share one lexer, and llguidance would wait for that without giving up the GIL. Hold `lock` to use them.
    """

    def __init__(self, vocabulary: Vocabulary, passed: Passed, eos_token_ids: frozenset[int]) -> None:
        self.lock = threading.Lock()
        self.eos_token_ids = eos_token_ids
        self.memory_bytes = passed.memory_bytes
        self.is_reusable = True
        self._vocabulary = vocabulary
        self._mask_seconds = 0.0
        self._executor: LLExecutor | None = None
        self._empty = vocabulary.matcher('start: ""')
        self.matcher = vocabulary.matcher(passed.grammar)
        self.first_mask = self._mask(self.matcher)

    def mask(self, matcher: LLMatcher) -> Mask:
        started = time.thread_time()
        mask = self._mask(matcher)
        self._mask_seconds += time.thread_time() - started
        # A lexer that has failed stays so, for every copy.
        self.is_reusable &= self._mask_seconds < CACHED_MASK_SECONDS and not matcher.is_error()
        return mask

    def consume(self, matcher: LLMatcher, token: int) -> None:
        if self._executor:
            # llguidance gives up the GIL for this only if it has several matchers. The second is empty.
            self._executor.consume_token_par([(matcher, token), (self._empty, token)])
            return
        started = time.thread_time()
        matcher.consume_token(token)
        if time.thread_time() - started > _LONGEST_HOLD_SECONDS:
            self._executor = LLExecutor(1)

    def _mask(self, matcher: LLMatcher) -> Mask:
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: -(-len(self._vocabulary.tokens) // 32)]
        # A matcher that has failed allows the end of sequence, which would pass for success.
        return np.zeros_like(mask) if matcher.is_error() else mask


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        if not eos_token_ids:
            raise RequestError(f"This model has no end of sequence, so it cannot end a reply for {PARAM}.", PARAM)
        tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        special = sorted({token for token in tokenizer.special_ids if token < vocab_size} | eos_token_ids)
        ends = sorted(eos_token_ids)
        self._trials = Trials(tokens, special, ends)
        self._vocabulary = Vocabulary(tokens, special, ends, lambda text: tokenizer.encode(text, False))
        self._eos_token_ids = eos_token_ids
        self._cache: dict[tuple[str | None, GrammarSource], CompiledGrammar] = {}  # The last one used comes last.
        self._lock = threading.Lock()

    def compile(self, source: GrammarSource, cache_salt: str | None) -> CompiledGrammar:
        """A quick answer would show that someone has sent this grammar before, so only equal salts share one."""
        key = cache_salt, source
        with self._lock:
            grammar = self._cache.get(key)
        if grammar is None or not grammar.is_reusable:
            grammar = self._compile(source)
        with self._lock:
            kept = {other: each for other, each in self._cache.items() if each.is_reusable and other != key}
            kept[key] = grammar
            while len(kept) > CACHED_GRAMMARS or sum(each.memory_bytes for each in kept.values()) > CACHED_BYTES:
                del kept[next(iter(kept))]
            self._cache = kept
        return grammar

    def _compile(self, source: GrammarSource) -> CompiledGrammar:
        try:
            grammar = CompiledGrammar(self._vocabulary, passed := self._trials.run(*source), self._eos_token_ids)
            if grammar.matcher.is_error():
                raise ValueError(grammar.matcher.get_error())
        except ValueError as error:
            raise RequestError(f"{PARAM}.{source.kind} cannot be used: {cause_of(error)}. Correct it.", PARAM) from None
        for keyword in passed.unenforced:
            _warn_of(keyword)
        return grammar


def _warn_of(keyword: str) -> None:
    why = (
        "is unknown, and only describes" if keyword == "format" else "cannot be enforced, and the schema is not strict"
    )
    warn_once(_log, f"A schema has a use of {keyword} that {why}. A reply may not fit it.")
