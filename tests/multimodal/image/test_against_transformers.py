"""The pixels, the token ids and the logprobs of prompts with images are those of transformers."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from transformers.image_processing_backends import PilBackend
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from support.engines import client_of, engine_for, params, play
from support.families.building import load_with_transformers
from support.families.dense import QWEN3_VL_MOE
from support.families.vision import GEMMA3, IDEFICS3, IMAGE_ID, KINDS, QWEN3_5, SMOLVLM, write_vision
from support.images import drawn_picture, noise, showing
from surefoot import LLM, SamplingParams
from surefoot.multimodal.image.config import DynamicSize, Tiles

SMOLVLM_256M = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = [noise(61, 23, 1), noise(9, 14, 2), noise(30, 31, 3)]
CONVERSATION = [
    *showing("Which is wider, this\n", PICTURES[0], "or this?", PICTURES[1]),
    {"role": "assistant", "content": "The first."},
    *showing(PICTURES[2]),
]


def their_inputs(folder, architecture, text, pictures):
    """From the text that the chat template gives."""
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    images = getattr(transformers, settings.pop("image_processor_type") + "Pil")(**settings)
    if architecture == GEMMA3:
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=25)
    elif architecture in (IDEFICS3, SMOLVLM):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=9)
    else:  # Qwen's processor needs torchvision, for video.
        inputs, (first, *rest) = dict(images(pictures, return_tensors="pt")), text.split("<|image_pad|>")
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
        text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
        ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
        return inputs | {"input_ids": torch.tensor([ids]), "mm_token_type_ids": (torch.tensor([ids]) == IMAGE_ID).int()}
    return dict(processor(images=[pictures], text=[text], add_special_tokens=False, return_tensors="pt"))


def their_logprobs(model, inputs, reply_ids):
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        more = reply_ids if name == "input_ids" else [int(name == "attention_mask")] * len(reply_ids)
        inputs = inputs | {name: torch.cat([inputs[name], torch.tensor([more], dtype=inputs[name].dtype)], 1)}
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[0, -1 - len(reply_ids) :].log_softmax(1)


def assert_their_logprobs(reply, model, inputs):
    expected = their_logprobs(model, inputs, reply.token_ids)
    assert len(reply.logprobs) == len(reply.token_ids) > 0
    for position, entry in enumerate(reply.logprobs):
        assert all(abs(found.logprob - expected[position, token]) < 1e-4 for token, found in entry.items())


@pytest.mark.parametrize(
    ("architecture", "attention", "stacked"),
    [
        *((architecture, "native", False) for architecture in KINDS),
        *((architecture, "torch", True) for architecture in (SMOLVLM, QWEN3_VL_MOE, GEMMA3)),
    ],
)
def test_tiny_models_in_float32(tmp_path, architecture, attention, stacked):
    write_vision(architecture, tmp_path, stacked=stacked, vision={"vision_use_head": stacked})
    with LLM(tmp_path, attention_backend=attention, max_num_batched_tokens=29) as llm:
        (result,) = llm.chat(CONVERSATION, params(1, logprobs=5, logit_bias={IMAGE_ID: -100}))
    inputs, (reply,) = their_inputs(tmp_path, architecture, result.prompt, PICTURES), result.outputs
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert_their_logprobs(reply, load_with_transformers(tmp_path), inputs)


def test_an_image_of_several_chunks(tmp_path):
    """The encoder's rows, its projector's and its keys each go beyond one."""
    write_vision(QWEN3_5, tmp_path, max_position_embeddings=2048)
    settings = json.loads((path := tmp_path / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"max_pixels": 1100 * 36}))
    with LLM(tmp_path, enforce_eager=True) as llm:
        (result,) = llm.chat(showing(picture := noise(300, 126)), params(max_tokens=3, logit_bias={IMAGE_ID: -100}))
    inputs, (reply,) = their_inputs(tmp_path, QWEN3_5, result.prompt, [picture]), result.outputs
    assert result.prompt_token_ids.count(IMAGE_ID) == 1050
    assert_their_logprobs(reply, load_with_transformers(tmp_path), inputs)


def test_the_sizes_of_the_releases(monkeypatch):
    def blank(height, width):
        return np.broadcast_to(np.uint8(0), (3, height, width))

    monkeypatch.setattr(PilBackend, "resize", lambda _, image, size, **__: blank(size.height, size.width))
    tiling = transformers.Idefics3ImageProcessorPil()
    generator = random.Random(0)
    sizes = [(4032, 3024), (1170, 2532), (1, 1), (1, 200), (512, 512), (2048, 1025), (48, 80)]
    sizes += [tuple(int(2 ** generator.uniform(5.5, 13)) for _ in "wh") for _ in range(2000)]
    for width, height in sizes:
        for least, most in ((65536, 16777216), (3136, 65536), (200704, 200704)):
            (found,) = (sizing := DynamicSize(least, most, 0, 0)).feature_sizes((width, height), 32)
            assert found[::-1] == smart_resize(height, width, 32, least, most)
            assert found[0] * found[1] <= sizing.most_tokens(32) * 32 * 32
        for side, edge in ((512, 2048), (384, 1536), (364, 1000), (512, 512), (512, 5000)):
            scaled = tiling.resize(blank(height, width), SizeDict(longest_edge=edge))
            if min(scaled.shape[1:]) > 1:  # transformers may round such a side down to nothing.
                tiles, _, _ = tiling.split_images(
                    tiling.resize_for_vision_encoder(scaled, side), {"longest_edge": side}
                )
                assert len(Tiles(side, edge, True).feature_sizes((width, height), side)) == len(tiles)


@pytest.mark.cpu_backend
def test_smolvlm_describes_a_drawn_picture():
    """In three tiles, for the time that they take."""
    size, question = {"longest_edge": 1024}, "Which shapes are there, and in which colors?"
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM_256M, backend="pil")
    asking = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(asking, add_generation_prompt=True)
    inputs = dict(processor(images=[drawn_picture()], text=text, size=size, return_tensors="pt"))
    flags = {"dtype": "float32", "mm_processor_kwargs": {"size": size}, "max_model_len": 512, "enforce_eager": True}
    with engine_for(SMOLVLM_256M, **flags) as engine:
        prompt = client_of(engine).inputs.encode_chat(engine.tokenizer.read_chat(showing(drawn_picture(), question)))
        (reply,) = play(engine, [(prompt, SamplingParams(temperature=0, max_tokens=30, logprobs=0))])
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    pixels = ((inputs["pixel_values"][0].permute(0, 2, 3, 1) + 1) * 127.5).round()
    assert np.array_equal([feature.data for feature in prompt.mm_features], pixels)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM_256M, dtype=torch.float32)
    best = their_logprobs(model, inputs, reply.token_ids)[:-1].max(1)
    assert reply.token_ids == best.indices.tolist()
    assert [
        entry[token].logprob for token, entry in zip(reply.token_ids, reply.logprobs, strict=True)
    ] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert all(word in reply.text.lower() for word in ("red", "circle", "blue", "square"))
