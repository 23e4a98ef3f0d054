"""Tells from a file's own framing that a part of it is missing. A decoder would play the rest and say nothing."""

import re
import zlib
from collections.abc import Callable

CUT_OFF = "is cut off: it is shorter than its header says. Send the whole file."
DAMAGED = "is damaged at byte {:,}, so a part of it would not be heard. Send the whole file."
JOINED = "is several recordings joined end to end, and only the first would be heard. Send each as a clip of its own."
_NO_END = "is cut off: its Ogg stream has no last page. Send the whole file."

# A program that writes to a pipe cannot go back to the header, and puts about 2 or 4 GiB there.
_UNKNOWN_SIZE = 0x7FFF0000
_RIFF_SLACK = 9  # Some programs count the header, or a byte of padding that they leave out.

_MP3_SUMMARY = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd][\x10-\xef]")  # Layer II or III, at a stated bit rate.
_MP3_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MP2_KILOBITS = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)
_LOW_RATE_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)  # Of both layers, in MPEG-2.
_ADTS_SYNC = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_MOST_PADDING = 8192  # Taggers leave some zeros before and after the frames.

_OGG_HEADER = 27
_OGG_LAST_PAGE = 4
# These write a last page whenever they finish. Android's recorder never does, nor has a recording that still goes on.
_ENDS_ITS_OGG = re.compile(rb"Lavf|libsndfile|opusenc|Xiph\.Org libVorbis|reference libFLAC")
_OGG_TAGS_BYTES = 1024  # They name the writer near the file's start.
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_EBML, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_VOID_OR_CHECKSUM = (0xEC, 0xBF)
# SeekHead, Info, Tracks, Cues, Attachments, Chapters and Tags.
_IN_A_SEGMENT = (0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367)
_IN_A_CLUSTER = (0xA3, 0xA0, 0xE7, 0xA7, 0xAB, 0x5854)  # Both kinds of block, and the cluster's time and place.
_ELEMENTS = frozenset((_EBML, _SEGMENT, _CLUSTER, *_VOID_OR_CHECKSUM, *_IN_A_SEGMENT, *_IN_A_CLUSTER))

_MPEG_START = re.compile(rb"\0{2,32}\x01([\xb9-\xff])")  # A Video CD ends its sectors of audio with 20 zeros.

Step = Callable[[], None]


class BadAudioError(Exception):
    """The message finishes a sentence about the file."""


def check_framing(data: bytes, container: str, step: Step) -> bool:
    """Returns whether whole pieces could be missing unnoticed, so that only the timestamps can tell.

    `step` is called for each frame, page or block, and may raise.
    """
    match container:
        case "wav":
            size = int.from_bytes(data[20:28] if data[:4] == b"RF64" else data[4:8], "little")
            if data[:4] in (b"RIFF", b"RF64") and len(data) + _RIFF_SLACK < 8 + size < _UNKNOWN_SIZE:
                raise BadAudioError(CUT_OFF)
        case "mp3":
            _check_frames(data, _MP3_SYNC, step)
        case "aac":
            _check_frames(data, _ADTS_SYNC, step)
        case "ogg":
            _check_ogg(data, step)
        case "matroska,webm":
            return not _check_matroska(data, step)
        case "mpeg":
            _check_program_stream(data, step)
            return True
    return False


def frame_size(data: bytes, start: int = 0) -> int:
    """Of MP3, MP2 or AAC without a container. 0 if no frame starts there."""
    if _ADTS_SYNC.match(data, start):
        return int.from_bytes(data[start + 3 : start + 6]) >> 5 & 0x1FFF
    if not _MP3_SYNC.match(data, start) or (rate_index := data[start + 2] >> 2 & 3) == 3:
        return 0
    version, is_mp2 = data[start + 1] >> 3 & 3, data[start + 1] & 4
    rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    kilobits = (_LOW_RATE_KILOBITS if version != 3 else _MP2_KILOBITS if is_mp2 else _MP3_KILOBITS)[
        data[start + 2] >> 4
    ]
    return (144_000 if version == 3 or is_mp2 else 72_000) * kilobits // rate + (data[start + 2] >> 1 & 1)


def _check_frames(data: bytes, sync: re.Pattern[bytes], step: Step) -> None:
    """Frames follow each other with nothing between them, but for the tags of files that were joined."""
    at, has_begun = 0, False
    while at < len(data):
        step()
        if sync.match(data, at) and (size := frame_size(data, at)):
            # Most encoders of MP3 give the size of all frames in the first.
            summary = None if has_begun else _MP3_SUMMARY.search(data, at, at + 64)
            if (summary and int.from_bytes(summary[1]) > len(data)) or (sync is _ADTS_SYNC and at + size > len(data)):
                raise BadAudioError(CUT_OFF)
            has_begun = True
        elif not (size := _tag_size(data, at)):
            size = _next_frames(data, sync, at, step) - at
            if (has_begun and at + size < len(data)) or data.startswith(bytes(_MOST_PADDING + 1), at):
                raise BadAudioError(DAMAGED.format(at))
        at += size


