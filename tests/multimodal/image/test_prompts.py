"""The ways in which a prompt may hold images, the options that size them, and the starts that take none."""

import asyncio
import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from support.engines import client_of, engine_for, params
from support.families import tiny_family
from support.families.vision import BEGIN_ID, END_ID, GEMMA3, IDEFICS3, IMAGE_ID, QWEN3_VL
from support.families.voxtral import VOXTRAL
from support.images import as_file, data_url, image_url, noise, showing, tiny_vision
from support.tiny import CHAT_TEMPLATE
from surefoot import LLM, AsyncLLM, ConfigError, RequestError
from surefoot.config.options import EngineOptions

PICTURE, OTHER = noise(24, 18), noise(12, 12, 1)
SHORT = params(max_tokens=3)
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
QUICK = {"enforce_eager": True, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    PICTURE.save((folder := tmp_path_factory.mktemp("media")) / "a.png")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(tiny_vision(QWEN3_VL), allowed_local_media_path=folder, **QUICK) as llm:
        yield llm


def asked(llm, messages, **more):
    (result,) = llm.chat(messages, SHORT, **more)
    return result.prompt_token_ids, result.outputs


def test_every_form_of_a_part(llm, folder):
    url, expected = data_url(PICTURE), asked(llm, showing("a", PICTURE))
    assert expected[0].count(IMAGE_ID) == 12
    for part in (
        {"type": "image_url", "image_url": url},
        {"type": "image_url", "image_url": {"url": url.rstrip("="), "detail": "low"}},
        {"type": "input_image", "image_url": url},
        image_url((folder / "a.png").as_uri()),
        {"type": "image_pil", "image_pil": PICTURE},
        *({"type": "image", "image": each} for each in (PICTURE, np.asarray(PICTURE), as_file(PICTURE), url)),
        {"type": "image", "url": url},
        {"type": "image", "path": str(folder / "a.png")},
    ):
        assert asked(llm, showing("a", part)) == expected


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "image"}, "must have the form"),
        ({"type": "image_url", "image_url": {"url": None}}, "must have the form"),
        ({"type": "image_pil", "image_pil": 7}, "must be a URL"),
        ({"type": "image", "path": "\ud800"}, "a path that no file can have"),
        (image_url("data:image/png;base64,!!"), "is not base64"),
        (image_url("data:image/png;base64,AAAA"), "is not a JPEG"),
        (image_url("https://example.invalid/a.png"), "--allowed-media-domains"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "only text, image and audio parts"),
    ],
)
def test_bad_parts(llm, part, words):
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[1\].*{words}"):
        asked(llm, showing("a", part))


@pytest.mark.parametrize("kind", [QWEN3_VL, IDEFICS3, GEMMA3])
def test_generate_takes_multi_modal_data(kind):
    with LLM(tiny_vision(kind), **QUICK) as llm:
        (chat,) = llm.chat(showing(PICTURE, "or", OTHER), SHORT)
        data, text = {"image": [PICTURE, OTHER]}, chat.prompt.removeprefix("<|bos|>")
        for prompt in ({"prompt": text}, {"prompt_token_ids": llm.get_tokenizer().encode(text)}):
            (result,) = llm.generate(prompt | {"multi_modal_data": data}, SHORT)
            assert (result.prompt_token_ids, result.outputs) == (chat.prompt_token_ids, chat.outputs)
            with pytest.raises(RequestError, match="2 placeholders for its 1 images"):
                llm.generate(prompt | {"multi_modal_data": {"image": PICTURE}})


@pytest.mark.parametrize("image", [7, "data:,!", b"text"])
def test_a_bad_image_there_is_blamed_on_the_prompt(llm, image):
    with pytest.raises(RequestError, match=r"The image in multi_modal_data\['image'\]\[0\]") as error:
        llm.generate({"prompt": PLACEHOLDER, "multi_modal_data": {"image": image}})
    assert error.value.param == "prompt"


def test_async_llm_takes_multi_modal_data(llm):
    prompt = {"prompt": PLACEHOLDER, "multi_modal_data": {"image": PICTURE}, "mm_processor_kwargs": {"max_pixels": 216}}

    async def last_output():
        engine = AsyncLLM(tiny_vision(QWEN3_VL), **QUICK)
        try:
            return [output async for output in engine.generate(prompt, SHORT, "a")][-1]
        finally:
            engine.shutdown()

    result = asyncio.run(last_output())
    assert result.prompt_token_ids.count(IMAGE_ID) == 4 and result.outputs == llm.generate(prompt, SHORT)[0].outputs


def test_a_placeholder_in_a_message_is_text(llm):
    token_ids, _ = asked(llm, showing(PLACEHOLDER, PICTURE, "[IMAGE]"))
    assert [token_ids.count(each) for each in (BEGIN_ID, IMAGE_ID, END_ID)] == [1, 12, 1]


