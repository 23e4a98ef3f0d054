"""Mistral's tokenizer file, tekken.json."""

import base64
from pathlib import Path

import tokenizers

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.reading import one_line, read_json
from surefoot.checkpoint.text.ranked_bytes import ranked_tokenizer
from surefoot.errors import CheckpointError

TEKKEN = "tekken.json"
TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>"}

_MOST_SPECIALS = 1 << 16


def load_tekken(path: Path, _settings: Config) -> tokenizers.Tokenizer:
    """The special tokens have the first ids. The file lists more ordinary ones than the model has."""
    content = read_json(path)
    config = Config(content, str(path)).section("config")
    config.require("version", "v7")  # The others lay a conversation out differently.
    size, reserved = config.integer("default_vocab_size"), config.integer("default_num_special_tokens")
    if reserved > min(size, _MOST_SPECIALS):
        raise config.error("default_num_special_tokens", "which is too many. Download the file again.")
    try:
        named = {entry["rank"]: entry["token_str"] for entry in content["special_tokens"]}
        names = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(reserved)]
        specials = [tokenizers.AddedToken(name, special=True, normalized=False) for name in names]
        tokens = [
            base64.b64decode(entry["token_bytes"], validate=True) for entry in content["vocab"][: size - reserved]
        ]
        backend = ranked_tokenizer(tokens, config.text("pattern"), specials, specials_first=True)
        first = TEKKEN_ROLES["bos_token"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{first} $A", special_tokens=[(first, names.index(first))]
        )
    except CheckpointError:
        raise
    except Exception as error:  # the library raises nothing more specific
        fault = f"it lacks the field {error}" if isinstance(error, KeyError) else one_line(error)
        raise CheckpointError(f"{path} is not a valid tokenizer: {fault}. Download it again.") from error
    return backend
