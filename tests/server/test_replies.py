"""What comes over HTTP is what the LLM class gives."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.serving import joined, serving
from support.tiny import write_tiny_llama
from surefoot import SamplingParams, __version__

HELLO = [{"role": "user", "content": "Hello there"}]
FIXED = {"seed": 3, "max_tokens": 12, "ignore_eos": True}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"presence_penalty": 0.5, "frequency_penalty": 1, "repetition_penalty": 1.3},
    {"logit_bias": {"40": 6, "41": -100}, "stop_token_ids": [40], "min_tokens": 3},
    {"allowed_token_ids": [2, 70, 71, 72], "skip_special_tokens": False},
    {"stop": ["e", " b"], "include_stop_str_in_output": True},
    {"n": 3, "ignore_eos": True},
]


def test_concurrent_replies_equal_the_reference_run(server, reference_llm):
    cases = [
        (f"prompt {seed} " * (seed + 1), sampling | {"seed": seed, "max_tokens": 40, "logprobs": 2})
        for seed, sampling in enumerate(SAMPLINGS * 2)
    ]

    def both_ways(case):
        body = {"prompt": case[0], "return_token_ids": True, "return_tokens_as_token_ids": True, **case[1]}
        whole, chunks = server.ask(**body)["choices"], server.stream(**body)
        assert [joined(chunks, index) for index in range(len(whole))] == whole
        return whole

    with ThreadPoolExecutor(len(cases)) as pool:
        answers = list(pool.map(both_ways, cases))

    for (prompt, sampling), choices in zip(cases, answers, strict=True):
        (expected,) = reference_llm.generate(prompt, SamplingParams(**sampling))
        for choice, output in zip(choices, expected.outputs, strict=True):
            assert choice["prompt_token_ids"] == expected.prompt_token_ids
            for name in ("index", "text", "token_ids", "finish_reason", "stop_reason"):
                assert choice[name] == getattr(output, name)
            assert choice["logprobs"]["top_logprobs"] == [
                {f"token_id:{token}": score.logprob for token, score in scores.items()} for scores in output.logprobs
            ]
            assert sum(choice["logprobs"]["token_logprobs"]) == output.cumulative_logprob
    assert server.http.get("/graphs").json()["runners"]["target"]["steps"]["full"] > 0


@pytest.mark.parametrize("alternatives", [0, 3])
def test_chat_logprobs(server, reference_llm, alternatives):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": alternatives, "return_token_ids": True, **FIXED}
    (expected,) = reference_llm.chat(HELLO, SamplingParams(logprobs=alternatives, **FIXED))
    (output,) = expected.outputs
    reply = server.ask(**body)
    (choice,) = reply["choices"]
    content = choice["logprobs"]["content"]

    assert reply["prompt_token_ids"] == expected.prompt_token_ids
    assert choice["token_ids"] == output.token_ids
    assert choice["message"] == {"role": "assistant", "content": output.text}
    for entry, token, scores in zip(content, output.token_ids, output.logprobs, strict=True):
        assert (entry["token"], entry["logprob"]) == (scores[token].decoded_token, scores[token].logprob)
        assert bytes(entry["bytes"]).decode(errors="replace") == entry["token"]
        likeliest = sorted((score.logprob for score in scores.values()), reverse=True)[:alternatives]
        assert [top["logprob"] for top in entry["top_logprobs"]] == likeliest

    opening, *chunks = server.stream(**body)
    assert opening["prompt_token_ids"] == expected.prompt_token_ids
    assert opening["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == content


def test_text_offsets_point_at_their_tokens(server):
    (choice,) = server.ask(prompt="a", logprobs=0, allowed_token_ids=[70, 71, 270, 271], **FIXED)["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert [choice["text"][start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)] == tokens


@pytest.mark.parametrize("prompts", [["one", "two words"], [[0, 9], [0, 8, 7]], ["one", [0, 9]]])
def test_several_prompts_are_numbered_prompt_by_prompt(server, prompts):
    together = server.ask(prompt=prompts, n=2, **FIXED)
    alone = [server.ask(prompt=prompt, n=2, **FIXED) for prompt in prompts]
    assert [choice["index"] for choice in together["choices"]] == [0, 1, 2, 3]
    assert [c["text"] for c in together["choices"]] == [c["text"] for reply in alone for c in reply["choices"]]
    assert together["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)


def test_usage_counts_a_prompt_once_and_its_cached_tokens(server):
    cold, warm = (server.ask(prompt=list(range(100, 140)), n=n, **FIXED)["usage"] for n in (1, 2))
    assert cold["prompt_tokens_details"] == {"cached_tokens": 0}
    assert warm == {
        "prompt_tokens": 40,
        "completion_tokens": 24,
        "total_tokens": 64,
        "prompt_tokens_details": {"cached_tokens": 32},
    }


@pytest.mark.parametrize("asked", [{"prompt": "a"}, {"messages": HELLO}])
def test_a_stream_finishes_each_choice_once_and_then_gives_usage(either_server, asked):
    *chunks, last = either_server.stream(n=3, stream_options={"include_usage": True}, **asked, **FIXED)
    finished = [choice["index"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]
    assert sorted(finished) == [0, 1, 2]
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 36)
    assert len({chunk["id"] for chunk in [*chunks, last]}) == 1
    assert all(chunk["choices"] and "usage" not in chunk for chunk in either_server.stream(n=3, **asked, **FIXED))


@pytest.mark.parametrize(
    "spelling",
    [
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]},
        {"max_tokens": None, "max_completion_tokens": 12},
        {"max_tokens": 3, "max_completion_tokens": 12},
        {"stop": None, "logit_bias": {}, "temperature": None, "stream": None, "stream_options": None, "audio": None},
        {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "echo": False, "best_of": 1},
        {"user": "someone", "metadata": {"a": "b"}, "store": True, "model": "alias"},
    ],
)
def test_other_spellings_give_the_plain_reply(either_server, spelling):
    plain = {"messages": HELLO, **FIXED}
    assert either_server.ask(**plain | spelling)["choices"] == either_server.ask(**plain)["choices"]


def test_prompt_options(server):
    def completion_prompt(text, **options):
        return server.ask(prompt=text, max_tokens=1, return_token_ids=True, **options)["choices"][0]["prompt_token_ids"]

    def chat_prompt(**options):
        messages = [{"role": "user", "content": "Hi"}]
        return server.ask(messages=messages, max_tokens=1, return_token_ids=True, **options)["prompt_token_ids"]

    assert completion_prompt("Hi") == [0, *completion_prompt("Hi", add_special_tokens=False)]
    assert chat_prompt(add_special_tokens=True) == [0, *chat_prompt()]
    assert chat_prompt() == completion_prompt("<|turn|>user\nHi<|eos|><|turn|>assistant\n")
    assert chat_prompt(add_generation_prompt=False) == completion_prompt("<|turn|>user\nHi<|eos|>")
    assert chat_prompt(add_generation_prompt=False, continue_final_message=True) == completion_prompt(
        "<|turn|>user\nHi"
    )
    assert chat_prompt(chat_template_kwargs={"bos_token": ""}) == chat_prompt()[1:]


def test_every_reply_has_the_fingerprint(server, agent):
    replies = [server.ask(prompt="a"), *server.stream(messages=HELLO, stream_options={"include_usage": True}, **FIXED)]
    (fingerprint,) = {reply["system_fingerprint"] for reply in replies}
    assert agent.ask(prompt="a")["system_fingerprint"] != fingerprint


def test_models_version_and_health(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("tiny", 32768), ("alias", 32768)]
    assert server.http.get("/version").json() == {"version": __version__}
    assert server.http.get("/health").status_code == 200


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client says so of /v1/completions.
def test_the_openai_client(server, reference_llm):
    text = reference_llm.chat(HELLO, SamplingParams(seed=3, max_tokens=12))[0].outputs[0].text
    continuation = reference_llm.generate("Once", SamplingParams(seed=3))[0].outputs[0].text
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=direct) as client:
        options = {"model": client.models.list().data[0].id, "seed": 3}
        chat = {"messages": HELLO, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2, **options}

        whole = client.chat.completions.create(**chat)
        type(whole).model_validate(whole.to_dict())  # The client itself takes any shape.
        assert whole.choices[0].message.content == text
        with client.chat.completions.stream(**chat) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text

        completion = client.completions.create(prompt="Once", logprobs=1, **options)
        type(completion).model_validate(completion.to_dict())
        assert completion.choices[0].text == continuation
        pieces = client.completions.create(prompt="Once", stream=True, **options)
        assert "".join(piece.choices[0].text for piece in pieces) == continuation

        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="other", prompt="Once")
        with pytest.raises(openai.BadRequestError) as refusal:
            client.completions.create(prompt="Once", top_p=7, **options)
        assert refusal.value.param == "top_p"


def test_defaults_come_from_the_checkpoint_and_the_context(tmp_path):
    model = write_tiny_llama(tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    with serving(model, "--max-model-len", 64) as server:
        default, null, greedy, free = (
            server.ask(model=str(model), messages=HELLO, ignore_eos=True, seed=1, **sampling)
            for sampling in ({}, {"top_k": None}, {"temperature": 0}, {"top_k": 0})
        )
        assert default["choices"] == null["choices"] == greedy["choices"] != free["choices"]
        assert default["usage"]["total_tokens"] == 64
        assert server.ask(prompt=[5], ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert server.ask(prompt=[5] * 60, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert server.ask(prompt=[5] * 60, ignore_eos=True, max_tokens=4)["usage"]["total_tokens"] == 64
        for name, ceiling in (("max_tokens", 5), ("max_completion_tokens", 10**6)):
            cut = server.ask(prompt=[5] * 60, ignore_eos=True, **{name: ceiling})
            assert (cut["usage"]["completion_tokens"], cut["choices"][0]["finish_reason"]) == (4, "length")


@pytest.mark.parametrize(("served", "local"), [("agent", "agent_reference"), ("server", "reference_llm")])
def test_tools_reach_a_template_that_prints_them_and_one_that_does_not(request, served, local):
    server, llm = map(request.getfixturevalue, (served, local))
    parameters = {"type": "object", "properties": {"zone": {"type": "string"}}}
    tools = [{"function": {"parameters": parameters, "strict": None, "name": "clock", "description": "The time."}}]
    (result,) = llm.chat(HELLO, SamplingParams(seed=1, max_tokens=8), tools=tools)
    reply = server.ask(messages=HELLO, tools=tools, return_token_ids=True, seed=1, max_tokens=8)
    assert "clock" in result.prompt and result.prompt_token_ids == reply["prompt_token_ids"]
    assert result.outputs[0].token_ids == reply["choices"][0]["token_ids"]
