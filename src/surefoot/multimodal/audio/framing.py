"""Tells from a file's own framing that a part of it is missing. A decoder would play the rest and say nothing."""

import re
import zlib
from collections.abc import Callable

CUT_OFF = "is cut off: it is shorter than its header says. Send the whole file."
_DAMAGED = "is damaged at byte {:,}, so a part of it would not be heard. Send the whole file."
_NO_END = (
    "is cut off: its Ogg stream has no last page. Send the whole file. "
    "If the recorder wrote none, add it with `ffmpeg -i IN -c copy OUT.ogg`."
)

# A program that writes to a pipe cannot go back to the header, and puts about 2 or 4 GiB there.
_UNKNOWN_SIZE = 0x7FFF0000
_RIFF_SLACK = 9  # Some programs count the header, or a byte of padding that they leave out.

_MP3_SUMMARY = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]")  # Layer III, at a stated bit rate.
_MP3_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),  # MPEG-1.
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_MOST_PADDING = 8192  # Taggers leave some zeros before and after the frames.

_OGG_HEADER = 27
_OGG_LAST_PAGE = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def find_fault(data: bytes, container: str, step: Callable[[], None]) -> str | None:
    """The end of a sentence about the file. `step` is called for each frame or page, and may raise."""
    if container == "wav":
        size = int.from_bytes(data[20:28] if data[:4] == b"RF64" else data[4:8], "little")
        return (
            CUT_OFF if data[:4] in (b"RIFF", b"RF64") and len(data) + _RIFF_SLACK < 8 + size < _UNKNOWN_SIZE else None
        )
    if container == "mp3":
        return _mp3_fault(data, step)
    return _ogg_fault(data, step) if container == "ogg" else None


def mp3_frame_size(data: bytes, start: int = 0) -> int:
    """0 if no frame starts there."""
    if not _MP3_SYNC.match(data, start) or (rate_index := data[start + 2] >> 2 & 3) == 3:
        return 0
    version = data[start + 1] >> 3 & 3
    rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    kilobits = _MP3_KILOBITS[version == 3][data[start + 2] >> 4]
    return (144_000 if version == 3 else 72_000) * kilobits // rate + (data[start + 2] >> 1 & 1)


def _mp3_fault(data: bytes, step: Callable[[], None]) -> str | None:
    """Frames follow each other with nothing between them, but for the tags of files that were joined."""
    at, has_begun = 0, False
    while at < len(data):
        step()
        if size := mp3_frame_size(data, at):
            # Most encoders give the size of all frames in the first.
            summary = None if has_begun else _MP3_SUMMARY.search(data, at, at + 64)
            if summary and int.from_bytes(summary[1]) > len(data):
                return CUT_OFF
            has_begun = True
        elif not (size := _tag_size(data, at)):
            size = _next_frames(data, at, step) - at
            if (has_begun and at + size < len(data)) or data.startswith(bytes(_MOST_PADDING + 1), at):
                return _DAMAGED.format(at)
        at += size
    return None


def _tag_size(data: bytes, start: int) -> int:
    head = data[start : start + 24]
    if head.startswith(b"ID3"):  # Its size has 7 bits a byte, and leaves out its header and any footer.
        footer = 10 * any(flags & 0x10 for flags in head[5:6])
        return 10 + footer + sum((byte & 0x7F) << 7 * (3 - place) for place, byte in enumerate(head[6:10]))
    if head.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(head[12:16], "little")
    return 128 * head.startswith(b"TAG")


def _next_frames(data: bytes, start: int, step: Callable[[], None]) -> int:
    """Where three frames in a row begin, or else the end. One header alone may be chance."""
    for sync in _MP3_SYNC.finditer(data, start):
        step()
        second = sync.start() + mp3_frame_size(data, sync.start())
        if mp3_frame_size(data, second + mp3_frame_size(data, second)):
            return sync.start()
    return len(data)


def _ogg_fault(data: bytes, step: Callable[[], None]) -> str | None:
    """Each page has a checksum and a number, and the last of a stream says that it is."""
    at, due = 0, dict[bytes, int]()  # The number of each open stream's next page.
    while 0 <= (at := at if due else data.find(b"OggS", at)) < len(data):  # Tags may lie outside the streams.
        step()
        header = data[at : at + _OGG_HEADER]
        body = at + _OGG_HEADER + header[-1]
        end = body + sum(data[at + _OGG_HEADER : body])
        if end > len(data) and b"OggS".startswith(header[:4]):
            return CUT_OFF
        serial, number = header[14:18], int.from_bytes(header[18:22], "little")
        if _ogg_checksum(header[:22] + bytes(4) + data[at + 26 : end]) != header[22:26] or header[:4] != b"OggS":
            return _DAMAGED.format(at)
        if due.get(serial, number) != number:
            return _DAMAGED.format(at)
        due[serial], at = number + 1, end
        if header[5] & _OGG_LAST_PAGE:
            del due[serial]
    return _NO_END if due else None


def _ogg_checksum(page: bytes) -> bytes:
    """zlib's CRC with the bits in the other order, and none inverted."""
    checksum = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4).translate(_REVERSED_BITS)
