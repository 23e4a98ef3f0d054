"""Voxtral's encoder, and the way of its embeddings into a step. Its matmuls are any model's."""

import json
from pathlib import Path

from gpu.recorder import MANY, Recorder, build, program_of

from surefoot.graphs.capture import run_in_place
from surefoot.runner.encoder import EncoderRunner

SHAPES = Path(__file__).parents[3] / "benchmarks" / "shapes" / "Voxtral-Mini-3B.json"


def launches():
    device = Recorder()
    device.warm_up, device.run_eagerly = (lambda work: work(),) * 2
    model = build(device, json.loads(SHAPES.read_text()))
    target = program_of(model, device)
    target.stages[0](target.buffers, MANY, run_in_place)
    embedding = [launch for launch in device.launches if launch.kernel.__name__ == "merge_mm_embeddings"]
    device.launches.clear()
    EncoderRunner(model.encoders["audio"], device).attach(target.buffers.kv_caches)
    return embedding + [launch for launch in device.launches if "gemm" not in launch.kernel.__name__]
