import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from support.tiny import write_tiny_llama
from surefoot.tokenizer.detokenizer import Detokenizer
from surefoot.tokenizer.tokenizer import Tokenizer

MARK = "\u2581"  # how SentencePiece spells a space
LLAMA_STEPS = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "stripping": [*LLAMA_STEPS, decoders.Strip(" ", 1, 0)],
    "not-stripping": LLAMA_STEPS,
    "metaspace": [decoders.Metaspace(), decoders.ByteFallback()],
}
quick = settings(derandomize=True, deadline=None, max_examples=60)


def write_sentencepiece(folder, steps):
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), MARK, "a", "b", f"{MARK}a", f"{MARK}b"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [(MARK, "a"), (MARK, "b")], byte_fallback=True))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """For each kind of vocabulary, our tokenizer and the library's."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("byte-level", *DECODERS)}
    write_tiny_llama(folders["byte-level"])
    for kind, steps in DECODERS.items():
        write_sentencepiece(folders[kind], steps)
    return {
        kind: (Tokenizer.open(str(folder)), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
        for kind, folder in folders.items()
    }


def stream(tokenizer, prompt, reply, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens)
    return [*map(detokenizer.push, reply), detokenizer.flush()]


@pytest.mark.parametrize("kind", ["byte-level", *DECODERS])
@quick
@given(words=st.lists(st.sampled_from([*"ab \né日🚀", "</s>", "<|eos|>"])), cut=st.integers(0, 12), skip=st.booleans())
def test_reply_continues_the_prompt_as_the_library_decodes_it(pairs, kind, words, cut, skip):
    ours, theirs = pairs[kind]
    ids = [0, *ours.encode("".join(words), add_special_tokens=False)]
    whole = theirs.decode(ids, skip)
    assert ours.decode(ids, skip) == whole
    prompt_text = ours.decode(ids[:cut], skip).removesuffix("\ufffd")
    assert prompt_text + "".join(stream(ours, ids[:cut], ids[cut:], skip)) == whole


@pytest.mark.parametrize("kind", ["byte-level", *DECODERS])
@quick
@given(ids=st.lists(st.integers(0, 330), max_size=40), skip=st.booleans())
def test_any_ids_stream_to_their_decoded_text(pairs, kind, ids, skip):
    ours, theirs = pairs[kind]
    assert "".join(stream(ours, [], ids, skip)) == ours.decode(ids, skip)
    if kind == "byte-level":  # with byte fallback, the library also blanks the valid characters beside an invalid byte
        assert ours.decode(ids, skip) == theirs.decode(ids, skip)


def test_a_character_is_released_when_it_is_complete(pairs):
    tokenizer, _ = pairs["byte-level"]
    ids = tokenizer.encode("日\ufffd", add_special_tokens=False)
    assert stream(tokenizer, [0], ids) == ["", "", "日", "", "", "\ufffd", ""]
    assert stream(tokenizer, [0], ids[:2]) == ["", "", "\ufffd"]


def test_space_after_a_prompt_is_kept(pairs):
    tokenizer, _ = pairs["stripping"]
    first, second = tokenizer.encode("a b")
    assert stream(tokenizer, [0, first, 1, 1, 1, 1], [second]) == [" b", ""]
    assert stream(tokenizer, [0], [second]) == ["b", ""]
    assert tokenizer.token_text(second) == " b"


@pytest.mark.parametrize("kind", ["byte-level", "stripping"])
def test_invalid_bytes_do_not_pile_up(pairs, kind):
    tokenizer, _ = pairs[kind]
    stray = tokenizer.encode("é")[-1]
    assert tokenizer.token_bytes(stray) == b"\xa9"
    assert stream(tokenizer, [0], [stray] * 5000) == ["\ufffd"] * 5000 + [""]
