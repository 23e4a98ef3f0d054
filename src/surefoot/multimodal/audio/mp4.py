"""Checks the boxes of an MP4, M4A or QuickTime file before FFmpeg sees it.

FFmpeg builds an index of every sample that the file's tables claim as it opens it, and a few bytes can claim billions.
It also acts on a box wherever that lies. So it gets a copy in which only the boxes that were checked keep their names.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.multimodal.audio.framing import CUT_OFF, DAMAGED, JOINED, BadAudioError

MOST_INDEX_ENTRIES = 1 << 21

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_TABLES = (b"stsd", b"stts", b"ctts", b"stsc", b"stsz", b"stz2", b"stco", b"co64")
# Not `dinf`, which can name another file, nor `cmov`, which holds compressed boxes.
_CHILDREN = {
    b"": (b"ftyp", b"moov", b"moof", b"mdat"),
    b"moov": (b"mvhd", b"trak", b"mvex"),
    b"mvex": (b"trex",),
    b"trak": (b"tkhd", b"edts", b"mdia"),
    b"edts": (b"elst",),
    b"mdia": (b"mdhd", b"hdlr", b"minf"),
    b"minf": (b"stbl",),
    b"stbl": _TABLES,
    b"moof": (b"mfhd", b"traf"),
    b"traf": (b"tfhd", b"tfdt", b"trun"),
}
_REPEATED = (b"moof", b"mdat", b"trak", b"trex", b"traf", b"trun")
_NOT_IN_A_DESCRIPTION = re.compile(b"|".join([*_TABLES[1:], b"elst", b"trun", b"sgpd", b"sbgp", b"cmov", b"dref"]))
_NAME = re.compile(rb"[ -~\xa9]{4}")
_MOST_TAG_BYTES = 8192  # That taggers leave after the last box.


class _Box(NamedTuple):
    name: bytes
    start: int
    body: int
    end: int


def is_mp4(data: bytes) -> bool:
    return data[4:8] in _FIRST_BOXES


def checked(data: bytes, step: Callable[[], None]) -> tuple[bytes, bool]:
    """The copy, and whether it is fragmented. `step` is called for each box, and may raise."""
    copy, entries, fragmented = bytearray(data), 0, False

    def leaves(parent: _Box) -> Iterator[_Box]:
        """Each track comes after its own."""
        seen = set()
        for box in _boxes(data, parent, step):
            if box.name not in _CHILDREN[parent.name]:
                copy[box.start + 4 : box.start + 8] = b"skip"
                continue
            if box.name in seen and box.name not in _REPEATED:
                raise BadAudioError(DAMAGED.format(box.start) if parent.name else JOINED)
            seen.add(box.name)
            if box.name in _CHILDREN:
                yield from leaves(box)
            yield box

    track: dict[bytes, NDArray[np.uint32]] = {}
    for box in leaves(_Box(b"", 0, 0, len(data))):
        if box.name == b"stsd" and _NOT_IN_A_DESCRIPTION.search(data, box.body, box.end):
            raise BadAudioError(DAMAGED.format(box.start))
        if box.name in (*_TABLES, b"elst"):
            track[box.name] = np.frombuffer(data, ">u4", (box.end - box.body) // 4, box.body)
        elif box.name == b"trak":
            entries, track = entries + _index_entries(track), {}
        elif box.name == b"trun":
            entries, fragmented = entries + int.from_bytes(data[box.body + 4 : box.body + 8]), True
        if entries > MOST_INDEX_ENTRIES:
            raise BadAudioError(
                f"lists more than {MOST_INDEX_ENTRIES:,} frames. Save its audio alone: `ffmpeg -i IN -vn OUT.flac`."
            )
    return bytes(copy), fragmented


def _boxes(data: bytes, parent: _Box, step: Callable[[], None]) -> Iterator[_Box]:
    at = parent.body
    while at + 8 <= parent.end:
        step()
        size, name, body = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8], at + 8
        if not parent.name and (data.startswith(b"TAG", at) or not _NAME.match(name)):
            if parent.end - at <= _MOST_TAG_BYTES and b"mdat" not in data[at:]:
                return
            raise BadAudioError(DAMAGED.format(at))
        if size == 1:
            size, body = int.from_bytes(data[body : body + 8]), body + 8
        end = at + size if size else parent.end
        if not body <= end <= parent.end:
            raise BadAudioError(CUT_OFF if end > len(data) else DAMAGED.format(at))
        yield _Box(name, at, body, end)
        at = end


def _index_entries(tables: dict[bytes, NDArray[np.uint32]]) -> int:
    """The most that a track can take. Its samples are counted in three tables, and each edit may repeat them all."""

    def word(name: bytes, place: int) -> int:
        return int(tables[name][place]) if place < len(tables.get(name, ())) else 0

    def column(name: bytes, place: int, width: int) -> NDArray[np.float64]:
        return tables.get(name, np.zeros(0))[2 + place :: width][: word(name, 1)].astype(np.float64)

    per_chunk, chunks = column(b"stsc", 1, 3), max(word(b"stco", 1), word(b"co64", 1))
    runs = np.diff(column(b"stsc", 0, 3)[: len(per_chunk)], append=chunks + 1)
    in_order = len(runs) and runs.min() > 0 and word(b"stsc", 2) == 1
    in_chunks = (runs * per_chunk).sum() if in_order else chunks * per_chunk.max(initial=0)
    samples = max(word(b"stsz", 2), word(b"stz2", 2), int(column(b"stts", 0, 2).sum()), int(in_chunks))
    return samples * max(1, word(b"elst", 1))
