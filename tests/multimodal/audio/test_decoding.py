"""Files as encoders write them are decoded, and bad ones are refused early."""

import io
import re
import struct
import threading

import numpy as np
import pytest

from support.audio import Pipe, as_file, sound, through_ffmpeg
from surefoot.multimodal.audio import decoding
from surefoot.multimodal.audio.decoding import BadAudioError, Budget, TooLongError, decode
from surefoot.multimodal.audio.resampling import resample

RATE = 16000
WAV = as_file(sound(1), subtype="PCM_16")


def patched(data, offset, form, value):
    return data[:offset] + struct.pack(form, value) + data[offset + struct.calcsize(form) :]


def flac_claiming(samples):
    data = as_file(sound(1), kind="FLAC")
    return patched(data, 22, ">I", samples)


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels", "noise"),
    [
        ("WAV", "PCM_16", 44100, 2, 1e-4),
        ("WAV", "PCM_U8", 8000, 1, 0.02),
        ("WAV", "ULAW", 8000, 1, 0.02),
        ("WAV", "DOUBLE", 11025, 3, 1e-6),
        ("WAVEX", "PCM_24", 96000, 12, 1e-6),
        ("RF64", "PCM_32", 22050, 1, 1e-6),
        ("FLAC", "PCM_24", 192000, 8, 1e-6),
        ("MP3", None, 44100, 2, 0.02),
        ("OGG", "VORBIS", 32000, 2, 0.02),
        ("OGG", "OPUS", 48000, 1, 0.03),
    ],
)
def test_a_file_gives_the_mean_of_its_channels_at_one_rate(kind, subtype, rate, channels, noise):
    samples = np.stack([sound(0.5, seed, rate) for seed in range(channels)], 1)
    found, expected = (
        decode(as_file(samples, rate, kind, subtype), RATE, RATE),
        np.concatenate(list(resample([samples.mean(1)], rate, RATE))),
    )
    assert len(found) == len(expected) and (found - expected).std() < noise


