"""What tokenizer_config.json and its older companions add to tokenizer.json, or change in it."""

from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles
from surefoot.errors import CheckpointError
from surefoot.tokenizer.steps import use_sentencepiece

_ADDED_TOKENS = "added_tokens.json"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which transformers gives ids to those that the vocabulary lacks.
USUAL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer")
_SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer")
# For these `model_type`s transformers takes tokenizer.json as it is, whatever class is named.
_CLASSLESS_TYPES = (
    *("mistral", "mistral3", "ministral", "ministral3", "mixtral", "voxtral", "phi3", "phimoe"),
    *("granite", "granitemoehybrid", "glm4_moe", "glm4_moe_lite", "kimi_linear", "smolvlm"),
)
_INFILLING_TOKENS = ("\u2581<PRE>", "\u2581<MID>", "\u2581<SUF>", "\u2581<EOT>")
SPLITTING_KEYS = ("tokenizer_class", "add_prefix_space", "legacy")


def resolve_class(backend: tokenizers.Tokenizer, settings: Config, files: ModelFiles) -> Config:
    """The settings with the class by which transformers splits the text, which config.json may name or cancel."""
    if not _class_could_matter(backend, settings):  # So the hub need not be asked for config.json.
        return settings
    model = Config.read(files.find("config.json"))
    if model.raw("model_type") in _CLASSLESS_TYPES:
        return settings.without("tokenizer_class")
    if not _class_name(settings) and _class_name(model) in _SENTENCEPIECE_CLASSES:
        settings = settings.with_defaults({"tokenizer_class": _class_name(model)})
    if _class_name(settings) != "CodeLlamaTokenizer":
        return settings
    listed = read_extra_tokens(settings, Config({}))
    extra = [*listed, *(text for text in _INFILLING_TOKENS if backend.token_to_id(text) is not None)]
    own = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "additional_special_tokens": extra}
    return settings.without(*own).with_defaults(own)


def _class_could_matter(backend: tokenizers.Tokenizer, settings: Config) -> bool:
    if not (steps := _byte_level_steps(backend)):
        return _class_name(settings) in ("", *_SENTENCEPIECE_CLASSES)
    return _class_name(settings) in _BYTE_LEVEL_CLASSES and any(
        step.add_prefix_space != settings.flag("add_prefix_space", step.add_prefix_space) for step in steps
    )


def _class_name(settings: Config) -> str:
    return settings.text("tokenizer_class", "").removesuffix("Fast")


def _byte_level_steps(backend: tokenizers.Tokenizer) -> list[pre_tokenizers.ByteLevel]:
    splitter: Any = backend.pre_tokenizer
    steps = list(splitter) if hasattr(splitter, "__getitem__") else [splitter]
    return [step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)]


def apply_settings(backend: tokenizers.Tokenizer, settings: Config) -> None:
    """The keys with which transformers changes how text is split. The class's name alone changes nothing here, as
    transformers then replaces the steps that the model was trained with by the class's usual ones.
    """
    for name in ("split_special_tokens", "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"):
        if settings.flag(name, False):
            raise settings.error(name, "which is not supported. Remove it from the file.")
    kind, splitter, byte_level = _class_name(settings), backend.pre_tokenizer, _byte_level_steps(backend)
    if kind in _BYTE_LEVEL_CLASSES and "add_prefix_space" in settings:
        for step in byte_level:
            step.add_prefix_space = settings.flag("add_prefix_space")
    elif kind == "LlamaTokenizer" and not byte_level:
        scheme = "always" if settings.flag("legacy", False) else "first"  # The former also after every special token.
        use_sentencepiece(backend, scheme if settings.flag("add_prefix_space", True) else "never")
    # Other models carry this key too, to no effect. The fixed pattern parts words by case.
    is_mistral = settings.flag("fix_mistral_regex", False) and backend.token_to_id("[INST]") is not None
    if is_mistral and not (splitter and b"{Lu}" in splitter.__getstate__()):
        raise settings.error("fix_mistral_regex", "and tokenizer.json lacks the fix. Save it again with transformers.")


def read_named_tokens(settings: Config, token_map: Config) -> dict[str, str]:
    """Roles such as `eos_token`, with their text. Chat templates see them as variables."""
    # As in transformers, the older map wins unless the settings are new enough to list the added tokens.
    sources = [token_map, settings] if "added_tokens_decoder" in settings else [settings, token_map]
    sources += [each.section(name) for each in sources if isinstance(each.raw(name := "extra_special_tokens"), dict)]
    named = dict.fromkeys(USUAL_ROLES, "")
    for source in sources:
        for role in source:
            match source.raw(role):
                case str(text) | {"content": str(text)} if role.endswith("_token") and text:
                    named[role] = text
                case value if role in ("bos_token", "eos_token") and value != "":
                    raise source.error(role, "but it must be the token's text. Fix the file.")
    return {role: text for role, text in named.items() if text}


def read_extra_tokens(settings: Config, token_map: Config) -> list[str]:
    """The special tokens that have no role."""
    texts = []
    for source in (settings,) if "added_tokens_decoder" in settings else (settings, token_map):
        for name in ("extra_special_tokens", "additional_special_tokens"):
            for token in listed if isinstance(listed := source.raw(name), list) else ():
                match token:
                    case str(text) | {"content": str(text)}:
                        texts.append(text)
                    case _:
                        raise source.error(name, "but it must be a list of tokens. Fix the file.")
    return texts


def read_listed_tokens(files: ModelFiles, settings: Config) -> dict[int, tokenizers.AddedToken | str]:
    """By id. The older file gives only their texts."""
    if "added_tokens_decoder" not in settings:
        # transformers 5, which writes `backend`, no longer saves that file, so the hub need not be asked for it.
        exists = files.at_hand if "backend" in settings else files.has
        older = Config.read(files.fetch(_ADDED_TOKENS) if exists(_ADDED_TOKENS) else None)
        return {older.integer(text, minimum=0): text for text in older}
    listed, tokens = settings.section("added_tokens_decoder"), dict[int, tokenizers.AddedToken | str]()
    for digits in listed:
        if not digits.isdecimal() or len(digits) > 10:
            raise listed.error(digits, "but the key must be a token id. Fix the file.")
        entry = listed.section(digits)
        flags = {flag: entry.flag(flag) for flag in _TOKEN_FLAGS if flag in entry}
        tokens[int(digits)] = tokenizers.AddedToken(entry.text("content"), **flags)
    return tokens


def add_listed_tokens(
    backend: tokenizers.Tokenizer, listed: dict[int, tokenizers.AddedToken | str], model: str
) -> None:
    """Some fine-tunes list their new tokens only there. Without them, chat markers would be split up."""
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    new = {token_id: token for token_id, token in sorted(listed.items()) if str(token) not in known}
    # The settings' flags win, such as whether a token strips the spaces beside it.
    changed = [each for each in listed.values() if not isinstance(each, str) and known.get(str(each), each) != each]
    backend.add_tokens([*changed, *new.values()])
    for token_id, token in new.items():
        if backend.token_to_id(str(token)) != token_id:
            raise CheckpointError(
                f"{model} lists {str(token)[:60]!r} as the added token {token_id}, but its tokenizer cannot give it "
                "that id. Download the tokenizer's files again."
            )


def add_named_tokens(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> None:
    """Each becomes a special token, with a new id if the vocabulary lacks it."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in texts if text not in known])
