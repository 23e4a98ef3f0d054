"""The Python interface, and the rules by which replies stop."""

import gc
import io
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

from support import harmony
from support.blank import write_blank_model
from support.tiny import write_tiny_llama
from surefoot import LLM, EngineError, RequestError, SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt

EOS = 1


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, max_num_seqs=8) as loaded:
        yield loaded


def reply(llm, prompt="a cat", **options):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0} | options))[0].outputs[0]


def test_every_spelling_of_a_prompt(llm):
    greedy = SamplingParams(temperature=0)
    (result,) = llm.generate("a cat", greedy)
    ids = result.prompt_token_ids
    assert result.prompt == "a cat"
    spellings = ["a cat", ids, TextPrompt(prompt="a cat"), TokensPrompt(prompt_token_ids=ids, multi_modal_data=None)]
    assert [llm.generate(prompt, greedy)[0].outputs for prompt in spellings] == [result.outputs] * 4
    assert [each.outputs for each in llm.generate(spellings, [greedy] * 4)] == [result.outputs] * 4
    assert llm.generate([]) == []
    assert llm.generate(TokensPrompt(prompt_token_ids=ids, prompt="its text"), greedy)[0].prompt == "its text"


def test_prompts_share_a_prefix_only_with_those_of_their_salt(llm):
    def cached(*salts):
        prompts = [TokensPrompt(prompt_token_ids=[7] * 33, cache_salt=salt) for salt in salts]
        return [result.num_cached_tokens for result in llm.generate(prompts, SamplingParams(max_tokens=1))]

    assert cached("a") + cached("b", "a") == [0, 0, 32]


def test_outputs_are_numbered_and_finished(llm):
    results = llm.generate(["a", "b"], SamplingParams(n=2)) + llm.chat([{"role": "user", "content": "c"}])
    first = int(results[0].request_id)
    assert [result.request_id for result in results] == [str(first + place) for place in range(3)]
    assert all(result.finished is True and result.outputs[-1].finished() for result in results)


def test_what_lm_eval_passes_and_reads(tiny):
    unset = dict.fromkeys(
        ["revision", "tokenizer", "tokenizer_revision", "max_model_len", "max_num_seqs", "quantization"]
    )
    given = {"dtype": "auto", "tokenizer_mode": "auto", "trust_remote_code": False, "tensor_parallel_size": 1}
    with LLM(
        model=str(tiny), seed=1234, enable_lora=False, max_lora_rank=16, enforce_eager=True, **unset, **given
    ) as llm:
        assert llm.llm_engine.model_config.max_model_len == 512
        scoring = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
        writing = SamplingParams(
            temperature=0, stop=["\n"], skip_special_tokens=False, spaces_between_special_tokens=False
        )
        prompts = [TokensPrompt(prompt_token_ids=[0, 70, 80])] * 2
        scored, written = llm.generate(prompts, sampling_params=[scoring, writing], use_tqdm=False, lora_request=None)
        assert scored.prompt_logprobs[0] is None and scored.prompt_logprobs[2][80].logprob < 0
        assert (scored.outputs[0].text, scored.outputs[0].token_ids) == ("", written.outputs[0].token_ids[:1])
        assert written.outputs[0] == reply(llm, [0, 70, 80], stop="\n", skip_special_tokens=False)
        assert written.outputs[0].text


def test_a_clone_shares_nothing_and_none_is_the_default():
    params = SamplingParams(stop=["a"], logit_bias={1: 2}, structured_outputs=StructuredOutputsParams(choice=["a"]))
    clone = params.clone()
    assert clone == params == SamplingParams.from_optional(**vars(params) | {"top_p": None, "n": None})
    clone.stop.append("b")
    clone.structured_outputs.choice.append("b")
    assert (params.stop, params.structured_outputs.choice) == (["a"], ["a"])


def test_one_priority_for_all_a_bar_of_ones_own_and_keywords_without_effect(llm, caplog):
    greedy, screen, conversation = SamplingParams(temperature=0), io.StringIO(), [{"role": "user", "content": "hi"}]
    bar = partial(tqdm, file=screen)
    assert llm.generate(["a", "b"], greedy, priority=3, use_tqdm=bar) == llm.generate(["a", "b"], greedy)
    assert "2/2" in screen.getvalue()
    for _ in range(2):
        (result,) = llm.chat(conversation, greedy, False, None, priority=[1], mm_processor_kwargs={"fps": 1})
        assert result.outputs == llm.chat(conversation, greedy)[0].outputs
    assert caplog.text.count("mm_processor_kwargs has no effect") == 1