@pytest.mark.parametrize(("kind", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame")])
def test_a_file_without_its_length_is_read_to_the_end_or_the_limit(kind, codec):
    data = through_ffmpeg(sound(3), kind, codec, Pipe())
    assert 3 <= len(decode(data, RATE, 4 * RATE)) / RATE < 3.2
    with pytest.raises(TooLongError):
        decode(data, RATE, 2 * RATE)


@pytest.mark.parametrize(("kind", "codec"), [("mp3", "libmp3lame"), ("ogg", "libopus")])
def test_files_that_were_joined_are_read_whole(kind, codec):
    data = b"".join(through_ffmpeg(sound(1, seed), kind, codec, io.BytesIO()) for seed in range(2))
    assert 1.95 < len(decode(data, RATE, 3 * RATE)) / RATE < 2.2


def test_the_limit_is_exact():
    assert np.array_equal(decode(as_file(sound(1)), RATE, RATE), sound(1))
    with pytest.raises(TooLongError):
        decode(WAV, RATE, RATE - 1)


@pytest.mark.parametrize("kind", ["WAV", "RF64", "FLAC", "MP3", "OGG"])
@pytest.mark.parametrize("kept", [0.001, 0.6, 0.99])
def test_a_file_that_is_cut_off_is_refused(kind, kept):
    data = as_file(sound(2), kind=kind)
    with pytest.raises(BadAudioError, match=r"cut off|header is damaged"):
        decode(data[: int(len(data) * kept)], RATE, 9 * RATE)


BAD_FILES = {
    "is empty": b"",
    "has no samples": as_file(sound(0)),
    "not in a supported format": b"Plain text.\n" * 100,
    "NaN or infinite": as_file(np.append(sound(1), np.nan), 22050),
    "at 1 Hz": patched(WAV, 24, "<I", 1),
    "at 2,000,000,000 Hz": patched(WAV, 24, "<I", 2 * 10**9),
    "has 40 channels": as_file(np.zeros((10, 40))),
    "channels|damaged": patched(WAV, 22, "<H", 65535),
    "shorter than its header says": flac_claiming(2 * RATE),
    "changes its rate": as_file(sound(1), 16000, "MP3") + as_file(sound(1), 22050, "MP3"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(cause):
    with pytest.raises(BadAudioError, match=cause):
        decode(BAD_FILES[cause], RATE, 9 * RATE)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(WAV)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadAudioError, match="not in a supported format"):
        decode(b"ffconcat version 1.0\nfile private.wav\n", RATE, 9 * RATE)


def test_a_claim_of_hours_is_refused_from_the_header():
    with pytest.raises(TooLongError):  # Decoding would find it cut off instead.
        decode(flac_claiming(9 * 3600 * RATE), RATE, 3600 * RATE)


@pytest.mark.parametrize("limit", ["MOST_SAMPLES", "MOST_PACKETS"])
def test_the_work_is_bounded_whatever_the_duration(monkeypatch, limit):
    monkeypatch.setattr(decoding, limit, 5)
    with pytest.raises(BadAudioError, match="to more than 5 "):
        decode(as_file(sound(1), kind="MP3"), RATE, 9 * RATE)


def test_the_files_of_a_prompt_share_the_limit(monkeypatch):
    monkeypatch.setattr(decoding, "MOST_SAMPLES", 3 * RATE)
    budget = Budget()
    assert sum(len(decode(WAV, RATE, RATE, budget)) for _ in range(3)) == 3 * RATE
    with pytest.raises(BadAudioError, match="to more than 48,000 samples"):
        decode(as_file(sound(1)[:1]), RATE, RATE, budget)


def test_decoding_ends_with_the_client():
    class Leaving(threading.Event):
        asked = 0

        def is_set(self):
            self.asked += 1
            return self.asked > 3

    with pytest.raises(BadAudioError, match="the client has left"):
        decode(as_file(sound(10), kind="FLAC"), RATE, 10 * RATE, Budget(left := Leaving()))
    assert left.asked == 4


RECORDINGS = {
    "MP3": lambda: as_file(sound(10), kind="MP3"),
    "MP3 without its length": lambda: through_ffmpeg(sound(10), "mp3", "libmp3lame", Pipe()),
    "Vorbis": lambda: as_file(sound(10), kind="OGG"),
    "Opus": lambda: through_ffmpeg(sound(10), "ogg", "libopus", Pipe()),
    "FLAC": lambda: as_file(sound(10), kind="FLAC"),
    "FLAC without its length": lambda: through_ffmpeg(sound(10), "flac", "flac", Pipe()),
}


@pytest.mark.parametrize("kind", RECORDINGS)
def test_a_hole_is_refused(kind):
    data = RECORDINGS[kind]()
    assert len(decode(data, RATE, 11 * RATE)) >= 10 * RATE
    middle = len(data) // 2
    for start, end in ((middle // 2, middle * 3 // 2), (middle, middle + 1001), (middle, len(data))):
        for filler in (b"\0", b"\x55", b"")[: 1 if end == len(data) else 3]:
            with pytest.raises(BadAudioError, match=r"damaged|cut off"):
                decode(data[:start] + filler * (end - start) + data[end:], RATE, 11 * RATE)


@pytest.mark.parametrize("kind", ["Vorbis", "Opus"])
def test_an_ogg_that_lacks_whole_pages_is_refused(kind):
    data = RECORDINGS[kind]()
    starts = [found.start() for found in re.finditer(b"OggS", data)]
    with pytest.raises(BadAudioError, match="has no last page"):
        decode(data[: starts[-2]], RATE, 11 * RATE)
    with pytest.raises(BadAudioError, match=f"damaged at byte {starts[-3]:,}"):
        decode(data[: starts[-3]] + data[starts[-2] :], RATE, 11 * RATE)


@pytest.mark.parametrize("kind", ["MP3", "MP3 without its length", "Opus", "FLAC"])
def test_tags_and_padding_are_no_damage(kind):
    data, first_version = RECORDINGS[kind](), b"TAG" + b"A title".ljust(125, b"\0")
    expected = decode(data, RATE, 11 * RATE)
    for ending in (first_version, bytes(2000) + first_version)[: 1 if kind == "FLAC" else 2]:
        assert np.array_equal(decode(data + ending, RATE, 11 * RATE)[: 9 * RATE], expected[: 9 * RATE])
    if kind.startswith("MP3"):
        assert len(decode(data + first_version + data, RATE, 21 * RATE)) > 19.9 * RATE
