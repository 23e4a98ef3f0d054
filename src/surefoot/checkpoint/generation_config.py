"""What a checkpoint says about generating: where a sequence ends, and how to sample by default."""

from surefoot.checkpoint.config import Config


def read_eos_token_ids(config: Config, generation: Config) -> frozenset[int]:
    """Chat models often list the end of a turn in only one of the two files, so both count.

    A multimodal config's own ids override its text model's, where transformers saves a default that may be any token.
    """
    token_ids: set[int] = set()
    text = config.text_model()
    for source in (config if "eos_token_id" in config else text, generation):
        for token_id in source.token_ids("eos_token_id"):
            if "vocab_size" in text and token_id >= (vocab_size := text.integer("vocab_size")):
                raise source.error("eos_token_id", f"but the vocabulary has only {vocab_size:,} tokens. Fix the file.")
            token_ids.add(token_id)
    return frozenset(token_ids)


def read_sampling_defaults(generation: Config) -> dict[str, float | int]:
    """Only the fields that the file sets. As in vLLM, `do_sample` plays no part."""
    defaults: dict[str, float | int] = {}
    for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
        if name in generation:
            defaults[name] = generation.number(name, allow_zero=name in ("temperature", "min_p"))
            if name in ("top_p", "min_p") and defaults[name] > 1:
                raise generation.error(name, "but it must be at most 1. Fix the file.")
    if "top_k" in generation:
        defaults["top_k"] = max(generation.integer("top_k", minimum=-1), 0)  # -1 and 0 both mean no limit
    if "max_new_tokens" in generation:
        defaults["max_tokens"] = generation.integer("max_new_tokens")
    return defaults
