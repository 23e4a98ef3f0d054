"""What each quantization costs in perplexity on a text.

usage: python benchmarks/perplexity.py MODEL [TEXT_FILE] [--tokens N] [--window N] [--dtype DTYPE]
       [--quantizations ...] [--also MODEL ...]

The default text is Python's language reference.
A model may be a GGUF file. Those of --also are run as they are stored, on the same tokens.
"""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from surefoot import LLM, SamplingParams
from surefoot.config.options import DTYPES
from surefoot.quantization.integer import INTEGERS
from surefoot.tokenizer.tokenizer import Tokenizer

FP8_CACHE = "fp8-kv-cache"


def losses(model: str, dtype: str, quantization: str, windows: list[list[int]]) -> list[float]:
    """Each window is scored afresh, from its second token on."""
    flags = {"kv_cache_dtype": "fp8"} if quantization == FP8_CACHE else {"quantization": quantization}
    with LLM(model, dtype=dtype, **flags, max_model_len=len(windows[0]) + 1) as llm:
        results = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [
        -entry[token].logprob
        for result in results
        for token, entry in zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
        if entry
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="The first quantization is the one that the others are compared with.")
    parser.add_argument("model")
    parser.add_argument("text_file", type=Path, nargs="?")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--dtype", choices=DTYPES, default="auto")
    parser.add_argument(
        "--quantizations", nargs="+", choices=["none", *INTEGERS, FP8_CACHE], default=["none", *INTEGERS]
    )
    parser.add_argument("--also", nargs="+", default=[], metavar="MODEL", help="such as GGUF files of the first")
    arguments = parser.parse_args()
    tokens, window = arguments.tokens, arguments.window
    if min(tokens, window) < 3:
        parser.error("--tokens and --window must be 3 or more.")
    try:
        text = arguments.text_file.read_text(encoding="utf-8") if arguments.text_file else "".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"{arguments.text_file} cannot be read as UTF-8 text ({error}).")
    token_ids = Tokenizer.open(arguments.model).encode(text)[:tokens]
    if len(token_ids) < tokens:
        parser.error(f"The text has only {len(token_ids):,} tokens. Give more text, or lower --tokens.")
    windows = [token_ids[start : start + window] for start in range(0, tokens, window)]

    print("| Quantization | Perplexity | Rise | Its standard error |\n|---|---|---|---|")
    first = None
    runs = [(each, arguments.model, each) for each in arguments.quantizations]
    for name, model, quantization in (*runs, *((Path(each).name, each, "none") for each in arguments.also)):
        own = losses(model, arguments.dtype, quantization, windows)
        first = first or own
        rises = [loss - baseline for loss, baseline in zip(own, first, strict=True)]
        perplexity, rise = math.exp(statistics.fmean(own)), math.expm1(statistics.fmean(rises))
        error = statistics.stdev(rises) / len(rises) ** 0.5
        print(f"| {name} | {perplexity:.3f} | {rise:+.2%} | {error:.2%} |", flush=True)


if __name__ == "__main__":
    main()
