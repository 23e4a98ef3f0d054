"""Audio as browsers and phones record it: WebM, MP4 and the rest of OpenAI's list."""

import io
import os
import re
import shutil
import struct
import zlib
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from support.audio import Pipe, as_file, sound
from surefoot.multimodal.audio import decoding, framing, mp4
from surefoot.multimodal.audio.decoding import BadAudioError, TooLongError, decode

RATE, SECONDS = 16000, 4
FRAGMENTS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000"}  # As Safari writes them.
KINDS = {
    "live WebM": ("webm", "libopus", {"live": "1", "cluster_time_limit": "1000"}),
    "WebM": ("webm", "libopus", {}),
    "WebM with video": ("webm", "libopus", {}, "libvpx"),
    "M4A": ("ipod", "aac", {}),
    "M4A with moov first": ("ipod", "aac", {"movflags": "faststart"}),
    "lossless M4A": ("ipod", "alac", {}),
    "fragmented MP4": ("mp4", "aac", FRAGMENTS),
    "fragmented MP4 of Opus": ("mp4", "libopus", FRAGMENTS),
    "fragmented MP4 with video": ("mp4", "aac", FRAGMENTS, "mpeg4"),
    "MP4 with video": ("mp4", "aac", {}, "mpeg4"),
    "QuickTime with video": ("mov", "aac", {}, "mpeg4"),
    "AAC": ("adts", "aac", {}),
    "MPGA": ("mp2", "mp2", {}),
    "MPEG with video": ("mpeg", "mp2", {}, "mpeg1video"),
    "MPEG-2": ("vob", "ac3", {}),
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @cache
    def record(kind, rate=48000):
        container, codec, options, *video = KINDS[kind]
        path = tmp_path_factory.mktemp("recorded") / "file"
        with av.open(str(path), "w", container, options) as file:
            pictures = [file.add_stream(name, 25, width=32, height=32) for name in video]
            track = file.add_stream(codec, rate, {"compression_level": "0", "aac_coder": "fast"}, layout="mono")
            for second, samples in enumerate(sound(SECONDS, rate=rate).reshape(SECONDS, 1, rate)):
                for stream in pictures:
                    picture = av.VideoFrame.from_ndarray(np.full((32, 32, 3), second, np.uint8))
                    picture.pts, picture.time_base = 25 * second, Fraction(1, 25)
                    file.mux(stream.encode(picture))
                frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
                frame.sample_rate, frame.pts = rate, second * rate
                file.mux(track.encode(frame))
            for stream in (*pictures, track):
                file.mux(stream.encode(None))
        return path.read_bytes()

    return record


def heard(data):
    return decode(data, RATE, 3 * SECONDS * RATE)


def likeness(found, expected):
    """At the best delay of up to a tenth of a second, which is how much encoders put first."""
    piece = expected[RATE // 2 : RATE]
    window = found[RATE * 4 // 10 : RATE * 11 // 10]
    start = np.correlate(window, piece).argmax()
    return np.corrcoef(window[start : start + len(piece)], piece)[0, 1]


def places(data, marker):
    return [found.start() for found in re.finditer(re.escape(marker), data)]


def with_words(data, box, offset, *words):
    at = data.rindex(box) + 4 + offset
    return data[:at] + struct.pack(f">{len(words)}I", *words) + data[at + 4 * len(words) :]


@pytest.mark.parametrize("kind", KINDS)
def test_the_sound_is_heard_whole_and_within_the_limit(recorded, kind):
    found = heard(recorded(kind))
    assert SECONDS <= len(found) / RATE < SECONDS + 0.1 and likeness(found, sound(SECONDS)) > 0.98
    with pytest.raises(TooLongError):
        decode(recorded(kind), RATE, SECONDS * RATE - 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_or_a_hole_is_refused(recorded, kind):
    data = recorded(kind)
    middle = len(data) // 2 + 101
    spans = ((middle // 2, middle * 3 // 2), (middle, middle + len(data) // 12))
    broken = [data[:a] + filler * (b - a) + data[b:] for a, b in spans for filler in (b"\0", b"\x55", b"")]
    broken.append(data[:middle].ljust(len(data), b"\0"))
    if kind != "MPGA":  # Like an MP3 without its length, it may end anywhere.
        broken += [data[:middle], data[: len(data) * 9 // 10]]
    for each in broken:
        with pytest.raises(BadAudioError, match=r"damaged|cut off"):
            heard(each)


@pytest.mark.parametrize(
    ("kind", "marker", "before"), [("live WebM", b"\x1f\x43\xb6\x75", 0), ("fragmented MP4", b"moof", 4)]
)
def test_a_recording_so_far_is_heard_and_one_with_a_lost_chunk_is_refused(recorded, kind, marker, before):
    data = recorded(kind)
    _, second, third, *_ = (place - before for place in places(data, marker))
    assert np.array_equal(heard(data[:third])[:RATE], heard(data)[:RATE])
    with pytest.raises(BadAudioError, match=r"1\.0. s are missing after 1\.0 s"):
        heard(data[:second] + data[third:])


def test_a_fragment_without_its_samples_is_refused(recorded):
    data = recorded("fragmented MP4")
    with pytest.raises(BadAudioError, match="cut off"):
        heard(data[: data.rindex(b"mdat") - 4])


@pytest.mark.parametrize("kind", ["live WebM", "WebM", "M4A", "fragmented MP4"])
def test_joined_recordings_are_not_heard_in_part(recorded, kind):
    with pytest.raises(BadAudioError, match="several recordings"):
        heard(recorded(kind) * 2)


def test_an_edit_list_decides_what_is_heard(recorded):
    data = recorded("lossless M4A", RATE)
    trimmed = heard(with_words(data, b"elst", 8, 2000, RATE))  # Two seconds, from the first second on.
    assert len(trimmed) < 2 * RATE + 4096  # The last packet is heard to its end.
    assert np.array_equal(trimmed[: 2 * RATE], heard(data)[RATE : 3 * RATE])


def test_a_track_may_describe_several_groups_of_samples_as_an_iphones_does(recorded):
    data = recorded("M4A")
    assert b"sgpd" in data and b"sbgp" in data and np.array_equal(heard(data.replace(b"sbgp", b"sgpd")), heard(data))


@pytest.mark.parametrize("ending", [b"TAG" + b"A title".ljust(125, b"\0"), bytes(100), b"\0\0\0\x0csefdmore"])
def test_what_follows_an_m4a_is_no_damage(recorded, ending):
    assert np.array_equal(heard(recorded("M4A") + ending), heard(recorded("M4A")))


@pytest.mark.parametrize(
    ("kind", "box", "offset", "words"),
    [
        ("M4A", b"stsz", 4, (1, 10**8)),
        ("M4A", b"stts", 8, (10**8,)),
        ("M4A", b"stsc", 12, (10**8,)),
        ("M4A", b"elst", 4, (10**5,)),
        ("fragmented MP4", b"trun", 0, (0, 10**8)),
    ],
)
def test_a_claim_of_millions_of_frames_is_refused_before_the_file_is_opened(
    recorded, monkeypatch, kind, box, offset, words
):
    data = with_words(recorded(kind), box, offset, *words)
    monkeypatch.delattr(av, "open")
    with pytest.raises(BadAudioError, match="lists more than 2,097,152 frames"):
        heard(data)


def test_the_limit_on_frames_is_exact(recorded, monkeypatch):
    data = recorded("M4A")
    (frames,) = struct.unpack_from(">I", data, data.rindex(b"stsz") + 12)
    monkeypatch.setattr(mp4, "MOST_INDEX_ENTRIES", frames)
    assert len(heard(data)) >= SECONDS * RATE
    monkeypatch.setattr(mp4, "MOST_INDEX_ENTRIES", frames - 1)
    with pytest.raises(BadAudioError, match="lists more than"):
        heard(data)


def test_ffmpeg_is_shown_no_reference_to_another_file_and_no_box_out_of_place(recorded):
    data = recorded("QuickTime with video").replace(b"udta", b"trun")
    shown, _ = mp4.checked(data, lambda: None)
    assert b"dinf" in data and b"dinf" not in shown and b"trun" not in shown and len(shown) == len(data)
    with pytest.raises(BadAudioError, match="not in a supported format"):  # Only a checked file is opened as MP4.
        heard(b"ID3\x04" + bytes(6) + data)


@pytest.mark.parametrize("kind", ["WebM", "M4A"])
def test_a_stated_length_is_refused_before_any_packet(recorded, monkeypatch, kind):
    monkeypatch.delattr(decoding.Budget, "count_packet")
    with pytest.raises(TooLongError):
        decode(recorded(kind), RATE, RATE)


def element(name, *parts):
    return bytes.fromhex(name) + (1 << 56 | len(body := b"".join(parts))).to_bytes(8) + body


def matroska(blocks, *settings, video_tracks=0, live=False):
    """Of 16-bit samples. `blocks` are by their time in milliseconds."""
    audio = element("e1", element("b5", struct.pack(">d", RATE)), element("9f", b"\1"), element("6264", b"\x10"))
    kind = element("83", b"\2") + element("86", b"A_PCM/INT/LIT") + audio + b"".join(settings)
    video = element("83", b"\1") + element("86", b"V_VP8")
    entries = [element("ae", element("d7", bytes([2 + number])), video) for number in range(video_tracks)]
    entries.append(element("ae", element("d7", b"\1"), kind))
    cluster = [element("a3", b"\x81", time.to_bytes(2), b"\x80", block) for time, block in blocks.items()]
    body = element("1654ae6b", *entries) + element("1f43b675", element("e7", b"\0"), *cluster)
    segment = bytes.fromhex("18538067ff") + body if live else element("18538067", body)
    return element("1a45dfa3", element("4282", b"matroska")) + segment


def test_the_limits_on_tracks_gaps_and_unpacking():
    tenth = bytes(RATE // 5)
    assert len(heard(matroska({0: tenth}, video_tracks=31))) == RATE // 10
    with pytest.raises(BadAudioError, match="no audio track"):
        heard(matroska({0: tenth}, video_tracks=32))
    assert len(heard(matroska({0: tenth, 500: tenth}, live=True))) == RATE // 5
    with pytest.raises(BadAudioError, match="are missing"):
        heard(matroska({0: tenth, 501: tenth}, live=True))
    assert len(heard(matroska({0: tenth, 5000: tenth}))) == RATE // 5  # Its size shows that nothing was lost.

    def packed(size):
        compression = element("6d80", element("6240", element("5034", element("4254", b"\0"))))
        return matroska({0: zlib.compress(bytes(size)).ljust(50, b"\0")}, compression)

    most = 4 * len(packed(0))
    assert len(heard(packed(most))) == most // 2
    with pytest.raises(BadAudioError, match="unpacks to more than 4 times"):
        heard(packed(most + 2))


def test_the_limit_on_a_gap_in_mpeg():
    def with_gap(samples):
        with av.open(file := io.BytesIO(), "w", "mpeg") as container:
            stream = container.add_stream("mp2", 48000, layout="mono")
            frame = av.AudioFrame.from_ndarray(sound(1, rate=48000)[None], "flt", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            for place, packet in enumerate(stream.encode(frame) + stream.encode(None)):
                packet.pts = packet.dts = packet.pts + samples * (place > 20)
                container.mux(packet)
        return file.getvalue()

    assert np.array_equal(heard(with_gap(1440)), heard(with_gap(0)))
    with pytest.raises(BadAudioError, match=r"0\.03 s are missing"):
        heard(with_gap(1441))


def test_a_video_without_sound_says_so():
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 25, width=32, height=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))) + stream.encode(None))
    with pytest.raises(BadAudioError, match="no audio track"):
        heard(file.getvalue())


def test_an_ogg_needs_no_last_page_from_a_recorder_that_writes_none():
    """Android's does not. It names only libopus."""
    with av.open(file := Pipe(), "w", "ogg", {"fflags": "bitexact"}) as container:
        stream = container.add_stream("libopus", RATE, {"flags": "bitexact"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound(3)[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    data = file.getvalue()
    last = data.rindex(b"OggS")
    page = data[last : last + 5] + b"\0" + data[last + 6 : last + 22] + bytes(4) + data[last + 26 :]
    unended = data[:last] + page[:22] + framing._ogg_checksum(page) + page[26:]
    assert np.array_equal(heard(unended)[: 2 * RATE], heard(data)[: 2 * RATE]) and len(heard(unended)) >= 3 * RATE
    with pytest.raises(BadAudioError, match="cut off"):
        heard(unended[:-1])


CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
RECORD = """async () => {
    const audio = {noiseSuppression: false, echoCancellation: false};
    const microphone = await navigator.mediaDevices.getUserMedia({audio});
    const record = (mimeType, slice) => new Promise(done => {
        const recorder = new MediaRecorder(microphone, {mimeType}), chunks = [];
        const numbers = async parts => [...new Uint8Array(await new Blob(parts).arrayBuffer())];
        recorder.ondataavailable = event => chunks.push(event.data);
        recorder.onstop = async () => done([await numbers(chunks), await numbers(chunks.slice(0, 3))]);
        recorder.onstart = () => setTimeout(() => recorder.stop(), 1500);
        recorder.start(slice);
    });
    return Promise.all([record("audio/webm", 200), record("audio/webm"), record("audio/mp4")]);
}"""


@pytest.mark.skipif(not CHROMIUM and "SUREFOOT_REQUIRE_BROWSER" not in os.environ, reason="There is no chromium.")
def test_what_chromium_records(tmp_path):
    (page := tmp_path / "page.html").touch()
    (tone := tmp_path / "tone.wav").write_bytes(as_file(np.sin(np.arange(9 * RATE) * 2 * np.pi / 32), subtype="PCM_16"))
    device = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        flags = [*device, *offline, f"--use-file-for-fake-audio-capture={tone}"]
        tab = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()
        tab.goto(page.as_uri())
        (sliced, so_far), (whole, _), (in_mp4, _) = tab.evaluate(RECORD)
    for recording in (sliced, whole, in_mp4):
        found = heard(bytes(recording))
        pitch = np.abs(np.fft.rfft(found)).argmax() * RATE / len(found)
        assert len(found) > RATE // 2 and abs(pitch - 500) < 10
    early = heard(bytes(so_far))[:-1000]
    assert len(early) > 0 and np.array_equal(early, heard(bytes(sliced))[: len(early)])