def test_and_is_refused_where_it_would_be_a_token_without_an_image():
    with LLM(tiny_vision(GEMMA3), allow_special_tokens_in_messages=True, **QUICK) as llm:
        assert asked(llm, showing(PICTURE))[0].count(IMAGE_ID) == 25
        for text, words in (("<start_of_image>", "2 placeholders"), ("<image_soft_token>", "outside its images")):
            with pytest.raises(RequestError, match=words):
                asked(llm, showing(text, PICTURE))


@pytest.mark.parametrize("role", ["user", "system", "assistant", "tool", "developer"])
def test_a_template_that_cannot_write_an_image_gets_the_placeholder_in_its_text(llm, role):
    messages = [*showing("a", "b", PICTURE, "c", role=role), *showing(OTHER)]
    expected = asked(llm, messages)
    assert asked(llm, messages, chat_template=CHAT_TEMPLATE) == expected
    assert asked(llm, messages, chat_template_content_format="string") == expected
    text = llm.get_tokenizer().decode(expected[0])
    assert f"a\nb<|vision_start|>{'<|image_pad|>' * 12}<|vision_end|>c" in text and text.count("<|image_pad|>") == 16


def test_a_template_that_drops_an_image_is_refused(llm):
    template = "{% for m in messages %}{{ m.content | replace('0', '') }}{% endfor %}"
    with pytest.raises(RequestError, match="template leaves out a message"):
        asked(llm, showing("a", PICTURE), chat_template=template)


def test_a_message_with_an_image_can_be_continued(llm):
    token_ids, _ = asked(llm, showing(PICTURE, "It is"), continue_final_message=True, add_generation_prompt=False)
    assert llm.get_tokenizer().decode(token_ids).endswith("<|vision_end|>It is")


def test_mm_processor_kwargs(llm, caplog):
    def tokens(llm, **kwargs):
        return asked(llm, showing(noise(120, 120)), mm_processor_kwargs=kwargs)[0].count(IMAGE_ID)

    assert tokens(llm) == tokens(llm, do_image_splitting=False, fps=2, do_pan_and_scan=False) == 36
    assert "do_image_splitting in mm_processor_kwargs, which has no effect" in caplog.text
    assert tokens(llm, max_pixels=9 * 36) == tokens(llm, size={"longest_edge": 9 * 36}) == 9
    for kwargs, words in [
        ({"max_pixels": 100 * 36}, "larger images than the engine was started for"),
        ({"max_pixels": 0}, "max_pixels"),
        ({"size": 3}, "size"),
        ({"do_pan_and_scan": True}, "do_pan_and_scan"),
        ({"image_mean": 0.3}, "image_mean"),
    ]:
        with pytest.raises(RequestError, match=words) as error:
            tokens(llm, **kwargs)
        assert error.value.param == "mm_processor_kwargs"
    with LLM(tiny_vision(QWEN3_VL), mm_processor_kwargs='{"max_pixels": 3600}', **QUICK) as larger:
        assert tokens(larger) == 100
    with LLM(tiny_vision(IDEFICS3), **QUICK) as tiled:
        assert [tokens(tiled), tokens(tiled, do_image_splitting=False), tokens(tiled, size={"longest_edge": 76})] == [
            45,
            9,
            153,
        ]
    with pytest.raises(ConfigError, match="num_crops"):
        EngineOptions.from_keywords("m", {"mm_processor_kwargs": {"num_crops": 4}})


def test_the_limits_on_their_number_come_before_any_is_read(llm):
    broken = image_url("file:///absent")
    with LLM(tiny_vision(QWEN3_VL), limit_mm_per_prompt={"image": 1, "video": 0}, **QUICK) as limited:
        assert asked(limited, showing(PICTURE)) == asked(llm, showing(PICTURE))
        with pytest.raises(RequestError, match="at most 1 images, by limit_mm_per_prompt"):
            asked(limited, showing(broken, broken))
    with pytest.raises(RequestError, match="cannot be truncated"):
        llm.chat(showing(PICTURE), params(truncate_prompt_tokens=4))


def test_as_many_images_as_the_limit(tmp_path):
    model = shutil.copytree(tiny_vision(QWEN3_VL), tmp_path / "model")
    flags = {"hf_overrides": {"text_config": {"max_position_embeddings": 2048}}}
    messages = showing(*(noise(12, 12, seed) for seed in range(256)))
    with (
        LLM(model, **flags, **QUICK) as llm,
        LLM(model, max_num_batched_tokens=50, **flags) as other,
    ):
        assert asked(llm, messages) == asked(other, messages)
        with pytest.raises(RequestError, match="may have 256 images, and this has 257"):
            asked(llm, showing(*[image_url("file:///absent")] * 257))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("LlamaForCausalLM", "takes only text, and no images. Remove them, or serve"),
        (VOXTRAL, "takes text and audio, and no images"),
        ("Mistral3ForConditionalGeneration", "takes only text.*vision tower of Mistral3ForConditionalGeneration"),
    ],
)
def test_a_model_without_images_says_what_it_takes(model, words):
    with LLM(tiny_family(model), **QUICK) as llm, pytest.raises(RequestError, match=words):
        llm.chat(showing("a", PICTURE))


