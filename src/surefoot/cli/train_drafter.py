"""`surefoot train-drafter`: a block drafter for any model."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli.signals import on_first_signal
from surefoot.config.speculative import MAX_DRAFTS
from surefoot.errors import ConfigError
from surefoot.training.recipe import Method, Recipe

_MOST_MINUTES = 1_000_000


def train_drafter(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face hub.")],
    method: Annotated[Method, typer.Option(help="The kind of drafter. dspark learns most in a short run.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or that of a run to resume.")],
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A prompt on each line, as text or JSON. Default: the model invents them."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="The time to spend, earlier runs in this folder included.")] = 30,
    num_speculative_tokens: Annotated[
        int, typer.Option(min=1, max=MAX_DRAFTS, help="The drafts in a block.")
    ] = Recipe.num_speculative_tokens,
    layers: Annotated[int, typer.Option(min=1, max=16, help="The drafter's depth.")] = Recipe.layers,
    draft_vocab_size: Annotated[
        int | None,
        typer.Option(min=1, help="dspark only: draft just this many of the commonest tokens, which is faster."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seeds prompts, replies and weights.")] = Recipe.seed,
    revision: Annotated[str | None, typer.Option(help="The branch, tag or commit of a hub model.")] = None,
) -> None:
    """Train a drafter for a model, on replies that the model writes.

    The same command resumes an interrupted run, and with more --minutes it trains further.
    """
    if not 0 < minutes <= _MOST_MINUTES:
        raise ConfigError(f"--minutes must be above 0 and at most {_MOST_MINUTES:,}, not {minutes:g}.")

    from surefoot.host.torch_threads import use_every_core
    from surefoot.training.run import Run

    use_every_core()
    recipe = Recipe(method=method, num_speculative_tokens=num_speculative_tokens, layers=layers, seed=seed)
    run = Run(model, recipe, output, revision=revision, prompts_file=prompts, draft_vocab_size=draft_vocab_size)
    with on_first_signal(run.stop) as signals:
        outcome = run.go(minutes)
    if outcome is None:
        print(f"Stopped, and saved in {output}. The same command resumes.", file=sys.stderr)
        raise typer.Exit(128 + signals[0])
    print(
        f"Trained for {outcome.steps:,} steps on {outcome.reply_tokens:,} tokens of replies. "
        f"Held-out acceptance length: {outcome.acceptance_length:.2f}. To use the drafter:\n\n"
        f"  {_serving_line(model, revision, recipe, output)}"
    )


def _serving_line(model: str, revision: str | None, recipe: Recipe, output: Path) -> str:
    config = json.dumps({"method": recipe.engine_method, "model": str(output.resolve())})
    pinned = ["--revision", revision] if revision else []
    return shlex.join(["surefoot", "serve", model, *pinned, "--speculative-config", config])
