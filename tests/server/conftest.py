import json

import pytest

from support.engines import FIXED_DRAFTS, LONG_MASK_WAITS, REFERENCE
from support.serving import MARKERS, serving
from support.tiny import CHAT_TEMPLATE, write_tiny_llama
from surefoot import LLM


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """With room for a reply that outlasts any test."""
    return write_tiny_llama(tmp_path_factory.mktemp("served"), max_position_embeddings=32768)


@pytest.fixture(scope="session")
def server(long_model):
    with serving(long_model, "--served-model-name", "tiny", "alias") as server:
        yield server


@pytest.fixture(scope="session")
def reference_llm(long_model):
    with LLM(long_model, **REFERENCE) as llm:
        yield llm


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """Its markers are of each kind: ordinary tokens, a special token, and `</tool_call>`, which is plain text."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("agent"), vocab_size=323, max_position_embeddings=32768)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {
        str(token): {"content": text, "special": text == "<tool_call>"} for text, token in MARKERS.items()
    }
    settings["chat_template"] = (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        + CHAT_TEMPLATE
        + "{% if enable_thinking is false %}<think></think>\n{% endif %}"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"max_new_tokens": 32}')
    return folder


@pytest.fixture(scope="session")
def agent(agent_model):
    """With overlap and both parsers. It drafts for itself, so a step gives several tokens."""
    drafter = json.dumps({"model": str(agent_model), "num_speculative_tokens": 3, **FIXED_DRAFTS})
    parsers = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    flags = ["--served-model-name", "tiny", "alias", "--speculative-config", drafter, *parsers]
    patient = f"from surefoot.engine import bitmasks\nvars(bitmasks).update({LONG_MASK_WAITS})"
    with serving(agent_model, *flags, core_prelude=patient) as server:
        yield server


@pytest.fixture(scope="session")
def agent_reference(agent_model):
    with LLM(agent_model, **REFERENCE) as llm:
        yield llm


@pytest.fixture(params=["server", "agent"])
def either_server(request):
    """Without a drafter, and with one."""
    return request.getfixturevalue(request.param)
