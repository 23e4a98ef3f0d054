"""`echo`, prompt logprobs, and the other fields that act on a prompt."""

import pytest

from support.engines import random_ids
from surefoot import SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}


def on_the_wire(prompt_logprobs):
    return [scores and {str(token): vars(score) for token, score in scores.items()} for scores in prompt_logprobs]


def test_echo_scores_every_prompt_token_but_the_first_cached_or_not(agent, agent_reference):
    prompts = [random_ids(140) + random_ids(10, seed) for seed in (1, 2)]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "return_tokens_as_token_ids": True, **GREEDY}
    cold = agent.ask(**body)["choices"]
    assert agent.ask(prompt=prompts[0])["usage"]["prompt_tokens_details"]["cached_tokens"] == 144
    assert agent.ask(**body)["choices"] == cold

    expected = agent_reference.generate(prompts, SamplingParams(prompt_logprobs=1, logprobs=1, **GREEDY))
    for choice, result in zip(cold, expected, strict=True):
        ids = result.prompt_token_ids + result.outputs[0].token_ids
        scored = result.prompt_logprobs + result.outputs[0].logprobs
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in ids]
        assert choice["logprobs"]["token_logprobs"] == [
            scores and scores[token].logprob for token, scores in zip(ids, scored, strict=True)
        ]
        assert choice["logprobs"]["top_logprobs"] == [
            scores and {f"token_id:{token}": score.logprob for token, score in scores.items()} for scores in scored
        ]
        assert [index for index, score in enumerate(choice["logprobs"]["token_logprobs"]) if score is None] == [0]


def test_echo_with_no_reply(either_server):
    body = {"prompt": "a cat", "echo": True, "logprobs": 0, "max_tokens": 0, "add_special_tokens": False}
    reply = either_server.ask(**body)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("a cat", "length", 0)
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (["a", " c", "at"], [0, 1, 3])
    assert [chunk["choices"] for chunk in either_server.stream(**body)] == [[choice]]


@pytest.mark.parametrize(("prompt", "text"), [("a cat", "a cat"), ([0, 68], "<|bos|>a")])
def test_echo_puts_the_prompt_first_and_only_once(server, prompt, text):
    body = {"prompt": prompt, **GREEDY}
    expected = text + server.ask(**body)["choices"][0]["text"]
    assert server.ask(echo=True, **body)["choices"][0]["text"] == expected
    assert "".join(chunk["choices"][0]["text"] for chunk in server.stream(echo=True, **body)) == expected


def test_a_chat_echoes_the_message_that_it_continues(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    body = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False, **GREEDY}
    expected = "Well," + server.ask(**body)["choices"][0]["message"]["content"]
    assert server.ask(echo=True, **body)["choices"][0]["message"]["content"] == expected
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(echo=True, **body)]
    assert "".join(delta.get("content", "") for delta in deltas) == expected


def test_prompt_logprobs(server, reference_llm):
    params = SamplingParams(prompt_logprobs=2, max_tokens=1)
    expected = on_the_wire(reference_llm.generate("a cat sat", params)[0].prompt_logprobs)
    for more in ({}, {"echo": True, "logprobs": 5}):
        choices = server.ask(prompt="a cat sat", prompt_logprobs=2, n=2, max_tokens=1, **more)["choices"]
        assert [choice["prompt_logprobs"] for choice in choices] == [expected] * 2
    chat = server.ask(messages=HELLO, prompt_logprobs=2, max_tokens=1)
    assert chat["prompt_logprobs"] == on_the_wire(reference_llm.chat(HELLO, params)[0].prompt_logprobs)


def test_only_requests_with_one_salt_share_a_prefix(server):
    usages = [
        server.ask(prompt=random_ids(41), cache_salt=salt, max_tokens=1)["usage"] for salt in ("a", "b", None, "a")
    ]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 0, 32]


def test_bad_words_never_appear(server):
    body = {"prompt": "a", "allowed_token_ids": [68, 69], "max_tokens": 40, "seed": 1}
    assert "aa" in server.ask(**body)["choices"][0]["text"]
    assert "aa" not in server.ask(bad_words=["aa"], **body)["choices"][0]["text"]
