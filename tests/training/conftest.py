"""A target that a drafter can learn from its aux hidden states, and not from the anchor alone.

It writes letters. The next letter follows from the last by one of six cycles, and a digit in the prompt picks the
cycle. Layer 0 copies that digit to every position as a key, the next layers each renumber the key, and the last one
looks up the letter. So the wrong layer gives a wrong key.
"""

import fcntl
import itertools
import os
import random
import shutil
import string

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tiny import write_tiny_llama
from surefoot.config.options import EngineOptions
from surefoot.tokenizer.tokenizer import Tokenizer
from surefoot.training import trainer
from surefoot.training.recipe import Recipe
from surefoot.training.run import Run

LETTERS, KEYS, LAYERS, HIDDEN, HEAD_DIM = 12, 6, 6, 64, 16
# Where the residual holds each thing. All are one-hot, after the letter in the first channels.
NEXT_LETTER, KEY, DIGIT, IS_DIGIT, ALWAYS = 12, 24, 30, 36, 37
NORMED = (HIDDEN / 3) ** 0.5  # What a 1 becomes in a residual that holds three of them.


def write_cycling_llama(folder):
    write_tiny_llama(folder, num_hidden_layers=LAYERS, max_position_embeddings=96, rope_theta=1e8)
    vocabulary = Tokenizer.open(str(folder)).vocabulary()
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: torch.full_like(tensor, float("norm" in name)) for name, tensor in tensors.items()}

    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, ALWAYS] = 1
    letter_of = {token_id: token_id % LETTERS for token_id in range(len(embedding))}
    for letter in range(LETTERS):
        token_id = vocabulary[string.ascii_lowercase[letter]]
        letter_of[token_id] = letter
        tensors["lm_head.weight"][token_id, NEXT_LETTER + letter] = 4
    embedding[list(letter_of), list(letter_of.values())] = 1

    attention = {part: tensors[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkvo"}
    attention["q"][HEAD_DIM // 2 - 1, ALWAYS] = attention["k"][HEAD_DIM // 2 - 1, IS_DIGIT] = 2  # RoPE spares these.
    for key in range(KEYS):
        embedding[vocabulary[str(key)], [DIGIT + key, IS_DIGIT]] = 1
        attention["v"][key, DIGIT + key] = 1 / 4
        attention["o"][KEY + key, key] = 1

    def add_rule(layer, neuron, conditions, changes):
        gate, up, down = (tensors[f"model.layers.{layer}.mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
        gate[neuron, conditions] = 20 / NORMED
        gate[neuron, ALWAYS] = (10 - 20 * len(conditions)) / NORMED
        up[neuron, ALWAYS] = 0.1 / NORMED
        down[list(changes), neuron] = torch.tensor(list(changes.values()))

    generator = random.Random(0)
    for key in range(KEYS):
        for layer in range(1, LAYERS - 1):
            add_rule(layer, key, [KEY + key], {KEY + key: -1.0, KEY + (key + 1) % KEYS: 1.0})
        cycle = generator.sample(range(LETTERS), LETTERS)
        for letter, following in zip(cycle, cycle[1:] + cycle[:1], strict=True):
            add_rule(LAYERS - 1, key * LETTERS + letter, [letter, KEY + key], {NEXT_LETTER + following: 1.0})
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _shared_folder(tmp_path_factory):
    """Of all the workers of this test run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def cycling(tmp_path_factory):
    folder = _shared_folder(tmp_path_factory) / "cycling"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return folder if folder.exists() else write_cycling_llama(folder)


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory):
    generator = random.Random(1)
    lines = [
        f"{number % KEYS} {''.join(generator.choices(string.ascii_lowercase, k=number % 7))}" for number in range(90)
    ]
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="session")
def train(cycling, prompts_file):
    """Runs on a clock where each reply and each step takes a second, so that results do not depend on the machine.

    A step takes at least `anchors`, in whole replies. The default is three replies, which is enough to learn from.
    """

    def train(
        output, method="dspark", *, seconds, stop_at=None, model=cycling, seed=0, drafts=3, anchors=80, **options
    ):
        ticks = itertools.count()

        def clock():
            if (now := next(ticks)) == stop_at:
                run.stop()
            return now

        options = {"prompts_file": prompts_file, "clock": clock} | options
        recipe = Recipe(method=method, seed=seed, num_speculative_tokens=drafts)
        run = Run(EngineOptions(model=str(model)), recipe, output, **options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer, "_ANCHORS_PER_STEP", anchors)
            return run.go(seconds / 60)

    return train


@pytest.fixture(scope="session")
def trained(train, tmp_path_factory):
    """Gives a copy of the folder of a finished run, and the run's outcome."""
    runs, shared = {}, _shared_folder(tmp_path_factory)

    def trained(method):
        if method not in runs:
            # The worker that comes second finds the run finished.
            with (shared / f"{method}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                runs[method] = shared / method, train(shared / method, method, seconds=160)
        folder, outcome = runs[method]
        return shutil.copytree(folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True), outcome

    return trained
