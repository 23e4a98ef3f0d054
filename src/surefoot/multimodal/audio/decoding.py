"""Decodes an audio file to one channel at one rate, a piece at a time, and gives up as soon as it passes a limit."""

import io
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import RequestError
from surefoot.multimodal.audio.framing import CUT_OFF, find_fault, mp3_frame_size

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

_MODULES = ("av", "soxr", "python_multipart")
RATES = range(1_000, 768_001)
MOST_CHANNELS = 32
# These two bound the time that the small files of one prompt can take together.
MOST_SAMPLES = 1 << 28  # Of all channels, at the file's own rate.
MOST_PACKETS = 1 << 18
# FFmpeg also knows playlists, which name other files and URLs, and it would decode a cover picture.
_ONLY_AUDIO = {
    "protocol_whitelist": "none",
    "format_whitelist": "wav,flac,mp3,ogg",
    "codec_whitelist": "flac,mp3float,vorbis,opus,libopus,gsm_ms,adpcm_ms,adpcm_ima_wav,"
    "pcm_u8,pcm_s16le,pcm_s24le,pcm_s32le,pcm_f32le,pcm_f64le,pcm_alaw,pcm_mulaw",
}
_PIECE = 1 << 15
_SEND = "Send WAV, FLAC, MP3 or Ogg."


def missing_extra() -> str | None:
    """What to tell the user, if one is missing."""
    if all(map(find_spec, _MODULES)):
        return None
    return "Audio needs the extra `audio`, which is not installed. Run: pip install 'surefoot[audio]'"


def require_extra() -> None:
    if message := missing_extra():
        raise RequestError(message)


class BadAudioError(Exception):
    """The message finishes a sentence about the file."""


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
    try:
        container = av.open(io.BytesIO(data), "r", options=_ONLY_AUDIO, metadata_errors="ignore")
    except (av.FFmpegError, ValueError, OSError, OverflowError):
        raise BadAudioError(f"is not in a supported format, or its header is damaged. {_SEND}") from None
    with container:
        if fault := find_fault(data, container.format.name, budget.count_frame):
            raise BadAudioError(fault)
        try:
            samples = _resampled(container, rate, most, budget)
        except (av.FFmpegError, ValueError, OSError):
            raise BadAudioError(f"is damaged or cut off, or has a codec that is not supported. {_SEND}") from None
    if len(samples) == 0:
        raise BadAudioError("has no samples. Check the recording.")
    if not np.isfinite(samples).all():
        raise BadAudioError("has samples that are NaN or infinite. Check the program that wrote it.")
    return samples


def _resampled(container: "InputContainer", rate: int, most: int, budget: Budget) -> NDArray[np.float32]:
    import soxr

    if not container.streams.audio or (stream := container.streams.audio[0]).codec_context is None:
        raise BadAudioError(f"has no audio track of a supported kind. {_SEND}")
    own_rate, channels = stream.sample_rate, stream.channels
    if own_rate not in RATES or not 0 < channels <= MOST_CHANNELS:
        raise BadAudioError(
            f"has {channels:,} channels at {own_rate:,} Hz. "
            f"Send 1 to {MOST_CHANNELS} channels at {RATES[0]:,} to {RATES[-1]:,} Hz."
        )
    # An MP3 file's duration may be a guess from the size of its first frames.
    stated = 0 if container.format.name == "mp3" else (stream.duration or 0) * (stream.time_base or 0)
    if stated * rate > most + rate:
        raise TooLongError
    budget.require_samples(int(stated * own_rate) * channels)
    resampler, pieces, count = soxr.ResampleStream(own_rate, rate, 1), [], 0
    for piece in _pieces(container, channels, budget):
        count += len(piece)
        if round(count * rate / own_rate) > most:
            raise TooLongError
        budget.count_samples(piece.size)
        with np.errstate(all="ignore"):
            pieces.append(resampler.resample_chunk(sum(piece.T) / np.float32(channels)))
    if container.format.name == "flac" and count < stated * own_rate:
        raise BadAudioError(CUT_OFF)
    return np.concatenate([*pieces, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])[:most]


def _pieces(container: "InputContainer", channels: int, budget: Budget) -> Iterator[NDArray[np.float32]]:
    """Each is [samples, channels]."""
    import av

    # Not an AudioResampler, whose threads and buffers stay until cycles are collected.
    waiting = av.AudioFifo()
    for frame in _frames(container, budget):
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


def _frames(container: "InputContainer", budget: Budget) -> Iterator["AudioFrame"]:
    import av

    stream, kind = container.streams.audio[0], container.format.name
    stream.codec_context.options = {"err_detect": "crccheck+explode"} if kind == "flac" else {}
    form, due = (stream.sample_rate, stream.channels), None
    for packet in container.demux(stream):
        budget.count_packet()
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if kind == "mp3" and mp3_frame_size(bytes(packet)) != packet.size:  # A tag, and no frame.
                continue
            raise
        for frame in frames:
            if (frame.sample_rate, frame.layout.nb_channels) != form:
                raise BadAudioError("changes its rate or its channels midway. Encode it again as one recording.")
            if kind == "flac" and frame.pts is not None:  # Its frames are numbered.
                if due not in (None, frame.pts):
                    raise BadAudioError("is damaged, so a part of it would not be heard. Send the whole file.")
                due = frame.pts + frame.samples
            frame.pts = None
            yield frame