def _tag_size(data: bytes, start: int) -> int:
    head = data[start : start + 24]
    if head.startswith(b"ID3"):  # Its size has 7 bits a byte, and leaves out its header and any footer.
        footer = 10 * any(flags & 0x10 for flags in head[5:6])
        return 10 + footer + sum((byte & 0x7F) << 7 * (3 - place) for place, byte in enumerate(head[6:10]))
    if head.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(head[12:16], "little")
    return 128 * head.startswith(b"TAG")


def _next_frames(data: bytes, sync: re.Pattern[bytes], start: int, step: Step) -> int:
    """Where three frames in a row begin, or else the end. One header alone may be chance."""
    for first in sync.finditer(data, start):
        step()
        second = first.start() + frame_size(data, first.start())
        if frame_size(data, second + frame_size(data, second)):
            return first.start()
    return len(data)


def _check_ogg(data: bytes, step: Step) -> None:
    """Each page has a checksum and a number, and the last of a stream says that it is."""
    at, due = 0, dict[bytes, int]()  # The number of each open stream's next page.
    while 0 <= (at := at if due else data.find(b"OggS", at)) < len(data):  # Tags may lie outside the streams.
        step()
        header = data[at : at + _OGG_HEADER]
        body = at + _OGG_HEADER + header[-1]
        end = body + sum(data[at + _OGG_HEADER : body])
        if end > len(data) and b"OggS".startswith(header[:4]):
            raise BadAudioError(CUT_OFF)
        serial, number = header[14:18], int.from_bytes(header[18:22], "little")
        if _ogg_checksum(header[:22] + bytes(4) + data[at + 26 : end]) != header[22:26] or header[:4] != b"OggS":
            raise BadAudioError(DAMAGED.format(at))
        if due.get(serial, number) != number:
            raise BadAudioError(DAMAGED.format(at))
        due[serial], at = number + 1, end
        if header[5] & _OGG_LAST_PAGE:
            del due[serial]
    if due and _ENDS_ITS_OGG.search(data, first := data.find(b"OggS"), first + _OGG_TAGS_BYTES):
        raise BadAudioError(_NO_END)


def _ogg_checksum(page: bytes) -> bytes:
    """zlib's CRC with the bits in the other order, and none inverted."""
    checksum = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4).translate(_REVERSED_BITS)


def _check_matroska(data: bytes, step: Step) -> bool:
    """Each element has an id and a size. Returns whether the file states its own, which a browser's often does not."""
    at, end, states_size, has_begun = max(0, data.find(_EBML.to_bytes(4))), len(data), False, False
    while at < end:
        step()
        size_at = at + 9 - data[at].bit_length()
        if (element := int.from_bytes(data[at:size_at])) not in _ELEMENTS:
            raise BadAudioError(DAMAGED.format(at))
        if size_at == len(data) and not states_size:  # Chromium hands a block's id over before the rest of it.
            break
        width = 9 - int.from_bytes(data[size_at : size_at + 1]).bit_length()
        body, unknown = size_at + width, (1 << 7 * width) - 1
        size = int.from_bytes(data[size_at:body]) & unknown
        if body + (size if size != unknown else 0) > end:
            raise BadAudioError(CUT_OFF if end == len(data) else DAMAGED.format(at))
        if element == _SEGMENT:
            if has_begun:
                raise BadAudioError(JOINED)
            has_begun, states_size = True, size != unknown
            end = body + size if states_size else end
        at = body if element in (_SEGMENT, _CLUSTER) else body + size
    if data.startswith(_EBML.to_bytes(4), end):
        raise BadAudioError(JOINED)
    return states_size


def _check_program_stream(data: bytes, step: Step) -> None:
    """MPEG's packs and packets each begin with a start code."""
    at = 0
    while start := _MPEG_START.match(data, at):
        step()
        at = start.end()
        if start[1] == b"\xba":  # A pack's header, which in MPEG-2 is longer and has stuffing.
            at += 10 + (int.from_bytes(data[at + 9 : at + 10]) & 7) if data[at : at + 1] >= b"\x40" else 8
        elif start[1] != b"\xb9":
            at += 2 + int.from_bytes(data[at : at + 2])
    if at > len(data):
        raise BadAudioError(CUT_OFF)
    if len(data) - at > _MOST_PADDING or any(data[at:]):
        raise BadAudioError(DAMAGED.format(at))
