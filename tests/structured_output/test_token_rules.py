"""Bad words, rules that leave no token, and the rules of generation_config.json."""

import json
import math
from itertools import pairwise, product

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer as Backend
from transformers import AutoModelForCausalLM

from support.engines import FIXED_DRAFTS, engine_for, hold_device_for_two_steps, params, play, random_ids, reference
from support.tiny import write_tiny_llama
from surefoot import LLM, ConfigError, EngineError, RequestError, SamplingParams, StructuredOutputsParams
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.structured_output.bad_words import BadWords, TokenIndex
from surefoot.tokenizer.token_bytes import BYTE_OF_CHARACTER
from surefoot.tokenizer.tokenizer import Tokenizer

EOS, TURN = 1, 2
CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
PROMPT = random_ids(9)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, max_model_len=64, enforce_eager=True) as llm:
        yield llm


def entry(piece):
    return "".join(CHARACTER_OF_BYTE[byte] for byte in (piece.encode() if isinstance(piece, str) else piece))


@pytest.fixture(scope="module")
def ids(tiny):
    tokenizer = Tokenizer.open(str(tiny))
    return lambda *pieces: [tokenizer.token_id(entry(piece)) for piece in pieces]


def passes(tiny, folder, word, spellings):
    """Whether each list of pieces may be sampled, with a vocabulary that has them all."""
    content = json.loads((tiny / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    for pieces in spellings:
        for piece in pieces:
            vocabulary.setdefault(entry(piece), len(vocabulary))
    Backend.from_str(json.dumps(content)).save(str(folder / "tokenizer.json"))
    words = BadWords([word], TokenIndex(Tokenizer.open(str(folder)), len(vocabulary)), skip_special_tokens=True)

    def allows(pieces):
        begun = ()
        for token in (vocabulary[entry(piece)] for piece in pieces):
            if token in words.whole_tokens or not words.mask(begun)[token // 32] >> token % 32 & 1:
                return False
            begun = words.follow(begun, token)
        return True

    return [allows(pieces) for pieces in spellings]


@pytest.mark.parametrize("word", ["cat", "a b", "ééx", "北京"])
def test_every_way_to_cut_a_bad_word_is_banned_at_its_last_token_only(tiny, tmp_path, word):
    text, spellings = f' "{word},'.encode(), []
    for cuts in product((False, True), repeat=len(text) - 1):
        edges = [0, *(place for place, cut in enumerate(cuts, 1) if cut), len(text)]
        pieces = [text[start:end] for start, end in pairwise(edges)]
        spellings += [pieces[:count] for count in range(1, len(pieces) + 1)]
    assert passes(tiny, tmp_path, word, spellings) == [word.encode() not in b"".join(each) for each in spellings]


@pytest.mark.parametrize(
    ("word", "banned", "allowed"),
    [
        ("cat", [" cat|s", " c|ats", "con|cat"], [" category", " cats", " public|ation", "scat", "Cat", "cat9"]),
        ("кот", [" кот", "к|от"], [" который", "скот"]),
        ("北京", ["在北京", "北京市"], ["北|方"]),
        ("!", ["a!b"], ["a"]),
    ],
)
def test_a_token_may_show_a_word_to_be_part_of_a_longer_one(tiny, tmp_path, word, banned, allowed):
    spellings = [each.split("|") for each in banned + allowed]
    assert passes(tiny, tmp_path, word, spellings) == [False] * len(banned) + [True] * len(allowed)


def test_a_marker_is_banned_only_by_its_whole_text_and_hides_no_word(llm, ids):
    (turn,) = llm.generate("a", params(bad_words=["turn", "<"], allowed_token_ids=[TURN], max_tokens=1))
    assert turn.outputs[0].token_ids == [TURN]
    with pytest.raises(RequestError, match="No token can begin"):
        llm.generate("a", params(bad_words=["<|turn|>"], allowed_token_ids=[TURN]))
    hiding = params(bad_words=["xyy"], allowed_token_ids=[TURN, *ids("x", "y")], temperature=9, max_tokens=60)
    text = llm.generate("a", hiding)[0].outputs[0].text
    assert "xy" in text and "xyy" not in text


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_no_bad_word_is_written_under_overlap_and_drafts(tiny, ids, drafter):
    letters = ids("a", "b", "c", " ", "ab", "ac", " b", " c")
    options = {"logit_bias": dict.fromkeys(letters, 100), "temperature": 5, "max_tokens": 80}
    words = ["ab c", " cc", "bac"]
    free, banning = ([(PROMPT, params(seed=n, bad_words=each, **options)) for n in range(4)] for each in (None, words))
    pattern = StructuredOutputsParams(regex="[abc ]{60}")
    banning.append((PROMPT, params(bad_words=words, structured_outputs=pattern, ignore_eos=False, **options)))
    speculation = {"model": tiny if drafter == "itself" else drafter, "num_speculative_tokens": 3, **FIXED_DRAFTS}
    with engine_for(tiny, max_num_seqs=9, speculative_config=speculation) as engine:
        hold_device_for_two_steps(engine)
        replies = play(engine, free + banning)
        assert replies == reference(tiny, free + banning)
        assert engine.stats().counters.overlapped_steps > 0 < engine.stats().acceptance.accepted_tokens
    for word in ("ab c", " cc", " bac"):
        assert any(word in reply.text for reply in replies[:4])
        assert not any(word in reply.text for reply in replies[4:])


def test_a_bad_word_may_begin_in_the_prompt(llm, ids):
    (result,) = llm.generate("xy", params(bad_words=["xyz"], allowed_token_ids=ids("z"), max_tokens=1))
    assert result.outputs[0].text == "z"


def test_rules_that_leave_no_first_token_are_refused_before_any_step(llm, ids):
    only_b = StructuredOutputsParams(choice=["b"])
    steps = llm._engine.stats().counters.steps
    for options in (
        {"allowed_token_ids": ids("b", " b"), "bad_words": ["b"]},
        {"allowed_token_ids": [EOS, *ids("b")], "bad_words": ["b"], "min_tokens": 1},
        {"structured_outputs": only_b, "bad_words": ["b"]},
        {"structured_outputs": only_b, "allowed_token_ids": ids("c")},
    ):
        with pytest.raises(RequestError, match=f"No token can begin the reply.* by {' with '.join(options)}\\."):
            llm.generate("a", SamplingParams(**options))
    assert llm._engine.stats().counters.steps == steps


def test_rules_that_leave_no_token_later_are_the_requests_error(llm, ids):
    for options in (
        {"allowed_token_ids": ids("x"), "bad_words": ["xxx"]},
        {"structured_outputs": StructuredOutputsParams(choice=["xyz"]), "bad_words": ["yz"]},
        {"structured_outputs": StructuredOutputsParams(choice=["xy"]), "min_tokens": 3},
    ):
        with pytest.raises(RequestError, match=f"No token can follow token 2 .* by {' with '.join(options)}\\."):
            llm.generate("a", SamplingParams(**options))


def test_logits_that_are_not_finite_stay_the_engines_error(tmp_path, ids):
    tensors = load_file(write_tiny_llama(tmp_path) / "model.safetensors")
    tensors["model.embed_tokens.weight"][ids("y")] = math.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with LLM(tmp_path, enforce_eager=True) as llm:
        for options in (
            {"allowed_token_ids": ids("y"), "bad_words": ["no"]},
            {"structured_outputs": StructuredOutputsParams(choice=["xyz"])},
        ):
            with pytest.raises(EngineError, match="not finite"):
                llm.generate("a", SamplingParams(**options))


def with_settings(folder, file="generation_config.json", **settings):
    write_tiny_llama(folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    return folder


def reply(llm, **options):
    return llm.generate(PROMPT, SamplingParams(**options) if options else None)[0].outputs[0]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with LLM(write_tiny_llama(tmp_path_factory.mktemp("plain")), enforce_eager=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def greedy(plain):
    return reply(plain, temperature=0).token_ids


RULES = {
    "suppress_tokens": lambda ids: {"suppress_tokens": [ids[3], 10**6]},
    "begin_suppress_tokens": lambda ids: {"begin_suppress_tokens": [ids[0]]},
    "bad_words_ids": lambda ids: {"bad_words_ids": [ids[1:3], [ids[0] + 1], [EOS]]},
    "one bad id": lambda ids: {"bad_words_ids": [[ids[2]]]},
    "sequence_bias": lambda ids: {"sequence_bias": [[[7], 3.0], [[ids[1]], -math.inf]]},
    "min_new_tokens": lambda _: {"min_new_tokens": 5, "sequence_bias": [[[EOS], 200.0]]},
    "min_length": lambda _: {"min_length": 12, "sequence_bias": [[[EOS], 200.0]]},
}


@pytest.mark.parametrize("rule", RULES)
def test_a_checkpoints_rule_gives_the_tokens_of_transformers(tmp_path, greedy, rule, caplog):
    model = with_settings(tmp_path, do_sample=False, max_new_tokens=16, **RULES[rule](greedy))
    expected = AutoModelForCausalLM.from_pretrained(model).generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
    with LLM(model, enforce_eager=True) as llm:
        assert reply(llm).token_ids == reply(llm, max_tokens=16).token_ids == expected != greedy
    assert "does not apply" not in caplog.text


def test_a_requests_own_values_win_and_no_default_makes_it_fail(tmp_path, plain, greedy, ids):
    (x,) = ids("x")
    rules = {"suppress_tokens": [x], "begin_suppress_tokens": ids("y"), "bad_words_ids": [ids("z", "z")]}
    with LLM(with_settings(tmp_path, do_sample=False, min_new_tokens=900, **rules), enforce_eager=True) as llm:
        assert len(reply(llm, max_tokens=3, logit_bias={EOS: 100}).token_ids) == 3
        assert reply(llm, min_tokens=0, logit_bias={EOS: 100}).token_ids == [EOS]
        assert reply(llm, logit_bias={x: 100}).token_ids == [x] * 16
        assert reply(llm, allowed_token_ids=[EOS]).token_ids == [EOS]
        assert reply(llm, allowed_token_ids=ids("z")).text == "z" * 16
        assert reply(llm, structured_outputs=StructuredOutputsParams(choice=["yxzz"])).text == "yxzz"
        free_choice = StructuredOutputsParams(regex="[xq]{9}")
        assert reply(llm, structured_outputs=free_choice, temperature=9, seed=0).text == "q" * 9
        assert reply(llm, temperature=1, seed=3) == reply(plain, seed=3)
        assert reply(plain, seed=3).token_ids != greedy


@pytest.mark.parametrize(
    ("default", "given", "length"), [(2, {"min_tokens": 5}, 5), (900, {"truncate_prompt_tokens": -1}, 32 - len(PROMPT))]
)
def test_a_checkpoints_length_gives_way(tmp_path, default, given, length):
    with LLM(with_settings(tmp_path, max_new_tokens=default), enforce_eager=True, max_model_len=32) as llm:
        params = llm._engine.inputs.sampling_params(given | {"ignore_eos": True})
        assert len(reply(llm, **vars(params)).token_ids) == length


def test_a_checkpoints_stop_strings(tmp_path, ids):
    only_x = {"allowed_token_ids": ids("x"), "max_tokens": 5}
    with LLM(model := with_settings(tmp_path, stop_strings="xx"), enforce_eager=True) as llm:
        assert reply(llm, **only_x).stop_reason == "xx"
        assert reply(llm, **only_x, stop="xxx").stop_reason == "xxx"
        assert reply(llm, **only_x, stop=[]).text == reply(llm, **only_x, ignore_eos=True).text == "xxxxx"
        assert reply(llm, structured_outputs=StructuredOutputsParams(choice=["xxx"])).text == "xxx"
    with LLM(model, enforce_eager=True, generation_config="vllm") as llm:
        assert reply(llm, **only_x).text == "xxxxx"


def test_config_json_counts_only_without_a_generation_config(tmp_path):
    model = with_settings(tmp_path, "config.json", do_sample=False, suppress_tokens=[5], max_length=20, num_beams=1)
    assert not Checkpoint.open(str(model)).generation_defaults.greedy
    (model / "generation_config.json").unlink()
    defaults = Checkpoint.open(str(model)).generation_defaults
    assert (defaults.sampling, defaults.suppress_tokens, defaults.lacking) == ({"temperature": 0}, [5], [])


def test_rules_that_we_lack_are_named_once(tmp_path, caplog):
    lacking = {"num_beams": 4, "forced_eos_token_id": 0, "sequence_bias": [[[5, 6], 1.0]]}
    with LLM(with_settings(tmp_path, typical_p=1.0, use_cache=True, **lacking), enforce_eager=True) as llm:
        reply(llm)
    assert caplog.text.count("have num_beams, forced_eos_token_id, part of sequence_bias, which") == 1


@pytest.mark.parametrize(
    "setting",
    [{"do_sample": "no"}, {"stop_strings": [""]}, {"bad_words_ids": [5]}, {"sequence_bias": {"5": 1}}],
)
def test_a_malformed_rule_is_refused_by_name(tmp_path, setting):
    with pytest.raises(ConfigError, match=f"generation_config.json, {next(iter(setting))} is"):
        _ = Checkpoint.open(str(with_settings(tmp_path, **setting))).generation
