"""Made-up sounds, as files and as parts of messages."""

import base64
import io

import av
import numpy as np
import soundfile


class Pipe(io.BytesIO):
    """An encoder cannot go back to put the length in the header."""

    def seekable(self):
        return False


def sound(seconds, seed=0, rate=16000):
    """A gliding tone over a little noise."""
    generator, times = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    pitch, glide = generator.uniform(150, 900, 2)
    tone = np.sin(2 * np.pi * (pitch * times + glide * np.sin(5 * times) / 30))
    return (0.4 * tone + 0.01 * generator.standard_normal(len(times))).astype(np.float32)


def as_file(samples, rate=16000, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype or ("FLOAT" if kind == "WAV" else None), format=kind)
    return file.getvalue()


def through_ffmpeg(samples, kind, codec, file, rate=16000, **options):
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, rate, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def input_audio(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def saying(*parts):
    """A conversation of one message. Its parts are text, files or samples."""

    def written(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return input_audio(part if isinstance(part, bytes) else as_file(part))

    return [{"role": "user", "content": list(map(written, parts))}]
