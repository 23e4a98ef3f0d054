"""Parses, renders, tokenizes and compiles off the event loop. A costly request waits only for others like it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from surefoot.checkpoint.text.audio_parts import has_audio, names_audio
from surefoot.server.body import parse_object

_LARGE_BODY_BYTES = 256 << 10
_SMALL_BODY_BYTES = 8 << 10  # Parsed in less time than a change of threads takes.
_GRAMMAR_FIELDS = ("response_format", "structured_outputs", "tools")

_Prepared = TypeVar("_Prepared")


class Preparer:
    def __init__(self) -> None:
        self._plain = ThreadPoolExecutor(2, "surefoot-plain")
        self._grammars = ThreadPoolExecutor(4, "surefoot-grammar")
        self._large = ThreadPoolExecutor(1, "surefoot-large")  # One at a time, as each may need much memory.
        self._audio = ThreadPoolExecutor(2, "surefoot-audio")  # A small file may take seconds to decode.

    async def prepare(self, body: bytearray, make: Callable[[dict[str, Any]], _Prepared]) -> _Prepared:
        run = asyncio.get_running_loop().run_in_executor
        if len(body) > _LARGE_BODY_BYTES:
            return await run(self._audio if names_audio(body) else self._large, lambda: make(parse_object(body)))
        given = parse_object(body) if len(body) <= _SMALL_BODY_BYTES else await run(self._plain, parse_object, body)
        if has_audio(given.get("messages")):
            return await run(self._audio, make, given)
        return await run(self._grammars if any(map(given.get, _GRAMMAR_FIELDS)) else self._plain, make, given)

    async def prepare_audio(self, make: Callable[[], _Prepared]) -> _Prepared:
        return await asyncio.get_running_loop().run_in_executor(self._audio, make)
