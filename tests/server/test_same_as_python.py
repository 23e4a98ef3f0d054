"""`LLM.chat` and the server make the same prompt and reply of a conversation with tools."""

import pytest

from surefoot import SamplingParams

MESSAGES = [{"role": "user", "content": "What time is it?"}]
PARAMETERS = {"type": "object", "properties": {"zone": {"type": "string"}}}
TOOLS = [{"function": {"parameters": PARAMETERS, "strict": None, "name": "clock", "description": "The time."}}]


@pytest.mark.parametrize(("served", "local"), [("agent", "agent_reference"), ("server", "reference_llm")])
def test_tools_reach_a_template_that_prints_them_and_one_that_does_not(request, served, local):
    server, llm, sampling = (
        request.getfixturevalue(served),
        request.getfixturevalue(local),
        {"seed": 1, "max_tokens": 8},
    )
    (result,) = llm.chat(MESSAGES, SamplingParams(**sampling), tools=TOOLS)
    reply = server.ask(messages=MESSAGES, tools=TOOLS, return_token_ids=True, **sampling)
    assert "clock" in result.prompt and result.prompt_token_ids == reply["prompt_token_ids"]
    assert result.outputs[0].token_ids == reply["choices"][0]["token_ids"]
