"""Turns a vocabulary entry into the bytes that it stands for.

The decoders of `tokenizers` work on whole sequences and return text, so they can neither give the bytes of half a
character nor stream a run of invalid bytes in linear time. This follows their steps one token at a time instead.
"""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from surefoot.errors import CheckpointError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """A visible Latin-1 character stands for its own byte; the other bytes take the code points from 256 up."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


BYTE_OF_CHARACTER = _byte_level_alphabet()


class Spelling:
    def __init__(self, backend: tokenizers.Tokenizer, path: Path) -> None:
        self.strips_leading_space = False  # encoding put a space before the text, and decoding takes it off
        self._replacements: list[tuple[str, str]] = []
        self._byte_level = self._byte_fallback = self._fused = False
        if backend.decoder is None:
            raise CheckpointError(f"{path} has no decoder, so tokens cannot become text. Give another --tokenizer.")
        self._add_step(json.loads(backend.decoder.__getstate__()), path)

    def to_bytes(self, token: str) -> bytes:
        for old, new in self._replacements:
            token = token.replace(old, new)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if self._byte_level and all(character in BYTE_OF_CHARACTER for character in token):
            return bytes(BYTE_OF_CHARACTER[character] for character in token)
        return token.encode()

    def _add_step(self, step: dict[str, Any], path: Path) -> None:
        match step:
            case {"type": "Sequence", "decoders": steps}:
                for inner in steps:
                    self._add_step(inner, path)
            case {"type": "ByteLevel"}:
                self._byte_level = self._fused = True
            case {"type": "ByteFallback"}:
                self._byte_fallback = True
            case {"type": "Fuse"}:
                self._fused = True
            case {"type": "Replace", "pattern": {"String": old}, "content": new} if not self._fused:
                self._replacements.append((old, new))
            case {"type": "Metaspace", "replacement": marker, "prepend_scheme": scheme} if not self._fused:
                self._replacements.append((marker, " "))
                self.strips_leading_space = scheme != "never"
            case {"type": "Strip", "content": " ", "start": 1, "stop": 0} if self._fused:
                self.strips_leading_space = True
            case _:
                raise CheckpointError(
                    f"{path} decodes with a {step['type']} step that is not supported. "
                    "Give a byte-level or SentencePiece-style --tokenizer."
                )
