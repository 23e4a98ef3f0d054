"""The time to an image's first token, beside transformers, and how long a stream waits while an encoder runs.

usage: python benchmarks/encoders.py [--model NAME] [--rounds N] [--quantization int8] [--audio]

Each round has a new photograph-sized JPEG, so nothing is cached. Both sides start from the file's bytes.
"""

import argparse
import io
import json
import statistics
import tempfile
import time
import wave
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from surefoot import SamplingParams
from surefoot.config.options import EngineOptions
from surefoot.frontend.chat import ChatRequest
from surefoot.frontend.inproc_client import InprocClient

QUESTION = {"type": "text", "text": "What is in this picture?"}


def photograph(seed):
    blotches = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    Image.fromarray(blotches).resize((1600, 1200), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def request_for(engine, data):
    chat = ChatRequest(messages=[{"role": "user", "content": [{"type": "image", "image": data}, QUESTION]}])
    return engine.inputs.chat(chat, SamplingParams(max_tokens=1, temperature=0))


def surefoot_first_token(engine):
    def run(data):
        return list(engine.run([engine.prepare([request_for(engine, data)])]))

    return run


def transformers_first_token(name, dtype):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]

    def run(data):
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(images=[Image.open(io.BytesIO(data))], text=text, return_tensors="pt")
        return model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)

    return run


def waits_beside(engine, state):
    """The seconds between a stream's tokens, from the arrival of another request to its first token."""
    (stream,) = engine.inputs.requests([[100] * 8], SamplingParams(max_tokens=None, ignore_eos=True, seed=0))
    prepared, times, tokens = engine.prepare([state]), [], 0
    engine.add(engine.prepare([stream]))
    while True:
        for update in engine.outputs():
            if update.state is state:
                return [later - earlier for earlier, later in pairwise([*times, time.perf_counter()])]
            if (tokens := tokens + 1) >= 8:
                times.append(time.perf_counter())
            if tokens == 8:
                engine.add(prepared)


def report_waits(what, waits):
    print(f"{what}: first token after {sum(waits):.1f} s beside a stream, which waits ", end="")
    print(f"{statistics.median(waits):.2f} s at the median and {max(waits):.2f} s at most")


def images(args, flags):
    with closing(InprocClient.open(EngineOptions.from_keywords(args.model, flags))) as engine:
        sides = {"surefoot": surefoot_first_token(engine)}
        sides |= {f"transformers, {dtype}": transformers_first_token(args.model, dtype) for dtype in args.peer_dtypes}
        seconds = {name: [] for name in sides}
        for round_ in range(args.rounds):
            for name, run in sides.items():
                data, began = photograph(round_), time.perf_counter()
                run(data)
                seconds[name].append(time.perf_counter() - began)
        own = statistics.median(seconds["surefoot"])
        for name, times in seconds.items():
            each = ", ".join(f"{time:.2f}" for time in times)
            print(f"{name}: {statistics.median(times):.2f} s ({each}), {statistics.median(times) / own:.2f} times ours")
        report_waits("an image", waits_beside(engine, request_for(engine, photograph(args.rounds))))


def audio(args, flags):
    from surefoot.multimodal.audio.processor import AudioProcessor
    from surefoot.multimodal.inputs import Clip

    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(np.random.default_rng(0).bytes(2 * 16000 * 30))
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 2048} | flags
    config = json.loads((Path(__file__).parent / "shapes/Voxtral-Mini-3B.json").read_text())
    config["audio_config"]["num_hidden_layers"] = 32  # As released. A short decoder leaves the waits to the encoder.
    config["text_config"]["num_hidden_layers"] = 1
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        engine = InprocClient.open(EngineOptions.from_keywords(folder, flags))
    with closing(engine):
        prompts = AudioProcessor(engine.info.audio, 2048).process([Clip(file.getvalue(), "clip")], 2000, "prompt")
        (state,) = engine.inputs.requests(prompts, SamplingParams(max_tokens=1))
        report_waits("30 s of audio", waits_beside(engine, state))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-dtypes", nargs="*", default=["float32", "bfloat16"])
    parser.add_argument("--audio", action="store_true", help="Time the waits beside Voxtral's encoder instead.")
    parser.add_argument("--quantization", default="none")
    args = parser.parse_args()
    (audio if args.audio else images)(args, {"quantization": args.quantization})


if __name__ == "__main__":
    main()
