"""Parses, renders, tokenizes and compiles off the event loop. A costly request waits only for others like it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

from surefoot.multimodal.audio.parts import has_audio, names_audio
from surefoot.server.body import parse_object

_LARGE_BODY_BYTES = 256 << 10
_SMALL_BODY_BYTES = 8 << 10  # Parsed in less time than a change of threads takes.
_GRAMMAR_FIELDS = ("response_format", "structured_outputs", "tools")

_Prepared = TypeVar("_Prepared")


class _Lane:
    """No API key has more work in the pool than there are threads, so a key's backlog keeps only that key waiting."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, f"surefoot-{name}")
        self._turns: defaultdict[int | None, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(threads))

    async def run(self, key: int | None, work: Callable[[], _Prepared]) -> _Prepared:
        async with nullcontext() if key is None else self._turns[key]:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)


class Preparer:
    def __init__(self) -> None:
        self._plain = _Lane(2, "plain")
        self._grammars = _Lane(4, "grammar")
        self._large = _Lane(1, "large")  # One at a time, as each may need much memory.
        self._audio = _Lane(2, "audio")  # A small file may take seconds to decode.

    async def prepare(self, key: int | None, body: bytearray, make: Callable[[dict[str, Any]], _Prepared]) -> _Prepared:
        if len(body) > _LARGE_BODY_BYTES:
            return await (self._audio if names_audio(body) else self._large).run(key, lambda: make(parse_object(body)))
        is_small = len(body) <= _SMALL_BODY_BYTES
        given = parse_object(body) if is_small else await self._plain.run(key, lambda: parse_object(body))
        if has_audio(given.get("messages")):
            return await self._audio.run(key, lambda: make(given))
        lane = self._grammars if any(map(given.get, _GRAMMAR_FIELDS)) else self._plain
        return await lane.run(key, lambda: make(given))

    async def prepare_audio(self, key: int | None, make: Callable[[], _Prepared]) -> _Prepared:
        return await self._audio.run(key, make)
