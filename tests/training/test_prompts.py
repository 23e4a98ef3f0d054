import json

import pytest

from support.fixed_model import edit_json, write_fixed_model
from support.tiny import write_tiny_llama
from surefoot.bulk.prompt_file import PromptFile
from surefoot.errors import ConfigError
from surefoot.tokenizer.tokenizer import Tokenizer
from surefoot.training import writing
from surefoot.training.invention import whole_sentences
from surefoot.training.prompts import read_prompts
from surefoot.training.replies import ReplyStore

TEXTS = ['"Café" means what?', "A line\u2028separator", "{x} is a set"]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.open(str(tiny))


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(content, name="prompts.txt", tokenizer=tokenizer):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        prompts = read_prompts(PromptFile(tmp_path / name, 1 << 20), tokenizer, 512)
        return [tokenizer.decode(prompt) for prompt in prompts.token_ids]

    return read


def chats(*texts):
    return [f"user\n{text}assistant\n" for text in texts]


def test_each_distinct_prompt_becomes_a_chat(read):
    conversation = [{"role": "user", "content": TEXTS[2]}, {"role": "assistant", "content": "dropped"}]
    records = [{"prompt": TEXTS[0], "id": 7}, TEXTS[1], TEXTS[0], {"messages": conversation}]
    assert read("\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in records), "prompts.jsonl") == chats(
        *TEXTS
    )


def test_the_fields_of_a_chat_are_applied(read, tiny):
    template = "{% for each in documents or [] %}{{ each.text }}{% endfor %}{{ messages[-1].content }};"
    begun = [{"role": "assistant", "content": "b"}]
    records = [{"prompt": "a", "documents": [{"text": "c"}]}, {"messages": begun, "continue_final_message": True}]
    own = Tokenizer.open(str(tiny), chat_template=template)
    assert read("\n".join(map(json.dumps, records)), tokenizer=own) == ["ca;", "b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [{"content": "hi"}]}', "must be an object with a role"),
        (b'"\\ud800"', "lone surrogate"),
        (b'"' + b"z" * 300 + b'"', "the limit is 256"),
    ],
)
def test_a_bad_line_is_reported_by_number(read, line, message):
    with pytest.raises(ConfigError, match=f"prompts.jsonl, line 3: .*{message}"):
        read(b'"fine"\r\n\r\n' + line + b'\r\n"also fine"', "prompts.jsonl")


@pytest.mark.parametrize("content", ["", "\n\n", "same\nsame\n"])
def test_too_few_prompts_are_refused(read, content):
    with pytest.raises(ConfigError, match="at least 2 distinct prompts"):
        read(content)


def test_a_model_without_a_chat_template_continues_text_and_refuses_messages(read, tmp_path):
    model = write_tiny_llama(tmp_path / "base")
    (model / "tokenizer_config.json").write_text("{}")
    plain = Tokenizer.open(str(model))
    assert read("one\ntwo", tokenizer=plain) == ["one", "two"]
    with pytest.raises(ConfigError, match="line 1: The field messages needs a chat template"):
        read('{"messages": [{"role": "user", "content": "hi"}]}', tokenizer=plain)


def test_an_invented_prompt_loses_its_unfinished_sentence():
    assert whole_sentences("Explain os.path to me. Then sh") == "Explain os.path to me."
    assert whole_sentences("Explain os.path to\n") == "Explain os.path to"


def test_a_checkpoint_that_is_greedy_by_default_still_invents_unlike_prompts(train, tmp_path, monkeypatch):
    model = write_fixed_model(tmp_path / "model")
    edit_json(model / "generation_config.json", do_sample=False, stop_strings=["e"])
    monkeypatch.setattr(writing, "pick_opening", lambda _: "what")
    assert train(tmp_path / "out", seconds=3, model=model, prompts_file=None, anchors=1).steps
    replies = ReplyStore(tmp_path / "out/training/replies").replies
    assert len({tuple(reply.token_ids[: reply.prompt_length].tolist()) for reply in replies}) > len(replies) / 2
    assert all(len(reply.anchors) for reply in replies)
