"""The tokens that tokenizer_config.json and special_tokens_map.json add to tokenizer.json, or give a role."""

import tokenizers

from surefoot.checkpoint.config import Config

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_named_tokens(settings: Config, token_map: Config) -> dict[str, str]:
    """Roles such as `eos_token`, with their text. Chat templates see them as variables."""
    # As in transformers, the older map wins unless the settings are new enough to list the added tokens.
    sources = (token_map, settings) if "added_tokens_decoder" in settings else (settings, token_map)
    named = {}
    for source in sources:
        for role in source:
            match source.raw(role):
                case str(text) | {"content": str(text)} if role.endswith("_token") and text:
                    named[role] = text
                case value if role in ("bos_token", "eos_token") and value != "":
                    raise source.error(role, "but it must be the token's text. Fix the file.")
    return named


def add_listed_tokens(backend: tokenizers.Tokenizer, settings: Config) -> None:
    """Some fine-tunes list their new tokens only in the settings. Without them, chat markers would be split up."""
    listed = settings.section("added_tokens_decoder")
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token_id in sorted(listed, key=lambda digits: (len(digits), digits)):
        entry = listed.section(token_id)
        if (text := entry.text("content")) not in known:
            flags = {flag: entry.flag(flag) for flag in _TOKEN_FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(text, **flags)])
            if str(backend.token_to_id(text)) != token_id:
                raise listed.error(token_id, "but tokenizer.json cannot give it that id. Download both files again.")


def add_named_tokens(backend: tokenizers.Tokenizer, named: dict[str, str]) -> None:
    """An ordinary vocabulary entry that has a role becomes a special token."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens(
        [text for text in named.values() if text not in known and backend.token_to_id(text) is not None]
    )
