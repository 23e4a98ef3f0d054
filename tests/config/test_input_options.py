"""The options that change what the model is given: its config, its defaults, its template's inputs and its files."""

import json

import pytest
import torch

from support.audio import saying, sound
from support.engines import crowd, engine_for, play
from support.families import write_family
from support.families.voxtral import VOXTRAL
from support.tiny import write_tiny_llama
from surefoot import LLM, ConfigError, RequestError, SamplingParams, StructuredOutputsParams
from surefoot.bulk.settings import Settings
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.overrides import overridden
from surefoot.config.options import EngineOptions
from surefoot.engine.startup import Sources
from surefoot.frontend.chat import ChatRequest
from surefoot.layers.rope import LinearScaling, RopeConfig

SMALL = {"enforce_eager": True, "max_num_seqs": 2, "max_num_batched_tokens": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
HELLO = [{"role": "user", "content": "a"}]


def sources(model, **keywords):
    return Sources(EngineOptions.from_keywords(model, keywords))


def test_hf_overrides_give_the_bits_and_the_fingerprint_of_the_edited_file(tiny, tmp_path):
    def run(model, **flags):
        with engine_for(model, **SMALL, **flags) as engine:
            return play(engine, crowd(2)), engine.info.fingerprint, engine.info.max_model_len

    edited = run(write_tiny_llama(tmp_path, dtype=torch.bfloat16, rope_scaling=YARN))
    assert run(tiny, hf_overrides=json.dumps({"rope_scaling": YARN})) == edited
    assert all(own != other for own, other in zip(run(tiny), edited, strict=True))
    assert run(tiny, hf_overrides={"rope_scaling": YARN}, tensor_parallel_size=2, threads=1) == edited


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize("in_text_config", [False, True])
@pytest.mark.parametrize(
    "stored", [{"rope_theta": 500.0, "rope_scaling": YARN}, {"rope_parameters": YARN | {"rope_theta": 500.0}}]
)
@pytest.mark.parametrize(
    ("change", "rope"),
    [
        ({"rope_parameters": LINEAR}, RopeConfig(500.0, LinearScaling(2.0))),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, RopeConfig(500.0, LinearScaling(2.0))),
        ({"rope_parameters": {"type": "linear", "factor": 2.0}}, RopeConfig(500.0, LinearScaling(2.0))),
        ({"rope_scaling": None}, RopeConfig(500.0)),
        ({"rope_scaling": LINEAR, "rope_theta": 7.0}, RopeConfig(7.0, LinearScaling(2.0))),
    ],
)
def test_an_override_of_rope_counts_under_either_name_and_keeps_the_base(stored, change, rope, in_text_config):
    if in_text_config:
        stored, change = {"text_config": stored}, {"text_config": change}
    assert RopeConfig.read(Config(overridden(stored, change)).text_model()) == rope


def test_a_nested_config_is_merged_and_any_other_object_is_replaced():
    stored = {"text_config": {"a": 1, "b": {"c": 2, "d": 3}}, "quantization_config": {"e": 4}}
    assert overridden(stored, {"text_config": {"b": {"c": 5}}, "quantization_config": {"f": 6}}) == {
        "text_config": {"a": 1, "b": {"c": 5, "d": 3}},
        "quantization_config": {"f": 6},
    }


def test_only_what_can_change_a_reply_is_in_the_digest_of_a_run():
    def digest(**keywords):
        return str(Settings(EngineOptions.from_keywords("m", keywords), {}, False))

    idle = {"hf_overrides": "{}", "threads": 3, "hf_token": "a", "download_dir": "b", "kv_cache_dtype": "half"}
    assert digest(**idle, limit_mm_per_prompt={"image": 0}, swap_space=1) == digest()
    assert digest(hf_overrides='{ "a": 1, "b": 2 }') == digest(hf_overrides={"b": 2, "a": 1})
    names = ("hf_overrides", "override_generation_config", "default_chat_template_kwargs")
    others = [digest(), digest(chat_template_content_format="string"), *(digest(**{n: {"a": 1}}) for n in names)]
    others.append(digest(kv_cache_dtype="fp8"))
    assert digest(kv_cache_dtype="fp8_e4m3") == others[-1]
    assert len(set(others)) == len(others)


@pytest.fixture(scope="module")
def greedy_model(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("greedy"))
    (folder / "generation_config.json").write_text('{"do_sample": false, "top_k": 5, "eos_token_id": 9}')
    return folder


def test_where_the_defaults_of_a_request_come_from(greedy_model, tmp_path):
    def defaults(source, **override):
        checkpoint = sources(
            greedy_model, generation_config=source, override_generation_config=override
        ).target.checkpoint
        assert 9 in checkpoint.eos_token_ids
        found = checkpoint.generation_defaults
        return found.sampling, found.max_tokens_cap, list(found.lacking)

    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5, "max_new_tokens": 3, "presence_penalty": -1}')
    of_the_folder = {"top_p": 0.5, "max_tokens": 3, "presence_penalty": -1}
    assert defaults("auto", min_p=0.1) == ({"temperature": 0, "top_k": 5, "min_p": 0.1}, None, [])
    assert defaults("auto", temperature=0.7, max_tokens=2) == ({"temperature": 0.7, "top_k": 5}, None, ["max_tokens"])
    assert defaults("vllm") == ({}, None, [])
    assert defaults("vllm", max_new_tokens=2) == ({"max_tokens": 2}, 2, [])
    assert defaults(tmp_path) == (of_the_folder, 3, [])
    assert defaults(tmp_path, top_p=0.9) == (of_the_folder | {"top_p": 0.9}, 3, [])
    with pytest.raises(ConfigError, match="In override_generation_config, top_p is 3"):
        defaults("auto", top_p=3)
    (tmp_path / "generation_config.json").unlink()
    with pytest.raises(ConfigError, match=r"has no generation_config\.json"):
        defaults(tmp_path)


