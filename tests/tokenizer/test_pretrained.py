"""`LLM.get_tokenizer()` against transformers' tokenizer of the same files."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from support.tiny import CHAT_TEMPLATE, SMOLLM, write_tokenizer
from surefoot import RequestError
from surefoot.tokenizer.pretrained import PreTrainedTokenizer
from surefoot.tokenizer.tokenizer import Tokenizer

TEXTS = ["A cat sat , on it .", " naïve 😀\n<|eos|><|im_end|>", ""]
CHAT = [{"role": "developer", "content": "Be <|eos|> brief."}, {"role": "user", "content": "Hi ", "name": None}]
CALL = {"type": "function", "function": {"name": "clock", "arguments": {"zone": "é"}}}
EVERYTHING = "{{ messages | tojson }}{{ tools | tojson }}{{ documents | tojson }}{{ mood }}{{ pad_token }}"


@pytest.fixture(scope="module", params=["tiny", "named templates", SMOLLM])
def pair(request, tmp_path_factory):
    if (source := request.param) != SMOLLM:
        write_tokenizer(source := tmp_path_factory.mktemp("tokenizer"))
    if request.param == "named templates":
        settings = json.loads((source / "tokenizer_config.json").read_text())
        named = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": EVERYTHING}]
        settings |= {"chat_template": named, "padding_side": "left", "truncation_side": "left", "model_max_length": 9}
        settings["extra_special_tokens"] = ["<|turn|>", "<new>"]
        (source / "tokenizer_config.json").write_text(json.dumps(settings))
    return PreTrainedTokenizer(Tokenizer.open(str(source))), AutoTokenizer.from_pretrained(str(source))


def plain(value):
    if hasattr(value, "keys"):
        return {name: plain(value[name]) for name in value}
    return (type(value), value.tolist()) if hasattr(value, "tolist") else value


ATTRIBUTES = """name_or_path vocab_size model_max_length padding_side truncation_side chat_template special_tokens_map
all_special_tokens all_special_ids bos_token bos_token_id eos_token eos_token_id pad_token_id unk_token unk_token_id"""
USES = [
    lambda t: [getattr(t, name) for name in ATTRIBUTES.split()],
    lambda t: (len(t), t.get_vocab(), t.get_added_vocab()),
    lambda t: [(t.encode(text), t.encode(text, add_special_tokens=False), t.tokenize(text)) for text in TEXTS],
    lambda t: t.encode(TEXTS[0], truncation=True, max_length=4, return_tensors="pt"),
    lambda t: t(TEXTS[0]),
    lambda t: t(TEXTS, return_attention_mask=False, add_special_tokens=False).input_ids,
    lambda t: t(TEXTS, padding=True, return_tensors="np"),
    lambda t: t(TEXTS, padding="max_length", truncation=True, max_length=5, return_tensors="pt"),
    lambda t: t(TEXTS, truncation=True),
    lambda t: t(TEXTS, max_length=3),
    lambda t: [
        t.decode(t.encode(text)[:end], skip_special_tokens=skip)
        for text in TEXTS
        for end in (9, 99)
        for skip in (True, False)
    ],
    lambda t: (
        t.decode(t.eos_token_id),
        t.decode(np.int64(70)),
        t.decode(torch.tensor([1, 70])),
        t.decode([[70], [1]]),
    ),
    lambda t: (t.batch_decode(torch.tensor([[1, 70], [80, 90]]), skip_special_tokens=True), t.batch_decode([70, 80])),
    lambda t: (t.convert_tokens_to_ids("a"), t.convert_tokens_to_ids(["b", "no such token", t.eos_token])),
    lambda t: (t.convert_ids_to_tokens(70), t.convert_ids_to_tokens([1, 70], skip_special_tokens=True)),
    lambda t: t.convert_tokens_to_string(t.tokenize(TEXTS[1])),
    lambda t: t.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True),
    lambda t: t.apply_chat_template(CHAT),
    lambda t: t.apply_chat_template([CHAT, CHAT[1:]], return_dict=False),
    lambda t: t.apply_chat_template([CHAT, CHAT[1:]], padding=True, return_tensors="pt"),
    lambda t: t.apply_chat_template(CHAT, tokenize=False, continue_final_message=True, chat_template=None),
    lambda t: t.apply_chat_template(CHAT, tools=[CALL], tokenize=False, enable_thinking=None),
    lambda t: t.apply_chat_template(
        [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [CALL]}],
        *([CALL], [{"text": "b"}], EVERYTHING),
        tokenize=False,
        mood="calm",
    ),
    lambda t: t.apply_chat_template([{"role": "assistant", "tool_calls": [CALL]}], None, None, EVERYTHING),
]


@pytest.mark.parametrize("use", range(len(USES)))
def test_it_acts_as_transformers_does(pair, use):
    ours, theirs = pair
    assert plain(USES[use](ours)) == plain(USES[use](theirs))


def test_a_pad_token_and_a_template_can_be_set_and_the_engine_keeps_its_own(tiny):
    own = Tokenizer.open(str(tiny))
    tokenizer = PreTrainedTokenizer(own)
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, "{{ pad_token }}"
    assert tokenizer(["a", ""], padding=True).input_ids[1] == [0, 1]
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "<|eos|>"
    assert own.read_chat(CHAT).text.startswith("<|bos|><|turn|>") and PreTrainedTokenizer(own).pad_token_id == 3


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda t: t([1, 2]), "a string or a list of strings"),
        (lambda t: t("a", return_tensors="tf"), "pt"),
        (lambda t: t.apply_chat_template([]), "is empty"),
        (lambda t: t.apply_chat_template(CHAT, tools=[print]), "list of dicts"),
        (lambda t: t.apply_chat_template(CHAT, return_assistant_tokens_mask=True), "not supported"),
    ],
)
def test_what_it_lacks_is_refused(tiny, use, cause):
    with pytest.raises(RequestError, match=cause):
        use(PreTrainedTokenizer(Tokenizer.open(str(tiny))))
