import json
from unittest.mock import patch

import pytest
import tokenizers
from transformers import AutoTokenizer

from support.chats import encode_chat
from support.tiny import EOS, SMOLLM, TURN
from surefoot.errors import RequestError
from surefoot.models.registry import ARCHITECTURES, load_family
from surefoot.tokenizer.tokenizer import Tokenizer

TEXTS = [
    "",
    "Hello, world!",
    "  two spaces , a tab\tand\r\na line . ",
    "naïve café 日本語 🧑‍🚀 \x00\x7f\xa0\xad\ufffd",
    f"<|im_start|>user\n12345<|im_end|>{TURN}x{EOS}",
]


def assert_agrees_with_transformers(model):
    ours, theirs = Tokenizer.open(str(model)), AutoTokenizer.from_pretrained(model)
    assert ours.eos_token_id == theirs.eos_token_id
    assert ours.vocabulary() == theirs.get_vocab()
    for text in TEXTS:
        for special in (True, False):
            ids = ours.encode(text, add_special_tokens=special)
            assert ids == theirs.encode(text, add_special_tokens=special)
            for skip in (True, False):
                assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
    return ours, theirs


def test_tiny_tokenizer_agrees_with_transformers(folder):
    ours, _ = assert_agrees_with_transformers(folder)
    assert ours.max_token_chars == len(TURN)


def test_real_tokenizer_agrees_with_transformers():
    ours, theirs = assert_agrees_with_transformers(SMOLLM)
    ids = range(len(theirs))
    assert [ours.token_text(i) for i in ids] == theirs.backend_tokenizer.decode_batch([[i] for i in ids], False)
    messages = [{"role": "user", "content": TEXTS[3]}]
    assert encode_chat(ours, messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_tokens_listed_only_in_the_settings(folder, edit):
    listed = {"320": {"content": "<|im_start|>", "special": True}, "321": {"content": "<|im_end|>", "special": False}}
    edit("tokenizer_config.json", added_tokens_decoder=listed)
    ours, _ = assert_agrees_with_transformers(folder)
    assert ours.encode("<|im_end|><|im_start|>") == [0, 321, 320]


def test_ordinary_token_with_a_role(folder, edit):
    edit("tokenizer_config.json", eos_token="el")
    ours, _ = assert_agrees_with_transformers(folder)
    assert ours.decode([ours.eos_token_id]) == ""


@pytest.mark.parametrize(
    ("settings", "token_map", "expected"),
    [
        ({"eos_token": {"__type": "AddedToken", "content": TURN}}, {}, 2),
        ({"eos_token": ...}, {"eos_token": TURN}, 2),
        ({}, {"eos_token": {"content": TURN}}, 2),
        ({"added_tokens_decoder": {}}, {"eos_token": TURN}, 1),
        ({"eos_token": None}, {}, None),
    ],
)
def test_end_of_sequence_token(folder, edit, settings, token_map, expected):
    edit("tokenizer_config.json", **settings)
    edit("special_tokens_map.json", **token_map)
    assert Tokenizer.open(str(folder)).eos_token_id == AutoTokenizer.from_pretrained(folder).eos_token_id == expected


def test_training_settings_are_switched_off(folder):
    expected = Tokenizer.open(str(folder)).encode(TEXTS[2])
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=100)
    backend.model.dropout = 1.0
    backend.save(str(folder / "tokenizer.json"))
    assert Tokenizer.open(str(folder)).encode(TEXTS[2]) == expected


def test_bytes_of_part_of_a_character(folder):
    tokenizer = Tokenizer.open(str(folder))
    ids = tokenizer.encode("é", add_special_tokens=False)
    assert [tokenizer.token_bytes(i) for i in ids] == [b"\xc3", b"\xa9"]
    assert tokenizer.token_text(ids[0]) == "\ufffd"
    assert tokenizer.token_text(1) == EOS


def test_ids_past_the_vocabulary_give_no_text(folder):
    tokenizer = Tokenizer.open(str(folder))
    assert tokenizer.decode([320, *tokenizer.encode("hi"), 2**40, -1]) == "hi"
    assert (tokenizer.token_bytes(320), tokenizer.token_text(320)) == (b"", "")


