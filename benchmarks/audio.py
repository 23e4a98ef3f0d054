"""The time for 30 s of audio in Voxtral-Mini-3B's whole encoder, with random weights, and for decoding it from MP3."""

import argparse
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

from surefoot.backends.devices import open_backend
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.distributed.sharding import Ranks
from surefoot.models.loader import DummySource, Placement
from surefoot.multimodal.audio.decoding import decode
from surefoot.multimodal.audio.mel import SAMPLE_RATE, log_mel
from surefoot.runner.encoder import EncoderRunner
from surefoot.runner.io import EncoderInput

SECONDS, ROUNDS, ENCODER_LAYERS = 30, 3, 32


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", default="none", choices=["none", "int8", "int4"])
    quantization = parser.parse_args().quantization
    fields = json.loads((Path(__file__).with_name("shapes") / "Voxtral-Mini-3B.json").read_text())
    fields["audio_config"]["num_hidden_layers"] = ENCODER_LAYERS
    fields["text_config"] |= {"num_hidden_layers": 1, "vocab_size": 64}  # The decoder does not run.
    backend = open_backend("auto", 1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        model = DummySource(Checkpoint.open(folder), "auto", quantization).load(
            Placement(backend, Ranks(), 16), "native"
        )
    runner = EncoderRunner(model.encoders["audio"], backend)
    config = model.encoders["audio"].config
    runner.attach([backend.kv_cache(spec, 24, 16, model.dtype) for spec in model.needs.kv_caches])

    file = io.BytesIO()
    soundfile.write(file, np.random.default_rng(0).uniform(-0.3, 0.3, (SECONDS * 44100, 2)), 44100, format="MP3")
    samples = decode(file.getvalue(), SAMPLE_RATE, SECONDS * SAMPLE_RATE)
    encoding = EncoderInput(
        "audio", log_mel(samples, config.columns, config.mel_bins), np.arange(config.tokens, dtype=np.int32)
    )
    print(f"{backend.description}; {runner.buffer_bytes / 2**20:.0f} MiB of buffers")
    for name, work in {
        "decoding": lambda: decode(file.getvalue(), SAMPLE_RATE, len(samples)),
        "features": lambda: log_mel(samples, config.columns, config.mel_bins),
        "encoder": lambda: (runner.launch(encoding), backend.synchronize()),
    }.items():
        print(f"{name}: {median_seconds(work):.3f} s")


if __name__ == "__main__":
    main()
