"""Decodes an audio file to one channel at one rate, a piece at a time, and gives up as soon as it passes a limit."""

import io
import threading
from collections.abc import Iterator
from fractions import Fraction
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import RequestError
from surefoot.multimodal.audio import mp4
from surefoot.multimodal.audio.framing import CUT_OFF, DAMAGED, check_framing, frame_size
from surefoot.multimodal.audio.framing import BadAudioError as BadAudioError
from surefoot.multimodal.audio.resampling import resample

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

_MODULES = ("av", "python_multipart")
RATES = range(1_000, 768_001)
MOST_CHANNELS = 32
# These two bound the time that the small files of one prompt can take together.
MOST_SAMPLES = 1 << 28  # Of all channels, at the file's own rate.
MOST_PACKETS = 1 << 18
MOST_TRACKS = 32
MOST_EXPANSION = 4  # Of the packets over their file. A container can compress them, or give one many times.
MOST_GAP_SECONDS = 0.4  # Opus sends a packet this often even when it leaves out silence.
MOST_MPEG_GAP_SECONDS = 0.03  # Its timestamps are exact, and its packs are short.
_CODECS = (
    *("flac", "alac", "mp3float", "mp2", "aac", "ac3", "eac3", "vorbis", "opus", "libopus", "amrnb", "amrwb"),
    *("adpcm_ms", "adpcm_ima_wav", "pcm_u8", "pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_f64le"),
    *("pcm_s16be", "pcm_s24be", "pcm_alaw", "pcm_mulaw", "gsm_ms"),
)
# FFmpeg also knows playlists, which name other files and URLs, and it would decode a cover picture or a video.
_ONLY_AUDIO = {"protocol_whitelist": "none", "codec_whitelist": ",".join(_CODECS), "max_streams": str(MOST_TRACKS)}
_FORMATS = "wav,flac,mp3,aac,ogg,matroska,mpeg"  # And MP4, once its boxes are checked.
_GUESSED_DURATIONS = ("mp3", "aac", "mpeg")  # From the size of the first frames, or from timestamps that may jump.
_FILLER_BYTES = 8
_PIECE = 1 << 15
_SEND = "Send WAV, FLAC, MP3, Ogg, WebM, M4A, MP4, AAC or MPEG."
_GAP = (
    "is damaged: {:.2f} s are missing after {:.1f} s. Send every chunk of the recording, in order. "
    "If the recorder left that gap, close it with `ffmpeg -i IN -vn OUT.flac`."
)


def missing_extra() -> str | None:
    """What to tell the user, if one is missing."""
    if all(map(find_spec, _MODULES)):
        return None
    return "Audio needs the extra `audio`, which is not installed. Run: pip install 'surefoot[audio]'"


def require_extra() -> None:
    if message := missing_extra():
        raise RequestError(message)


class TooLongError(Exception):
    pass


class Budget:
    """What the files of one prompt have taken so far. The work also ends once `cancelled` is set."""

    def __init__(self, cancelled: threading.Event | None = None) -> None:
        self._cancelled = cancelled
        self._samples = self._packets = self._frames = 0

    def require_samples(self, count: int) -> None:
        if self._samples + count > MOST_SAMPLES:
            raise BadAudioError(
                f"brings the prompt to more than {MOST_SAMPLES:,} samples. Lower the rate, or mix the channels."
            )

    def count_samples(self, count: int) -> None:
        self.require_samples(count)
        self._samples += count

    def count_packet(self) -> None:
        self._packets += 1
        self._check(self._packets)

    def count_frame(self) -> None:
        self._frames += 1
        self._check(self._frames)

    def _check(self, packets: int) -> None:
        if self._cancelled and self._cancelled.is_set():
            raise BadAudioError("was not decoded, as the client has left.")
        if packets > MOST_PACKETS:
            raise BadAudioError(f"brings the prompt to more than {MOST_PACKETS:,} packets. Encode it with longer ones.")


def decode(data: bytes, rate: int, most: int, budget: Budget | None = None) -> NDArray[np.float32]:
    """The mean of the channels, in at most `most` samples."""
    require_extra()
    import av

    if not data:
        raise BadAudioError("is empty. Send the file's bytes.")
    budget = budget or Budget()
    formats, may_lack_pieces = _FORMATS, False
    if mp4.is_mp4(data):
        formats, (data, may_lack_pieces) = "mp4", mp4.checked(data, budget.count_frame)
    try:
        options = {**_ONLY_AUDIO, "format_whitelist": formats}
        container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, ValueError, OSError, OverflowError):
        raise BadAudioError(f"is not in a supported format, or its header is damaged. {_SEND}") from None
    with container:
        may_lack_pieces |= check_framing(data, container.format.name, budget.count_frame)
        try:
            stream = _audio_track(container)
            frames = _frames(container, stream, _packets(container, stream, len(data), budget), may_lack_pieces)
            samples = _resampled(container, stream, frames, rate, most, budget)
        except (av.FFmpegError, ValueError, OSError):
            raise BadAudioError(f"is damaged or cut off, or has a codec that is not supported. {_SEND}") from None
    if len(samples) == 0:
        raise BadAudioError("has no samples. Check the recording.")
    if not np.isfinite(samples).all():
        raise BadAudioError("has samples that are NaN or infinite. Check the program that wrote it.")
    return samples