def test_lone_surrogate(folder):
    with pytest.raises(RequestError, match=r"U\+D83D") as caught:
        Tokenizer.open(str(folder)).encode("a\ud83d")
    assert caught.value.param == "prompt"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(folder, encoding):
    messages = [{"role": "user", "content": TEXTS[3]}]
    expected = encode_chat(Tokenizer.open(str(folder)), messages)
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    (folder / "chat_template.jinja").write_text(template + "\n")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text("utf-8"), encoding, newline="\r\n")
    assert encode_chat(Tokenizer.open(str(folder)), messages) == expected


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("tokenizer.json", {"model": ...}, "not a valid tokenizer"),
        ("tokenizer.json", {"decoder": None}, "has no decoder"),
        ("tokenizer.json", {"decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True}}, "WordPiece step"),
        ("tokenizer_config.json", {"eos_token": "</s>"}, "'</s>', is not in its tokenizer.json"),
        ("tokenizer_config.json", {"eos_token": 1}, "eos_token is 1"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens is true"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"400": {"content": "<x>"}}}, "cannot give it that id"),
    ],
)
def test_refusals(folder, edit, refused, file, fields, message):
    edit(file, **fields)
    with refused(message):
        Tokenizer.open(str(folder))


def test_missing_tokenizer(folder, refused):
    (folder / "tokenizer.json").unlink()
    with refused("has no tokenizer.json.*--tokenizer"):
        Tokenizer.open(str(folder))


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("tokenizer_config.json", {"additional_special_tokens": ["<|im_end|>", "el"], "sep_token": "<|im_start|>"}),
        ("tokenizer_config.json", {"extra_special_tokens": {"turn_token": "<|im_start|>"}}),
        ("special_tokens_map.json", {"extra_special_tokens": ["<|im_end|>"]}),
        ("added_tokens.json", {"<|im_end|>": 321, "<|im_start|>": 320}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"2": {"content": TURN, "special": True, "lstrip": True}}}),
        ("tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "unk_token": EOS}),
        ("tokenizer_config.json", {"add_prefix_space": True, "add_bos_token": False, "add_eos_token": True}),
        ("tokenizer_config.json", {"clean_up_tokenization_spaces": True, "fix_mistral_regex": True}),
    ],
)
def test_settings_act_as_in_transformers(folder, edit, file, fields):
    edit(file, **fields)
    ours, theirs = assert_agrees_with_transformers(folder)
    assert ours.encode(f"a {TURN} b") == theirs.encode(f"a {TURN} b")


@pytest.fixture
def sentencepiece(folder, edit):
    """tokenizer.json is as in Llama 2's releases, which put a space after every special token."""
    entries = ["<unk>", "<s>", "</s>", "\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    entries += [f"\u2581<{name}>" for name in ("PRE", "MID", "SUF", "EOT")]
    vocabulary = {entry: index for index, entry in enumerate(entries)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    steps = [tokenizers.normalizers.Prepend("\u2581"), tokenizers.normalizers.Replace(" ", "\u2581")]
    backend.normalizer, backend.decoder = tokenizers.normalizers.Sequence(steps), tokenizers.decoders.ByteFallback()
    backend.add_special_tokens(entries[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": None}
    edit("tokenizer_config.json", tokenizer_class="LlamaTokenizer", fill_token=None, **named)
    return folder


@pytest.mark.parametrize(
    ("settings", "config", "spaces"),
    [
        ({}, {}, 1),
        ({"legacy": True}, {}, 2),
        ({"legacy": False}, {}, 1),
        ({"add_prefix_space": False}, {}, 1),
        ({"tokenizer_class": ...}, {}, 3),
        ({"tokenizer_class": ...}, {"tokenizer_class": "LlamaTokenizer"}, 1),
        ({"tokenizer_class": "CodeLlamaTokenizer", "legacy": True}, {}, 1),
        ({"legacy": False}, {"model_type": "mistral"}, 3),
        ({"legacy": False}, {"model_type": "granite"}, 3),
    ],
)
def test_where_sentencepiece_puts_its_space(sentencepiece, edit, settings, config, spaces):
    edit("tokenizer_config.json", **settings)
    edit("config.json", **config)
    ours, theirs = assert_agrees_with_transformers(sentencepiece)
    for text in (" a</s>a", "a<s> a a", "a\u2581<PRE>a"):
        assert ours.encode(text) == theirs.encode(text)
    assert "".join(map(ours.vocabulary_entry, ours.encode(" a</s>a"))).count("\u2581") == spaces


def differing_model_types(folder):
    """Those of the families with which the folder's tokenizer gives other ids than in transformers."""

    def differs(model_type):
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        ours, theirs = Tokenizer.open(str(folder)), AutoTokenizer.from_pretrained(folder)
        return any(ours.encode(text) != theirs.encode(text) for text in ("a", " a</s>a"))

    model_types = {each for name in ARCHITECTURES for each in load_family(name).model_types}
    with_qwens_steps = {"qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"}  # transformers forces them.
    return sorted(filter(differs, model_types - with_qwens_steps))


def test_llamas_class_counts_for_the_families_that_it_does_in_transformers(sentencepiece):
    assert differing_model_types(sentencepiece) == []


def test_so_does_a_byte_level_class(folder, edit):
    edit("tokenizer_config.json", tokenizer_class="GPT2Tokenizer", add_prefix_space=True, unk_token=EOS)
    assert differing_model_types(folder) == []


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("CodeLlamaTokenizer", {}),
        ("LlamaTokenizer", {"model_type": "phi3"}),
        (..., {"tokenizer_class": "LlamaTokenizer"}),
    ],
)
def test_the_class_that_is_picked_is_no_part_of_the_digest(sentencepiece, edit, kind, config):
    """Release 0.3 picked none, and its runs must resume."""
    edit("tokenizer_config.json", tokenizer_class=kind)
    edit("config.json", **config)
    picked = Tokenizer.open(str(sentencepiece))
    with patch("surefoot.tokenizer.tokenizer.resolve_class", lambda backend, settings, files: settings):
        stated = Tokenizer.open(str(sentencepiece))
    assert picked.encode(" a</s>a") != stated.encode(" a</s>a")
    assert picked.digests == stated.digests


def test_a_tokenizer_that_asks_for_a_fix_which_it_lacks(folder, edit, refused):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["[INST]"])
    backend.save(str(folder / "tokenizer.json"))
    edit("tokenizer_config.json", fix_mistral_regex=True)
    with refused("fix_mistral_regex is true, and tokenizer.json lacks the fix"):
        Tokenizer.open(str(folder))
