"""`surefoot bench`: throughput and latency, of a model or of a running server."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from surefoot.backends.profiling import check_profiled
from surefoot.bench.figures import Figures, Trace, summarize
from surefoot.bench.subject import Asking, Subject
from surefoot.bench.workloads import Workload, WorkloadName, built_in, from_file, run_length
from surefoot.bulk.prompt_file import Prompt
from surefoot.cli.bench_tables import print_tables
from surefoot.cli.printing import progress_bar
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.sampling_params import SamplingParams

if TYPE_CHECKING:
    from surefoot.bench.local import LocalEngine

_WARM_UP = Prompt("Count to ten.", "The warm-up request")
_WARM_UP_TOKENS = 8
_MOST_FILLER_WORDS = 100_000_000


def bench(
    options: EngineOptions,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Measure this server, which calls its model MODEL.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="The key of the server at --url.")] = None,
    workload: Annotated[
        list[WorkloadName] | None,
        typer.Option(metavar="WORD ...", help=f"Any of {', '.join(WorkloadName)}. Default: chat."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own workload: a prompt on each line, as text or JSON.")
    ] = None,
    max_concurrency: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, metavar="N ...", help="Requests at once. Default: 1.")
    ] = None,
    num_prompts: Annotated[
        int | None,
        typer.Option(min=1, max=100_000, help="Requests in a run. Default: 8 or the file's, and two for each client."),
    ] = None,
    input_len: Annotated[
        int | None, typer.Option(min=0, help="Words of filler before each task, about a token each.")
    ] = None,
    output_len: Annotated[int | None, typer.Option(min=1, help="The longest reply. Default: the workload's.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Make every reply the longest.")] = False,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Send plain prompts, with no chat template.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Split a step into ops, waits and host time.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure throughput and latency, of a model or of an OpenAI-compatible server.

    There is a run for each workload at each concurrency.
    """
    SamplingParams(temperature=temperature, seed=options.seed)  # A bad value is refused before the wait for the model.
    levels = max_concurrency or [1]
    if num_prompts and num_prompts < max(levels):
        raise ConfigError(f"{num_prompts} requests cannot be {max(levels)} at once. Raise --num-prompts.")
    if (input_len or 0) * run_length(num_prompts, max(levels)) > _MOST_FILLER_WORDS:
        raise ConfigError(f"A run's prompts may have {_MOST_FILLER_WORDS:,} words in all. Lower --input-len.")
    workloads = _workloads(workload, prompts, input_len, options.seed)
    runs = []
    with closing(_subject(options, url, api_key, profile)) as subject:
        list(subject.run([_WARM_UP], Asking(_WARM_UP_TOKENS, temperature, ignore_eos, raw, seed=0), 1))
        for work in workloads:
            asking = Asking(output_len or work.output_len, temperature, ignore_eos, raw, options.seed or 0)
            runs += [_measure(subject, work.name, work.take(num_prompts, n), asking, n, profile) for n in levels]
    if as_json:
        report = {"model": options.model, "on": subject.description, "runs": [asdict(run) for run in runs]}
        print(json.dumps(report, indent=2))
    else:
        print_tables(f"{options.model} on {subject.description}", runs)


def _workloads(
    names: Sequence[WorkloadName] | None, path: Path | None, input_len: int | None, seed: int | None
) -> list[Workload]:
    if path is None:
        return [built_in(name, input_len, seed) for name in dict.fromkeys(names or [WorkloadName.chat])]
    if names or input_len is not None:
        raise ConfigError("--workload and --input-len make built-in prompts, which --prompts replaces. Give one kind.")
    return [from_file(path)]


def _subject(options: EngineOptions, url: str | None, api_key: str | None, profile: bool) -> Subject:
    if url is None:
        if api_key is not None:
            raise ConfigError("--api-key is for a server. Give its --url, or leave the key out.")
        if profile:
            check_profiled(options.device)
        from surefoot.bench.local import LocalEngine

        return LocalEngine(options)

    if unusable := ["--profile"] if profile else _given_engine_flags(options):
        raise ConfigError(f"{unusable[0]} cannot reach a running server. Leave out either it or --url.")
    from surefoot.bench.remote import RemoteServer

    return RemoteServer(url, options.model, api_key)


def _given_engine_flags(options: EngineOptions) -> list[str]:
    """--seed is not among them, as it seeds the requests."""
    flags = [each for each in fields(options) if each.metadata and each.name != "seed"]
    return [f"--{each.name.replace('_', '-')}" for each in flags if getattr(options, each.name) != each.default]


def _measure(
    subject: Subject, name: str, prompts: Sequence[Prompt], asking: Asking, concurrency: int, profile: bool
) -> Figures:
    traces: list[Trace] = []

    def run() -> None:
        traces.extend(progress_bar(subject.run(prompts, asking, concurrency), f"{name}, {concurrency}", len(prompts)))

    before, split = subject.drafts(), None
    if profile:
        split = cast("LocalEngine", subject).profile(run)
    else:
        run()
    after = subject.drafts()
    return summarize(name, concurrency, traces, after.length_since(before) if before and after else None, split)