def _audio_track(container: "InputContainer") -> "AudioStream":
    """The first that can be decoded. The others are not even read."""
    from av.stream import Discard

    for stream in container.streams.audio:
        if stream.codec_context and (stream.codec_context.name in _CODECS or container.format.name == "wav"):
            for other in container.streams:
                other.discard = Discard.default if other is stream else Discard.all
            return stream
    raise BadAudioError(f"has no audio track of a supported kind. {_SEND}")


def _stated_seconds(container: "InputContainer", stream: "AudioStream") -> Fraction:
    if container.format.name in _GUESSED_DURATIONS:
        return Fraction(0)
    if stream.duration is None and len(container.streams) == 1:  # WebM states only the whole file's.
        return Fraction(container.duration or 0, 1_000_000)
    return (stream.duration or 0) * (stream.time_base or Fraction(0))


def _resampled(
    container: "InputContainer",
    stream: "AudioStream",
    frames: Iterator["AudioFrame"],
    rate: int,
    most: int,
    budget: Budget,
) -> NDArray[np.float32]:
    own_rate, channels = stream.sample_rate, stream.channels
    if own_rate not in RATES or not 0 < channels <= MOST_CHANNELS:
        raise BadAudioError(
            f"has {channels:,} channels at {own_rate:,} Hz. "
            f"Send 1 to {MOST_CHANNELS} channels at {RATES[0]:,} to {RATES[-1]:,} Hz."
        )
    stated = _stated_seconds(container, stream)
    if stated * rate > most + rate:
        raise TooLongError
    budget.require_samples(int(stated * own_rate) * channels)

    def mixed() -> Iterator[NDArray[np.float32]]:
        count = 0
        for piece in _pieces(frames, channels):
            count += len(piece)
            if round(count * rate / own_rate) > most:
                raise TooLongError
            budget.count_samples(piece.size)
            with np.errstate(all="ignore"):
                mean = np.asarray(sum(piece.T)) / np.float32(channels)
            yield mean
        if container.format.name == "flac" and count < stated * own_rate:
            raise BadAudioError(CUT_OFF)

    return np.concatenate([np.zeros(0, np.float32), *resample(mixed(), own_rate, rate)])[:most]


def _pieces(frames: Iterator["AudioFrame"], channels: int) -> Iterator[NDArray[np.float32]]:
    """Each is [samples, channels]."""
    import av

    # Not an AudioResampler, whose threads and buffers stay until cycles are collected.
    waiting = av.AudioFifo()
    for frame in frames:
        waiting.write(frame)
        yield from (_as_floats(piece, channels) for piece in waiting.read_many(_PIECE))
    if (rest := waiting.read()) is not None:
        yield _as_floats(rest, channels)


def _as_floats(frame: "AudioFrame", channels: int) -> NDArray[np.float32]:
    stored = frame.to_ndarray().T.reshape(-1, channels)
    with np.errstate(all="ignore"):
        floats = stored.astype(np.float32)
    if stored.dtype.kind != "f":
        floats /= 2 ** (8 * stored.itemsize - 1)
        floats -= stored.dtype.kind == "u"
    return floats


def _packets(
    container: "InputContainer", stream: "AudioStream", file_size: int, budget: Budget
) -> Iterator["Packet[AudioStream]"]:
    is_mp4, total = "mp4" in container.format.name, 0
    if is_mp4 and any(entry.pos + entry.size > file_size for entry in stream.index_entries[-1:]):
        raise BadAudioError(CUT_OFF)
    # MP4 has no framing among its packets, and Opus decodes any bytes. But no encoder begins one with a run of a byte.
    shows_filler = is_mp4 and not stream.codec_context.name.startswith("pcm")
    for packet in container.demux(stream):
        budget.count_packet()
        if (total := total + packet.size) > MOST_EXPANSION * file_size:
            raise BadAudioError(f"unpacks to more than {MOST_EXPANSION} times its size. Encode it again.")
        if shows_filler and packet.size >= _FILLER_BYTES and len(set(memoryview(packet)[:_FILLER_BYTES])) == 1:
            raise BadAudioError(DAMAGED.format(packet.pos or 0))
        yield packet


def _frames(
    container: "InputContainer", stream: "AudioStream", packets: Iterator["Packet[AudioStream]"], may_lack_pieces: bool
) -> Iterator["AudioFrame"]:
    import av

    kind, tick = container.format.name, float(stream.time_base or 0)
    stream.codec_context.options = {"err_detect": "crccheck+explode"} if kind == "flac" else {}
    most_gap = MOST_MPEG_GAP_SECONDS if kind == "mpeg" else MOST_GAP_SECONDS
    form, due, heard_to = (stream.sample_rate, stream.channels), None, None
    for packet in packets:
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if kind in ("mp3", "aac") and frame_size(bytes(packet)) != packet.size:  # A tag, and no frame.
                continue
            raise
        if may_lack_pieces and packet.pts is not None:
            if heard_to is not None and (gap := packet.pts * tick - heard_to) > most_gap + 1e-6:
                raise BadAudioError(_GAP.format(gap, heard_to))
            decoded = sum(frame.samples for frame in frames) / stream.sample_rate
            heard_to = packet.pts * tick + max(decoded, (packet.duration or 0) * tick)
        for frame in frames:
            if (frame.sample_rate, frame.layout.nb_channels) != form:
                raise BadAudioError("changes its rate or its channels midway. Encode it again as one recording.")
            if kind == "flac" and frame.pts is not None:  # Its frames are numbered.
                if due not in (None, frame.pts):
                    raise BadAudioError("is damaged, so a part of it would not be heard. Send the whole file.")
                due = frame.pts + frame.samples
            frame.pts = None
            yield frame