@pytest.mark.parametrize("text", ["a cat " * 200, "z" * 4000], ids=len)
def test_a_long_message_or_prompt_is_truncated(llm, text):
    conversation, tokenizer = [{"role": "user", "content": text}], llm.get_tokenizer()
    whole = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=False)
    assert llm.chat(conversation, SamplingParams(truncate_prompt_tokens=10))[0].prompt_token_ids == whole[-10:]
    assert llm.chat(conversation, tokenization_kwargs={"truncate_prompt_tokens": 10})[0].prompt_token_ids == whole[-10:]
    options = {"truncation": True, "max_length": 7, "truncation_side": "right", "add_special_tokens": False}
    (result,) = llm.generate(text, [SamplingParams()], tokenization_kwargs=options | {"padding": False})
    assert result.prompt_token_ids == tokenizer.encode(text)[1:8]


CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}


def test_chat_takes_tools_and_a_template_of_its_own(llm):
    conversation, tools = [{"role": "user", "content": "hi<|eos|>"}], [{"type": "function", "function": CLOCK}]
    template = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}<|turn|>{{ messages[0].content }}"
    plain = llm.chat(conversation)[0].prompt
    for given in (tools, [CLOCK]):
        (result,) = llm.chat(conversation, tools=given, chat_template=template)
        assert result.prompt == "clock<|turn|>hi<|eos|>" and EOS not in result.prompt_token_ids
    assert '"name": "clock"' in llm.chat(conversation, tools=tools)[0].prompt  # The model's own prints no tools.
    assert llm.chat(conversation, tools=[])[0].prompt == plain
    chosen = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    assert llm.chat(conversation, chosen, tools=[CLOCK | {"strict": True}])[0].outputs[0].text == "yes"
    either = "{% set c = messages[0].content %}{{ c if c is string else 'parts: ' + c[0].text }}"
    (result,) = llm.chat(conversation, chat_template=either, chat_template_content_format="openai")
    assert result.prompt == "parts: hi<|eos|>"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tools": [print]}, "tools must be a list of"),
        ({"tools": {"function": CLOCK}}, "tools must be a list of"),
        ({"tools": [CLOCK, CLOCK]}, "same name"),
        ({"chat_template": "{% if"}, "has an error on line 1"),
        ({"chat_template": ["a"]}, "chat_template must be"),
        ({"chat_template_content_format": "parts"}, "auto, string"),
        ({"tokenization_kwargs": {"padding": "max_length"}}, "cannot have padding"),
        ({"priority": [1, 2]}, "priority must be"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_keywords_of_chat(llm, keywords, message):
    with pytest.raises(ValueError, match=message):
        llm.chat([{"role": "user", "content": "hi"}], **keywords)


def test_chat_applies_the_template(llm):
    conversation, greedy = [{"role": "user", "content": "hi"}], SamplingParams(temperature=0)
    (result,) = llm.chat(conversation, greedy)
    assert result.prompt == "<|bos|><|turn|>user\nhi<|eos|><|turn|>assistant\n"
    assert result.prompt_token_ids.count(0) == 1
    assert [each.outputs for each in llm.chat([conversation] * 2, greedy)] == [result.outputs] * 2


SAID = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    with LLM(write_blank_model(tmp_path_factory.mktemp("blank")), enforce_eager=True, max_num_seqs=2) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("template", "written", "reasoning", "text"),
    [
        (harmony.TEMPLATE + harmony.ANALYSIS, f"H{harmony.NEXT}{harmony.FINAL}Y", "H", "Y"),
        (SAID + "{{ '<|tool_call>call:probe' if tools }}<|channel>thought\n", "H<channel|>Y", "H", "Y"),
        (
            SAID + "{{ '<|open|>tools<|sep|>' if tools }}<|open|>response<|sep|>",
            "Y<|close|>response<|sep|>",
            None,
            "Y",
        ),
        (SAID + "<think>", "H</think>Y", None, "HY"),
    ],
    ids=["gpt-oss", "gemma 4", "kimi k3", "no parser is on"],
)
def test_chat_splits_the_reasoning_of_a_family_that_marks_its_content(blank, template, written, reasoning, text):
    def said(skip_special_tokens=True, **keywords):
        ids = blank.get_tokenizer().encode(written)
        in_turn = {"logit_bias": {token: 1 - place / 16 for place, token in enumerate(ids)}, "presence_penalty": 2}
        params = SamplingParams(temperature=0, max_tokens=len(ids), skip_special_tokens=skip_special_tokens, **in_turn)
        (result,) = blank.chat([{"role": "user", "content": "Q"}], params, chat_template=template, **keywords)
        assert result.outputs[0].token_ids == ids
        return result.outputs[0].reasoning, result.outputs[0].text

    assert said() == (reasoning, text)
    assert said(skip_special_tokens=False) == (None, written)
    assert said(tools=[CLOCK]) == (None, text if "<think>" in template else written)


