import pytest

from support.serving import serving

TEXT = "a cat, é😀<|eos|>"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": False}


def post(server, route, **body):
    return server.http.post(route, json=body).json()


@pytest.mark.parametrize("body", [{"prompt": TEXT}, {"prompt": TEXT, "add_special_tokens": False}, CHAT])
def test_tokenize_gives_the_ids_that_the_model_would_get(server, body):
    reply = server.ask(**body, max_tokens=1, return_token_ids=True)
    ids = reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]
    expected = {"count": len(ids), "max_model_len": 32768, "tokens": ids, "token_strs": None}
    assert post(server, "/tokenize", model="alias", **body) == expected


def test_detokenize_undoes_it(server):
    tokenized = post(server, "/tokenize", prompt=TEXT, return_token_strs=True)
    assert tokenized["token_strs"][:4] == ["<|bos|>", "a", "Ġc", "at"]
    assert post(server, "/detokenize", tokens=tokenized["tokens"]) == {"prompt": f"<|bos|>{TEXT}"}


def test_a_text_past_the_context_is_counted(server):
    assert post(server, "/tokenize", prompt="q " * 2**19)["count"] > 2**19


@pytest.mark.parametrize(
    ("route", "body", "param", "status"),
    [
        ("/tokenize", {}, "prompt", 400),
        ("/tokenize", {"prompt": [1]}, "prompt", 400),
        ("/tokenize", {"prompt": "q" * (2**20 + 1)}, "prompt", 400),
        ("/tokenize", CHAT | {"chat_template": "{{ 1 }}"}, "chat_template", 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model", 404),
        ("/detokenize", {"tokens": [1, -1]}, "tokens.1", 400),
        ("/detokenize", {"tokens": [320]}, "tokens", 400),
    ],
)
def test_refusals(server, route, body, param, status):
    error = post(server, route, **body)["error"]
    assert (error["param"], error["code"]) == (param, status)


def test_without_a_tokenizer_the_routes_that_need_one_say_so(tiny):
    with serving(tiny, "--enforce-eager", "--skip-tokenizer-init", "--enable-tokenizer-info-endpoint") as server:
        ids = {"token_ids": [5], "sampling_params": {"max_tokens": 2, "ignore_eos": True}}
        assert len(post(server, "/inference/v1/generate", **ids)["choices"][0]["token_ids"]) == 2
        for route, body, param in (
            ("/detokenize", {"tokens": [68]}, "tokens"),
            ("/tokenize", {"prompt": "a"}, "prompt"),
            ("/tokenize", CHAT, "messages"),
            ("/inference/v1/generate", ids | {"output_mode": "text"}, "output_mode"),
        ):
            error = post(server, route, **body)["error"]
            assert (error["code"], error["param"]) == (400, param)
            assert "needs a tokenizer" in error["message"]
        assert "without --skip-tokenizer-init" in server.http.get("/tokenizer_info").json()["error"]["message"]