@pytest.mark.parametrize("flags", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}], ids=str)
def test_a_start_without_images_has_no_tower(flags, monkeypatch):
    from surefoot.checkpoint.safetensors_file import SafetensorsFile

    names, read = [], SafetensorsFile.read
    monkeypatch.setattr(
        SafetensorsFile, "read", lambda self, name, *rest: names.append(name) or read(self, name, *rest)
    )
    with engine_for(tiny_vision(QWEN3_VL), **QUICK, **flags) as engine:
        buffers = engine.runner.graph_runners[0].buffers
        assert names and not any("visual" in name for name in names) and "image_encoders" not in engine.graph_report()
        assert len(buffers.kv_caches) == 2 and not any("M-RoPE" in scratch.name for scratch in buffers.scratch)
        with pytest.raises(RequestError, match="started with language_model_only"):
            client_of(engine).inputs.encode_chat(engine.tokenizer.read_chat(showing(PICTURE)))


def _edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def _drop_the_tower(model):
    tensors = load_file(model / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "visual" not in name}, model / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: (model / "preprocessor_config.json").unlink(), "has no preprocessor_config.json"),
        (lambda model: _edit(model / "preprocessor_config.json", patch_size=14), "patch_size is 14"),
        (lambda model: _edit(model / "preprocessor_config.json", do_resize=False), "do_resize"),
        (lambda model: _edit(model / "preprocessor_config.json", image_std=[0, 1, 1]), "image_std"),
        (lambda model: _edit(model / "config.json", image_token_id=999), "past its vocabulary"),
        (_drop_the_tower, "has no tensor model.visual"),
    ],
)
def test_a_tower_that_cannot_be_loaded_leaves_a_model_of_text(llm, tmp_path, caplog, change, words):
    change(model := shutil.copytree(tiny_vision(QWEN3_VL), tmp_path / "model"))
    with LLM(model, **QUICK) as plain:
        assert asked(plain, showing("a")) == asked(llm, showing("a"))
        with pytest.raises(RequestError, match=r"takes only text.*The log of the engine's start"):
            asked(plain, showing(PICTURE))
    assert "Only text will be taken" in caplog.text and words in caplog.text


def test_so_does_a_missing_extra(monkeypatch):
    monkeypatch.setattr("surefoot.multimodal.image.decoding.find_spec", lambda _: None)
    with LLM(tiny_vision(QWEN3_VL), **QUICK) as llm, pytest.raises(RequestError, match=r"surefoot\[image\]"):
        asked(llm, showing(PICTURE))


def test_the_preprocessor_as_transformers_5_saves_it(llm, tmp_path):
    model = shutil.copytree(tiny_vision(QWEN3_VL), tmp_path / "model")
    settings = json.loads((older := model / "preprocessor_config.json").read_text())
    (model / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    older.unlink()
    with LLM(model, **QUICK) as other:
        assert asked(other, showing(PICTURE)) == asked(llm, showing(PICTURE))


def test_the_command(llm, folder, tmp_path, capsys):
    from surefoot.cli.app import build_parser

    def generate(*arguments):
        flags = ["--temperature=0", "--max-tokens=3", "--enforce-eager"]
        args = build_parser().parse_args(list(map(str, ["generate", tiny_vision(QWEN3_VL), *arguments, *flags])))
        return args.run(args)

    expected = asked(llm, messages := showing(PICTURE, "What?"))[1][0].text
    generate("What?", "--image", folder / "a.png")
    assert capsys.readouterr().out == f"{expected}\n"
    with pytest.raises(ConfigError, match="Cannot read the image"):
        generate("What?", "--image", folder / "absent.png")
    # An output that began without the tower has one digest less, and goes on.
    (source := tmp_path / "in.jsonl").write_text(f'"a"\n{json.dumps({"messages": messages})}\n')
    files = "--input", source, "--output", (output := tmp_path / "out.jsonl")
    generate(*files, "--limit-mm-per-prompt", '{"image": 1}')
    first, second = output.read_text().splitlines(keepends=True)
    settings = json.loads(first)["settings"]
    output.write_text(older := first.replace(settings, settings.rpartition(".")[0]))
    for _ in range(2):
        generate(*files)
        assert output.read_text() == older + second and json.loads(second)["text"] == expected
