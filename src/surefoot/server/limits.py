"""Bounds what the open requests hold together, and prepares costly ones apart from the rest."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from fastapi import HTTPException, Request

from surefoot.multimodal.parts import has_media, names_media
from surefoot.server.auth import FIRST_KEY
from surefoot.server.http import MAX_BODY_BYTES, parse_object, read_body
from surefoot.server.wire import WireObject

_LARGE_BODY_BYTES = 256 << 10
_SMALL_BODY_BYTES = 8 << 10  # Parsed in less time than a change of threads takes.
_GRAMMAR_FIELDS = ("response_format", "structured_outputs", "tools", "text", "output_config", "output_format")
_Prepared = TypeVar("_Prepared")
_Form = TypeVar("_Form", bound=WireObject)


class ConcurrencyLimit:
    """Only the event loop uses it. Each API key can have its even share, whatever the others have taken."""

    def __init__(self, limit: int, what: str, num_keys: int, on_refusal: Callable[[], None]) -> None:
        self.limit = limit
        self.description = f"{limit:,} {what}"
        self.holders = 0
        self._even_part = limit // num_keys if num_keys > 1 else 0
        self._on_refusal = on_refusal
        self._taken = 0
        self._taken_by_key: Counter[int | None] = Counter()
        self._shared: dict[object, ExitStack] = {}
        self._sharers: Counter[object] = Counter()

    @contextmanager
    def holding(self, key: int | None, count: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes more. All come back at the end of the block."""
        held = 0

        def take(more: int) -> None:
            nonlocal held
            if more and self._taken + more > self.limit and self._taken_by_key[key] + more > self._even_part:
                self._on_refusal()
                raise server_full(self.description)
            held += more
            self._taken += more
            self._taken_by_key[key] += more

        self.holders += 1
        try:
            take(count)
            yield take
        finally:
            self.holders -= 1
            self._taken -= held
            self._taken_by_key[key] -= held

    @contextmanager
    def sharing(self, key: int | None, thing: object, count: int) -> Iterator[None]:
        """As `holding`, but a thing counts once, however many requests hold it."""
        if thing not in self._shared:
            (held := ExitStack()).enter_context(self.holding(key, count))
            self._shared[thing] = held
        self._sharers[thing] += 1
        try:
            yield
        finally:
            self._sharers[thing] -= 1
            if not self._sharers[thing]:
                del self._sharers[thing]
                self._shared.pop(thing).close()


class Limits(NamedTuple):
    choices: ConcurrencyLimit
    body_bytes: ConcurrencyLimit
    prompt_tokens: ConcurrencyLimit
    feature_bytes: ConcurrencyLimit
    grammar_bytes: ConcurrencyLimit


def server_full(what_it_takes: str) -> HTTPException:
    return HTTPException(429, f"The server is full: it takes {what_it_takes}. Retry later.", {"Retry-After": "1"})


async def read_fields(
    request: Request, form: type[_Form], body_bytes: ConcurrencyLimit, limit: int = MAX_BODY_BYTES
) -> _Form:
    """For the routes that need the first key. An empty body has no fields."""
    with body_bytes.holding(FIRST_KEY, 0) as reserve:
        body = await read_body(request, reserve, limit)
        return await asyncio.to_thread(lambda: form.parse(parse_object(body) if body else {}))


class _FairPool:
    """No API key has more work in the pool than there are threads, so a key's backlog keeps only that key waiting."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, f"surefoot-{name}")
        self._semaphores: defaultdict[int | None, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(threads))

    async def run(self, key: int | None, work: Callable[[], _Prepared]) -> _Prepared:
        async with nullcontext() if key is None else self._semaphores[key]:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)


def _may_have_grammar(given: dict[str, Any]) -> bool:
    """/inference/v1/generate has its constraint among the sampling_params."""
    objects = (given, given.get("sampling_params"))
    return any(fields.get(name) for fields in objects if isinstance(fields, dict) for name in _GRAMMAR_FIELDS)


class Preparer:
    """Parses and tokenizes requests in a thread pool for each kind, so a costly one waits only behind its like."""

    def __init__(self) -> None:
        self._plain = _FairPool(2, "plain")
        self._grammars = _FairPool(4, "grammar")
        self._large = _FairPool(1, "large")  # One at a time, as each may need much memory.
        self._media = _FairPool(2, "media")  # A small file may take seconds to fetch or to decode.

    async def prepare(self, key: int | None, body: bytearray, make: Callable[[dict[str, Any]], _Prepared]) -> _Prepared:
        if len(body) > _LARGE_BODY_BYTES:
            return await (self._media if names_media(body) else self._large).run(key, lambda: make(parse_object(body)))
        is_small = len(body) <= _SMALL_BODY_BYTES
        given = parse_object(body) if is_small else await self._plain.run(key, lambda: parse_object(body))
        if has_media(given.get("messages")) or has_media(given.get("input")):
            return await self._media.run(key, lambda: make(given))
        pool = self._grammars if _may_have_grammar(given) else self._plain
        return await pool.run(key, lambda: make(given))

    async def prepare_media(self, key: int | None, make: Callable[[], _Prepared]) -> _Prepared:
        return await self._media.run(key, make)
