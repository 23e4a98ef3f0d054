"""`surefoot generate`: the reply to one prompt, or to each in a file."""

import argparse
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.bulk.encoding import as_request
from surefoot.bulk.job import Job
from surefoot.bulk.prompt_file import Content, Prompt, PromptFile
from surefoot.bulk.reply_file import open_reply_file
from surefoot.bulk.settings import Settings
from surefoot.cli.args import add_engine_arguments, add_sampling_arguments, engine_options, given_sampling
from surefoot.cli.parser import UsageError
from surefoot.cli.printing import Piece, print_text, printed, progress_bar
from surefoot.cli.signals import interruptible
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.host.memory import importing_torch
from surefoot.multimodal.loading import MAX_BYTES

if TYPE_CHECKING:
    from surefoot.frontend.client import BlockingClient

DEFAULT_MAX_TOKENS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL (PROMPT | --input FILE --output FILE) [options]"
    add_engine_arguments(parser)
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="The user's message, or with --raw the whole text.")
    add("--image", type=Path, action="append", metavar="FILE", help="An image to go before PROMPT. May be repeated.")
    add("--input", type=Path, metavar="FILE", help="A prompt on each line, as text or JSON.")
    add("--output", type=Path, metavar="FILE", help="Gets a JSON line for each prompt of --input, in order.")
    add("--raw", action="store_true", help="Continue the prompt as it is, with no chat template.")
    add_sampling_arguments(parser, DEFAULT_MAX_TOKENS)


def run(args: argparse.Namespace) -> int:
    """Print the reply to one prompt, or write the replies to a file of them.

    Standard output gets only the reply. Here --seed is the seed of the request itself. With --input, the same
    command resumes an interrupted run.
    """
    options = engine_options(args)
    given = given_sampling(args)
    if args.prompt is not None and args.input is None and args.output is None:
        _print_one(options, _with_images(args.prompt, args.image or [], args.raw), given, args.raw)
        return 0
    if args.image:
        raise UsageError("--image goes with PROMPT. In a file of prompts, put each image in its message.")
    if args.prompt is None and args.input is not None and args.output is not None:
        with suppress(OSError):  # Opening them gives the better error.
            if args.output.samefile(args.input):
                raise ConfigError(f"{args.output} is the file of prompts, or a link to it. Give another --output.")
        return _answer_file(options, Job(PromptFile(args.input), args.raw), given, args.output)
    raise UsageError("Give either PROMPT, or both --input and --output.")


def _with_images(text: str, paths: Sequence[Path], raw: bool) -> Content:
    """The user has named these files, so they need no --allowed-local-media-path."""
    if not paths:
        return text
    if raw:
        raise UsageError("--image needs the chat template to place it. Leave out --raw.")
    parts: list[dict[str, Any]] = []
    for path in paths:
        try:
            with path.open("rb") as file:
                parts.append({"type": "image", "image": (data := file.read(MAX_BYTES + 1))})
        except OSError as error:
            raise ConfigError(f"Cannot read the image {path}: {error.strerror}. Check the path.") from None
        if len(data) > MAX_BYTES:
            raise ConfigError(f"The image {path} is over the limit of {MAX_BYTES >> 20} MiB. Shrink it.")
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def _print_one(options: EngineOptions, prompt: Content, given: Mapping[str, Any], raw: bool) -> None:
    with importing_torch():
        from surefoot.frontend.inproc_client import InprocClient

    with closing(InprocClient.open(options)) as engine:
        params = engine.inputs.sampling_params(given, max_tokens=DEFAULT_MAX_TOKENS)
        prepared = engine.prepare([as_request(engine, Prompt(prompt, "PROMPT"), raw, params)])
        began, tokens, cut_off = time.perf_counter(), 0, ""
        try:
            for piece in printed(map(Piece.of, engine.run([prepared]))):
                tokens += piece.tokens
                cut_off = " (the limit)" if piece.finish_reason == "length" else ""
        finally:
            print_text("\n")
        prompt_tokens = len(prepared.states[0].request.prompt_token_ids)
        print(_summary(engine, prompt_tokens, tokens, time.perf_counter() - began, cut_off), file=sys.stderr)


def _answer_file(options: EngineOptions, job: Job, given: Mapping[str, Any], path: Path) -> int:
    total, settings = job.count_prompts(), Settings(options, given, job.raw)
    with open_reply_file(path, settings, job.source.is_private) as output:
        start = output.count_finished(iter(job.source))

        # Even for a finished file, which may hold the replies of other weights.
        with closing(_open_for_file(options)) as engine:
            settings.add_model(engine)
            output.begin(job.source.is_private)
            if start:
                print(f"{path} already has {start:,} of the {total:,} replies.", file=sys.stderr)
            if start == total:
                job.source.check_unchanged()
                return 0
            params = engine.inputs.sampling_params(given, max_tokens=DEFAULT_MAX_TOKENS)
            for _ in progress_bar(job.check(engine, params, start), "Checking prompts", total, start):
                pass
            began, cut_off, prompt_tokens, tokens = time.perf_counter(), 0, 0, 0
            try:
                with interruptible():
                    for reply in progress_bar(job.answer(engine, params, start, output), "Replies", total, start):
                        cut_off += reply["finish_reason"] == "length"
                        prompt_tokens += reply["prompt_tokens"]
                        tokens += reply["completion_tokens"]
            except KeyboardInterrupt:
                print(f"Stopped. The same command resumes {path}.", file=sys.stderr)
                return 130
            summary = _summary(engine, prompt_tokens, tokens, time.perf_counter() - began)
    print(f"Wrote {total - start:,} replies to {path}, {cut_off:,} cut off at the limit; {summary}", file=sys.stderr)
    return 0


def _open_for_file(options: EngineOptions) -> "BlockingClient":
    if options.has_replicas:
        from surefoot.frontend.replicas.client import BlockingReplicaClient

        return BlockingReplicaClient.open(options)
    with importing_torch():
        from surefoot.frontend.inproc_client import InprocClient

    return InprocClient.open(options)


def _summary(engine: "BlockingClient", prompt_tokens: int, tokens: int, seconds: float, cut_off: str = "") -> str:
    parts = [
        f"{prompt_tokens} prompt tokens, {tokens} generated{cut_off} in {seconds:.2f} s, "
        f"{tokens / seconds:.1f} tokens/s"
    ]
    for index, (stats, report) in engine.core_statuses().items():
        whose = f"engine {index}: " * engine.options.has_replicas
        for name, runner in report["runners"].items():
            steps = ", ".join(f"{count} {path}" for path, count in runner["steps"].items())
            parts.append(f"{whose}{name} steps: {steps}")
        if stats.drafting:
            parts += [whose + drafter.summary() for drafter in stats.drafting.drafters.values()]
    return "; ".join(parts)
