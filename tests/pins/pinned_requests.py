"""The requests whose answers are pinned. It does not import transformers, so another process can run them quickly.

usage: python -m pins.pinned_requests RUNS, where RUNS is a JSON list of the keywords of `answers`.
"""

import hashlib
import io
import json
import struct
import sys
import wave

import torch

from support.audio import saying
from support.images import noise, showing
from surefoot import LLM, LoRARequest, SamplingParams
from surefoot.checkpoint.dummy import DummyWeights
from surefoot.layers import rope
from surefoot.multimodal.audio.decoding import decode
from surefoot.multimodal.audio.mel import log_mel

SAMPLED = {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
REAL_ROPES = [
    rope.RopeConfig(1e6),
    rope.RopeConfig(1e6, rope.LinearScaling(8.0)),
    rope.RopeConfig(1e6, rope.ProportionalScaling(1.0, 512)),
    rope.RopeConfig(5e5, rope.Llama3Scaling(8.0, 8192, 1.0, 4.0)),
    rope.RopeConfig(1.5e5, rope.YarnScaling(32.0, 4096, 32.0, 1.0, False, 1.35)),
    rope.RopeConfig(1e4, rope.LongRopeScaling(*[tuple(1 + pair / 3 for pair in range(64))] * 2, 4096, 1.19)),
]


def noise_file(rate):
    """A second of it, in stereo."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, rate, 0, "NONE", ""))
        writer.writeframes(hashlib.shake_128(b"noise").digest(4 * rate))
    return file.getvalue()


def answers(model, adapter=None, prompt_tokens=50, audio=False, images=False, **flags):
    prompt = [40 + byte for byte in hashlib.shake_128(b"prompt").digest(prompt_tokens)]
    usual = {"max_tokens": 10, "ignore_eos": True, "logprobs": 0}
    settings = [SamplingParams(temperature=0, **usual), SamplingParams(n=2, seed=7, **SAMPLED, **usual)]
    lora = adapter and LoRARequest("pinned", 1, adapter)
    with LLM(model, max_num_seqs=4, max_num_batched_tokens=64, enable_lora=bool(adapter), **flags) as llm:
        results = llm.generate([prompt, prompt[:19]], settings, lora_request=lora)
        if audio:
            results += llm.chat(saying(noise_file(22050), "What is it?"), settings[0])
        if images:
            results += llm.chat(showing(noise(61, 23), "What is it?", noise(9, 14)), settings[0])
    return [
        " ".join(
            f"{token}:{struct.pack('>f', scores[token].logprob).hex()}"
            for token, scores in zip(reply.token_ids, reply.logprobs, strict=True)
        )
        for result in results
        for reply in result.outputs
    ]


def host_digests():
    """What the host computes, at sizes at which a rare difference in the last bit shows."""
    found = [rope.rope_table(each, 128, 4096).numpy() for each in REAL_ROPES]
    clips = [decode(noise_file(rate), 16000, 16000) for rate in (8000, 44100, 48000)]
    found += [*clips, *(log_mel(clip, 100, 128) for clip in clips)]
    return [hashlib.sha256(array.tobytes()).hexdigest()[:16] for array in found]


def dummy_digest():
    """It is not pinned, as torch's generator may change with its release."""
    return hashlib.sha256(DummyWeights(torch.device("cpu")).read("name", (100, 577)).numpy().tobytes()).hexdigest()


if __name__ == "__main__":
    found = [answers(**run) for run in json.loads(sys.argv[1])]
    print(json.dumps([torch.backends.cpu.get_cpu_capability(), found, host_digests(), dummy_digest()]))
