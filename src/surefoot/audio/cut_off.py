"""Tells from a file's own framing that its end is missing. A decoder would play what is there and say nothing."""

import re

# A program that writes to a pipe cannot go back to the header, and puts about 2 or 4 GiB there.
_UNKNOWN_SIZE = 0x7FFF0000
_RIFF_SLACK = 9  # Some programs count the header, or a byte of padding that they leave out.
_MP3_SUMMARY = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_OGG_HEADER = 27


def is_cut_off(data: bytes, container: str) -> bool:
    if container == "wav":
        size = int.from_bytes(data[20:28] if data[:4] == b"RF64" else data[4:8], "little")
        return data[:4] in (b"RIFF", b"RF64") and len(data) + _RIFF_SLACK < 8 + size < _UNKNOWN_SIZE
    if container == "mp3":
        # Most encoders give the size in the first frame, which follows a tag whose own size has 7 bits a byte.
        start = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(data[6:10])) if data[:3] == b"ID3" else 0
        summary = _MP3_SUMMARY.search(data, start, start + 64)
        return summary is not None and int.from_bytes(summary[1]) > len(data)
    if container == "ogg":
        page = data[data.rfind(b"OggS") :]
        if len(page) < _OGG_HEADER:
            return True
        body = _OGG_HEADER + page[_OGG_HEADER - 1]
        return len(page) < body + sum(page[_OGG_HEADER:body])
    return False