def test_seeds_and_choices(llm):
    def choices(**options):
        return [output.token_ids for output in llm.generate("a", SamplingParams(ignore_eos=True, **options))[0].outputs]

    three = choices(seed=1, n=3)
    assert len({tuple(ids) for ids in three + choices(seed=2)}) == 4
    assert choices(seed=1) == three[:1]
    assert choices() != choices()


def test_the_engines_seed_fixes_unseeded_requests(tiny):
    def first_two():
        with LLM(tiny, seed=3, enforce_eager=True) as seeded:
            return [result.outputs[0].token_ids for result in seeded.generate(["a", "a"])]

    assert first_two() == first_two() != first_two()[::-1]


def test_logprobs_are_those_of_the_raw_logits(llm):
    plain = reply(llm, logprobs=5, max_tokens=1)
    (best, *_, fifth), entry = plain.logprobs[0], plain.logprobs[0]
    assert [logprob.rank for logprob in entry.values()] == [1, 2, 3, 4, 5]
    assert plain.token_ids == [best]
    assert plain.cumulative_logprob == entry[best].logprob < 0
    pushed = reply(llm, logprobs=1, max_tokens=1, logit_bias={str(fifth): 100}, temperature=0.3)
    assert pushed.logprobs == [{fifth: entry[fifth], best: entry[best]}]


def test_end_of_sequence_min_tokens_and_ignore_eos(llm):
    eager_to_end = {"logit_bias": {EOS: 100}}
    ended = reply(llm, **eager_to_end)
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([EOS], "", "stop", None)
    assert reply(llm, min_tokens=4, **eager_to_end).token_ids.index(EOS) == 4
    ignored = reply(llm, ignore_eos=True, max_tokens=3, skip_special_tokens=False, **eager_to_end)
    assert (ignored.text, ignored.finish_reason) == ("<|eos|>" * 3, "length")


def test_stop_ids_and_strings(llm):
    letters = {"allowed_token_ids": range(260, 320), "max_tokens": 12, "frequency_penalty": 2}
    whole = reply(llm, **letters)
    assert len(whole.text) == 24 and len(set(whole.token_ids[:6])) == 6
    by_id = reply(llm, stop_token_ids=[whole.token_ids[3]], **letters)
    assert (by_id.token_ids, by_id.text, by_id.stop_reason) == (whole.token_ids[:4], whole.text[:6], whole.token_ids[3])
    stop = whole.text[5:9]
    by_string = reply(llm, stop=stop, **letters)
    assert (by_string.token_ids, by_string.text, by_string.stop_reason) == (whole.token_ids[:5], whole.text[:5], stop)
    assert reply(llm, stop=stop, include_stop_str_in_output=True, **letters).text == whole.text[:9]
    assert reply(llm, stop=stop, min_tokens=6, **letters) == whole
    assert reply(llm, stop=whole.text[-2:] + "never", **letters) == whole


def test_a_reply_ends_at_the_context_limit(llm):
    ended = reply(llm, [5] * 509, max_tokens=100, ignore_eos=True)
    assert (len(ended.token_ids), ended.finish_reason) == (3, "length")


