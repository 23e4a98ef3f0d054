"""A stream adds up to the whole reply, whatever the stop strings and however characters are split between tokens."""

from hypothesis import given, settings
from hypothesis import strategies as st

from support.serving import joined
from surefoot import SamplingParams, StructuredOutputsParams

LETTERS = "abé€😀"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    stop=st.lists(st.text(LETTERS + "\ufffd", min_size=1, max_size=4), max_size=3),
    include_stop_str_in_output=st.booleans(),
    max_tokens=st.integers(1, 30),
    valid_text=st.booleans(),
)
def test_streamed_and_whole_replies_agree(agent, agent_reference, valid_text, **sampling):
    if valid_text:
        asked = {"structured_outputs": {"regex": f"[{LETTERS}]{{30}}"}}
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**asked["structured_outputs"]), **sampling)
    else:  # The letters' bytes, in any order.
        asked = {"allowed_token_ids": agent.http.post("/tokenize", json={"prompt": LETTERS}).json()["tokens"][1:]}
        params = SamplingParams(**asked, **sampling)
    body = {"prompt": "a", "logprobs": 0, "return_token_ids": True, **asked, **sampling}
    (whole,) = agent.ask(**body)["choices"]
    assert joined(agent.stream(**body)) == whole
    (expected,) = agent_reference.generate("a", params)[0].outputs
    for name in ("text", "token_ids", "finish_reason", "stop_reason"):
        assert whole[name] == getattr(expected, name)


def test_a_step_of_the_drafter_is_one_chunk_with_the_usage_so_far(agent):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [5, 6], "n": 2, "max_tokens": 9, "ignore_eos": True, "return_token_ids": True}
    *chunks, last = agent.stream(stream_options=options, **body)
    for index in range(2):
        usages = [chunk["usage"] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert usages == [
            {"prompt_tokens": 2, "completion_tokens": done, "total_tokens": 2 + done} for done in (1, 5, 9)
        ]
    assert last["usage"]["total_tokens"] == 20
