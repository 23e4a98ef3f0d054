"""A tiktoken.model in place of tokenizer.json."""

from base64 import b64encode

import pytest

from surefoot.tokenizer.tokenizer import Tokenizer

# No merges lead to "xyz", and "oD", "34" and the last one lie across the places where text is split.
MERGED = ["bc", "ab", "abc", "aa", "xyz", " a", "oD", "34", "12", "'S", "T'S", "\n\n", "  ", "ä"]
RANKED = [*(bytes([byte]) for byte in range(256)), *(text.encode() for text in MERGED), "a中".encode()[:2]]
EOS, THINK = len(RANKED) + 1, len(RANKED) + 200


def write_ranks(folder, tokens=RANKED):
    lines = (f"{b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))


@pytest.fixture
def folder(tmp_path):
    write_ranks(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def settings(edit):
    listed = {EOS: {"content": "[EOS]", "special": True}, THINK: {"content": "<think>", "special": False}}
    classes = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    edit("tokenizer_config.json", auto_map=classes, added_tokens_decoder=listed, eos_token="[EOS]")


def test_text_is_split_and_merged_as_tiktoken_does_it(folder):
    tokenizer = Tokenizer.open(str(folder))
    for pieces in ("abc|d", "aa|a", "xyz", "x|y|z|z", "o|D|o", "12|3|4", "I|T'S", "a|\n\n|  | a", "ä|!"):
        ids = tokenizer.encode(pieces.replace("|", ""))
        assert "|".join(map(tokenizer.token_text, ids)) == pieces
    assert tokenizer.encode("a中") == list("a中".encode())


def test_special_tokens_follow_the_ranks(folder):
    tokenizer = Tokenizer.open(str(folder))
    ids = tokenizer.encode(f"<think>a[EOS]<|reserved_token_{EOS + 1}|>")
    assert ids == [THINK, ord("a"), EOS, EOS + 1] and tokenizer.eos_token_id == EOS
    assert tokenizer.decode(ids) == "<think>a"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("YQ== 0 0", "not a token and its rank"),
        ("YQ== 1", "do not count up"),
        ("Y?== 0", "base64"),
        ("YQ== 0\nYQ== 1", "two tokens are the same"),
        ("YQ== 0", "some bytes have no token"),
    ],
)
def test_a_damaged_file_is_refused(folder, refused, content, message):
    (folder / "tiktoken.model").write_text(content)
    with refused(f"tiktoken.model is not a valid tokenizer: .*{message}"):
        Tokenizer.open(str(folder))


def test_the_ranks_of_another_tokenizer_are_refused(folder, edit, refused):
    edit("tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_other.TikTokenTokenizer", None]})
    with refused("auto_map is .*how text is split.*--tokenizer"):
        Tokenizer.open(str(folder))
