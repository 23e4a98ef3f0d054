"""`surefoot train-drafter`: a block drafter for any model."""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import get_args

from surefoot.cli.args import add_model_argument, add_option_arguments, engine_options, integer
from surefoot.cli.signals import on_first_signal
from surefoot.config.options import EngineOptions
from surefoot.config.speculative import MAX_DRAFTS
from surefoot.errors import ConfigError
from surefoot.host.memory import importing_torch
from surefoot.training.recipe import Method, Recipe

_MOST_MINUTES = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --method METHOD --output DIR [options]"
    add_model_argument(parser)
    add = parser.add_argument
    add("--method", required=True, choices=get_args(Method), help="The kind. dspark learns most in a short run.")
    add("--output", required=True, type=Path, metavar="DIR", help="A new or empty folder, or that of a run to resume.")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="A prompt on each line, as text or JSON. Default: the model invents them.",
    )
    add("--minutes", type=float, default=30, help="The time to spend, earlier runs in this folder included.")
    add(
        "--num-speculative-tokens",
        type=integer(1, MAX_DRAFTS),
        default=Recipe.num_speculative_tokens,
        help="The tokens in a draft block.",
    )
    add("--layers", type=integer(1, 16), default=Recipe.layers, help="The drafter's depth.")
    add(
        "--draft-vocab-size",
        type=integer(1),
        help="dspark only: draft just this many of the commonest tokens, which is faster.",
    )
    add("--seed", type=integer(0, 2**63 - 1), default=Recipe.seed, help="Seeds prompts, replies and weights.")
    add_option_arguments(parser, ("revision", "download_dir", "hf_token", "device", "threads"))


def run(args: argparse.Namespace) -> int:
    """Train a drafter for a model, on replies that the model writes.

    The same command resumes an interrupted run, and with more --minutes it trains further.
    """
    if not 0 < args.minutes <= _MOST_MINUTES:
        raise ConfigError(f"--minutes must be above 0 and at most {_MOST_MINUTES:,}, not {args.minutes:g}.")
    options = engine_options(args)

    with importing_torch():
        from surefoot.host.torch_threads import use_threads
        from surefoot.training.forecast import forecast
        from surefoot.training.run import Run

    use_threads(options.threads)
    recipe = Recipe(
        method=args.method, num_speculative_tokens=args.num_speculative_tokens, layers=args.layers, seed=args.seed
    )
    training = Run(options, recipe, args.output, prompts_file=args.prompts, draft_vocab_size=args.draft_vocab_size)
    with on_first_signal(training.stop) as signals:
        outcome = training.go(args.minutes)
    if outcome is None:
        print(f"Stopped, and saved in {args.output}. The same command resumes.", file=sys.stderr)
        return 128 + signals[0]
    print(
        f"Trained for {outcome.steps:,} steps on {outcome.reply_tokens:,} tokens of replies. "
        f"Held-out acceptance length: {outcome.acceptance_length:.2f}."
    )
    print(forecast(training.options, args.output, outcome.acceptance_length))
    print(f"To use the drafter:\n\n  {_serving_line(options, recipe, args.output)}")
    return 0


def _serving_line(options: EngineOptions, recipe: Recipe, output: Path) -> str:
    config = json.dumps({"method": recipe.engine_method, "model": str(output.resolve())})
    flags = {"--revision": options.revision, "--download-dir": options.download_dir, "--speculative-config": config}
    words = (word for flag, value in flags.items() if value for word in (flag, value))
    return shlex.join(["surefoot", "serve", options.model, *words])
