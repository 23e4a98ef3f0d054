import json

from support.serving import serving
from support.tiny import write_tiny_llama

HELLO = [{"role": "user", "content": "Hello"}]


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