def test_defaults_come_from_the_checkpoint(tmp_path):
    model = write_tiny_llama(tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0, "max_new_tokens": 5}))
    with LLM(model, enforce_eager=True) as loaded:
        assert loaded.generate("a cat")[0].outputs == [reply(loaded, max_tokens=5)]
        defaults = loaded.get_default_sampling_params()
        assert (defaults.temperature, defaults.max_tokens) == (0, 5)
        defaults.max_tokens = 2
        assert loaded.generate("a cat", defaults)[0].outputs == [reply(loaded, max_tokens=2)]
        assert loaded.get_default_sampling_params().max_tokens == 5


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([[]], {}, "The prompt is empty"),
        ([5, 320], {}, "An id in prompt must be an integer from 0 to 319, not 320"),
        ([5, -1], {}, "not -1"),
        ([5, 2.0], {}, "not 2.0"),
        ([5] * 512, {}, "maximum context length is 512 tokens.* 512 tokens > 511"),
        ("x" * 10**7, {}, "10,000,000 characters"),
        ("\ud800", {}, "surrogate"),
        (None, {}, "A prompt must be"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, r"multi_modal_data\['image'\]\[0\] must be"),
        ("a", {"logit_bias": {320: 1}}, "An id in logit_bias"),
        ("a", {"stop_token_ids": [320]}, "An id in stop_token_ids"),
        ("a", {"allowed_token_ids": [EOS], "min_tokens": 2}, "ruled out by allowed_token_ids with min_tokens"),
        ("a", {"logprobs": 21}, "at most 20"),
        ("a", {"top_p": 7}, "top_p must be a number from 0 to 1, not 7"),
        ("a", {"temperature": math.nan}, "temperature must be a number"),
        ("a", {"temperature": 10**400}, "temperature must be a number"),
        ("a", {"max_tokens": -1}, "max_tokens must be an integer of at least 0"),
        ("a", {"min_tokens": 17}, "min_tokens must be an integer from 0 to 16"),
        ("a", {"stop": [""]}, "not empty"),
        ("a", {"n": 129}, "n must be an integer from 1 to 128"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests_are_refused_and_leave_the_engine_as_it_was(llm, prompt, options, message):
    before = reply(llm)
    with pytest.raises(RequestError, match=message):
        reply(llm, prompt, **options)
    assert reply(llm) == before


def test_params_changed_after_they_were_made_are_checked_again(llm):
    changed = SamplingParams()
    changed.top_p = -1
    with pytest.raises(RequestError, match="top_p"):
        llm.generate("a", changed)


def test_threads_may_share_one_llm(llm):
    prompts = [f"a {index}" for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: reply(llm, prompt), prompts)) == [reply(llm, each) for each in prompts]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_an_error_rather_than_a_hang(llm):
    if (child := os.fork()) == 0:
        try:
            llm.generate("a")
        except EngineError as error:
            os._exit(7 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_closed_llm_says_so(tiny):
    closed = LLM(tiny, enforce_eager=True)
    closed.close()
    with pytest.raises(EngineError, match="closed"):
        closed.generate("a")


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs procfs")
def test_a_dropped_llm_leaves_no_thread(llm, tiny):
    gc.collect()
    before = len(os.listdir("/proc/self/task"))  # noqa: PTH208
    LLM(tiny, compilation_config={"cudagraph_mode": "PIECEWISE"}, max_num_seqs=2).generate("a")
    assert len(os.listdir("/proc/self/task")) <= before  # noqa: PTH208


def test_a_script_that_never_closes_its_llm_exits_and_imports_no_web_package(tiny):
    script = (
        f"import sys; from surefoot import LLM; llm = LLM({str(tiny)!r}, enforce_eager=True); llm.generate('a');"
        "print({'fastapi', 'starlette', 'uvicorn', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "set()\n", "")


@pytest.mark.cpu_backend
@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
def test_a_closed_and_dropped_engine_leaves_no_tensor_for_the_cycle_collector(tiny, mode):
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        with LLM(tiny, compilation_config={"cudagraph_mode": mode}, cudagraph_capture_sizes=[4]) as llm:
            llm.generate("a", SamplingParams(max_tokens=2))
        del llm
        gc.collect()
        assert sum(each.nbytes for each in gc.garbage if type(each) is torch.Tensor) == 0
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