def test_a_chosen_length_caps_every_request_and_any_number_of_logprobs_is_taken(tiny):
    with LLM(tiny, override_generation_config={"max_new_tokens": 3}, max_logprobs=-1, **SMALL) as llm:
        reply = llm.generate("a", SamplingParams(max_tokens=9, ignore_eos=True, logprobs=320))[0].outputs[0]
    assert (len(reply.token_ids), reply.finish_reason, len(reply.logprobs[0])) == (3, "length", 320)


def test_default_template_variables_give_way_to_a_requests(tiny):
    template = "{{ a }}{{ b }}{{ messages[0].content }}"
    tokenizer = sources(tiny, chat_template=template, default_chat_template_kwargs={"a": 1, "b": 2}).tokenizer
    texts = [ChatRequest(messages=HELLO, template_kwargs=own).render(tokenizer).text for own in (None, {"b": 3})]
    assert texts == ["12a", "13a"]


@pytest.mark.parametrize(("form", "text"), [("auto", "text a"), ("string", "text a"), ("openai", "parts a")])
def test_the_form_in_which_the_template_gets_content(tiny, form, text):
    template = (
        "{% for m in messages %}{% if m.content is string %}text {{ m.content }}"
        "{% else %}parts {{ m.content[0].text }}{% endif %}{% endfor %}"
    )
    assert (
        sources(tiny, chat_template=template, chat_template_content_format=form).tokenizer.read_chat(HELLO).text == text
    )


def test_without_a_tokenizer_ids_give_the_same_ids_and_text_is_refused(tiny, tmp_path):
    params = {"temperature": 0, "max_tokens": 4, "logprobs": 1}
    with LLM(tiny, **SMALL) as llm:
        wanted = llm.generate([5, 6], SamplingParams(**params))[0].outputs[0].token_ids
    for path in write_tiny_llama(tmp_path, dtype=torch.bfloat16).glob("*token*"):
        path.unlink()
    with LLM(tmp_path, skip_tokenizer_init=True, **SMALL) as llm:
        reply = llm.generate([5, 6], SamplingParams(**params))[0].outputs[0]
        assert (reply.token_ids, reply.text) == (wanted, "")
        assert reply.logprobs[0][wanted[0]].decoded_token == f"token_id:{wanted[0]}"
        of_text = {"stop": "a", "bad_words": ["a"], "structured_outputs": StructuredOutputsParams(regex="a")}
        calls = [lambda: llm.generate("a"), lambda: llm.chat(HELLO), lambda: llm.chat(HELLO, chat_template="{{ 1 }}")]
        calls += [lambda name=name: llm.generate([5], SamplingParams(**{name: of_text[name]})) for name in of_text]
        for call in calls:
            with pytest.raises(RequestError, match="needs a tokenizer"):
                call()


@pytest.mark.parametrize(
    ("keywords", "most"), [({"limit_mm_per_prompt": {"audio": {"count": 1}}}, 1), ({"language_model_only": True}, 0)]
)
def test_the_clips_of_a_prompt_are_limited(tmp_path, keywords, most):
    clip, short = sound(0.2), SamplingParams(max_tokens=1)
    with LLM(write_family(tmp_path, VOXTRAL), **keywords, **SMALL) as llm:
        assert llm.chat(saying("Hi", *[clip] * most), short)[0].outputs[0].token_ids
        with pytest.raises(RequestError, match=f"at most {most} audio clips"):
            llm.chat(saying(*[clip] * (most + 1)), short)


@pytest.mark.cpu_backend
def test_threads_win_over_the_variable(tiny, monkeypatch):
    monkeypatch.setenv("SUREFOOT_THREADS", "1")
    with engine_for(tiny, threads=3, **SMALL) as engine:
        assert engine.runner.backend.description.endswith("3 threads")


def test_a_token_is_never_shown():
    assert "SECRET" not in repr(EngineOptions(model="m", hf_token="SECRET\n"))
    with pytest.raises(ConfigError, match="hf_token must be one word") as error:
        EngineOptions(model="m", hf_token="SECRET two")
    assert "SECRET" not in str(error.value)


def test_the_limits_of_the_options():
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    assert EngineOptions(model="m", hf_overrides=nested(64), max_logprobs=4096, threads=1024).threads == 1024
    with pytest.raises(ConfigError, match=r"(?s)more than 64 deep.*1,024, not 1025.*4,096, not 4097"):
        EngineOptions(model="m", hf_overrides=nested(65), max_logprobs=4097, threads=1025)
