"""Made-up sounds, as files and as parts of messages."""

import base64
import io

import numpy as np
import soundfile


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


def input_audio(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def saying(*parts):
    """A conversation of one message. Its parts are text, files or samples."""

    def written(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return input_audio(part if isinstance(part, bytes) else as_file(part))

    return [{"role": "user", "content": list(map(written, parts))}]
