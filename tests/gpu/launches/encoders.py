"""The encoders of audio and images, and the way of their embeddings into a step."""

from functools import partial

from gpu.recorder import Recorder, build, program_of, run, shapes_of

from support.real_shapes import GEMMA_3_4B, QWEN3_VL_8B
from surefoot.runner.encoder import EncoderRunner

_IN_A_STEP = ("merge_mm_embeddings", "mrope", "image_last_keys")


def launches(fields, preprocessor, setting):
    device = Recorder()
    device.warm_up, device.run_eagerly, device.upload = *(lambda work: work(),) * 2, lambda *_: None
    device.step_tokens = 2048
    model = build(device, fields, setting, preprocessor=preprocessor)
    target = program_of(model, device, setting)
    run(target, setting)
    stepping = [
        launch
        for launch in device.launches
        if launch.kernel.__name__ in _IN_A_STEP or launch.arguments.get("last_keys") is not None
    ]
    device.launches.clear()
    (encoder,) = model.encoders.values()
    EncoderRunner(encoder, device, encoder.most_tokens, takes_loras=False).attach(target.buffers.kv_caches)
    return stepping + device.launches


CASES = {
    "Voxtral": partial(launches, shapes_of("Voxtral-Mini-3B"), None),
    "Qwen3-VL's images": partial(launches, QWEN3_VL_8B, {"patch_size": 16}),
    "Gemma 3's images": partial(launches, GEMMA_3_4B, {"size": {"height": 896, "width": 896}}),
}
