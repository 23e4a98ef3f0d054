"""Compares Surefoot with other OpenAI-compatible servers that are installed here, on the workloads of `surefoot bench`.

Each server is [GROUP/]NAME=COMMAND. The first of a group is compared with the others in it. In a command, {port} is
the port to listen on, and {clients} the number of clients, for each of which the server is then started anew.
docs/bench.md has the method, and the settings for llama.cpp.
"""

import argparse
import json
import random
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from loopback import Server, launched
from peers_report import Agreement, Turn, chart, tables

from surefoot.bench import texts
from surefoot.bench.figures import Figures, summarize
from surefoot.bench.remote import RemoteServer
from surefoot.bench.workloads import RunOptions, Workload, WorkloadName, built_in, salted
from surefoot.bulk.prompt_file import Prompt
from surefoot.cli.args import integer
from surefoot.errors import ConfigError
from surefoot.frontend.api_client import APIClient, ServerError

_SECONDS_TO_START = 900
_POLL_SECONDS = 0.02
_TOGETHER, _COMPARED_TOKENS = 8, 32


class Cell(NamedTuple):
    workload: WorkloadName
    clients: int

    def __str__(self) -> str:
        if self.workload is WorkloadName.prefill:
            return "Prefill"
        return f"{self.workload.capitalize()}, {self.clients} client{'s' * (self.clients > 1)}"

    def speed(self, figures: Figures) -> float:
        is_prefill = self.workload is WorkloadName.prefill
        return figures.prompt_tokens_per_second if is_prefill else figures.output_tokens_per_second


@dataclass
class Entry:
    group: str
    name: str
    command: str
    # They go on from round to round, so the server never gets a prompt twice.
    workloads: dict[WorkloadName, Workload] = field(default_factory=dict)
    agreement: Agreement | None = None

    def __str__(self) -> str:
        return f"{self.group}/{self.name}".removeprefix("/")

    def starts(self, cells: list[Cell]) -> list[list[Cell]]:
        if "{clients}" not in self.command:
            return [cells]
        return [list(same) for _, same in groupby(cells, lambda cell: cell.clients)]


def entry(text: str) -> Entry:
    label, _, command = text.partition("=")
    group, _, name = label.rpartition("/")
    if not name or "{port}" not in command:
        raise argparse.ArgumentTypeError(f"{text!r} must be [GROUP/]NAME=COMMAND, with {{port}} in the command.")
    if not shutil.which(program := shlex.split(command)[0]):
        raise argparse.ArgumentTypeError(f"{program!r} is no program. A command is run without a shell.")
    return Entry(group, name, command)


def ask(remote: RemoteServer, text: str, tokens: int) -> None:
    options = RunOptions(tokens, temperature=0, ignore_eos=False, raw=False, seed=0)
    list(remote.run(list(salted([Prompt(text, "The warm-up request")], 1)), options, 1))


def wait_for_first_token(server: Server) -> RemoteServer:
    url, deadline = f"http://127.0.0.1:{server.port}", time.monotonic() + _SECONDS_TO_START
    while not server.has_exited():
        try:
            model, _ = APIClient(url, None, deadline).model(None)
            ask(remote := RemoteServer(url, model, None), "Say hello.", 1)
            return remote
        except ServerError as error:
            if error.status not in (None, 503) or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)
    raise ServerError("It ended before its first token.")


@contextmanager
def started(entry: Entry, clients: int) -> Iterator[tuple[Server, RemoteServer, float]]:
    """With the seconds from its launch to its first token."""
    began = time.perf_counter()
    with launched(shlex.split(entry.command.replace("{clients}", str(clients)))) as server:
        try:
            remote = wait_for_first_token(server)
            yield server, remote, time.perf_counter() - began
        except ConfigError as error:
            log = server.log.read_text(errors="replace").splitlines()[-20:]
            sys.exit("\n".join([f"{entry} failed. {error} Its output ended with:", *log]))


def agreement(server: Server) -> Agreement:
    """Sends some greedy requests together, and then each alone."""
    client = APIClient(f"http://127.0.0.1:{server.port}", None)
    body = {"model": client.model(None)[0], "max_tokens": _COMPARED_TOKENS, "temperature": 0, "seed": 0}

    def reply(task: str) -> tuple[str, list[float]]:
        fields = body | {"messages": [{"role": "user", "content": task}], "logprobs": True, "top_logprobs": 1}
        with client.events("/v1/chat/completions", fields) as events:
            choices = [choice for event in events for choice in event.get("choices") or ()]
        tokens = [token for choice in choices for token in (choice.get("logprobs") or {}).get("content") or ()]
        return "".join(choice["delta"].get("content") or "" for choice in choices), [t["logprob"] for t in tokens]

    tasks = texts.CHAT[:_TOGETHER]
    with ThreadPoolExecutor(_TOGETHER) as clients:
        together = list(clients.map(reply, tasks))
    pairs = list(zip(together, map(reply, tasks), strict=True))
    same_bits = sum(first == second for first, second in pairs) if any(together[0][1]) else None
    return Agreement(len(pairs), sum(first[0] == second[0] for first, second in pairs), same_bits)


def take_turn(entry: Entry, number: int, cells: list[Cell], args: argparse.Namespace) -> Turn:
    speeds, runs, waits, sizes = {}, [], [], []
    for together in entry.starts(cells):
        with started(entry, together[0].clients) as (server, remote, seconds):
            ask(remote, "Count to ten.", 8)
            for cell in together:
                work = entry.workloads[cell.workload]
                tasks = work.take(args.num_prompts and max(args.num_prompts, cell.clients), cell.clients)
                tokens = min(work.output_len, args.output_len or work.output_len)
                options = RunOptions(tokens, temperature=0, ignore_eos=args.ignore_eos, raw=False, seed=0)
                figures = summarize(work.name, cell.clients, list(remote.run(tasks, options, cell.clients)))
                speeds[str(cell)] = cell.speed(figures)
                runs.append(asdict(figures))
                print(f"Round {number}, {entry}, {cell}: {cell.speed(figures):.1f} tokens/s", file=sys.stderr)
            waits.append(seconds)
            sizes.append(server.memory_bytes())
    in_order = {str(cell): speeds[str(cell)] for cell in sorted(cells, key=lambda cell: cell.workload)}
    return Turn(entry.group, entry.name, entry.command, number, in_order, min(waits), max(sizes), runs, entry.agreement)


def race(args: argparse.Namespace) -> Iterator[Turn]:
    names, seed = list(map(WorkloadName, args.workload)), random.randrange(1 << 32)
    levels = {name: [1] if name is WorkloadName.prefill else args.max_concurrency for name in names}
    cells = sorted({Cell(name, n) for name in names for n in levels[name]}, key=lambda cell: cell[::-1])
    for each in args.servers:
        each.workloads = {name: built_in(name, args.input_len if name == "prefill" else None, seed) for name in names}
        # This start finds a bad command early, and leaves the files in the caches.
        with started(each, _TOGETHER) as (server, _, seconds):
            each.agreement = agreement(server)
            print(f"{each} gave a token {seconds:.1f} s after its first launch, which is not counted", file=sys.stderr)
    for group in dict.fromkeys(each.group for each in args.servers):
        rivals = [each for each in args.servers if each.group == group]
        for number in range(1, args.rounds + 1):
            for each in rivals if number % 2 else reversed(rivals):  # A steady drift then favours none.
                yield take_turn(each, number, cells, args)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [name.value for name in WorkloadName]
    add("servers", nargs="*", type=entry, metavar="[GROUP/]NAME=COMMAND")
    add("--rounds", type=integer(1), default=3, help="Default: %(default)s.")
    add("--workload", nargs="+", choices=names, default=["chat", "prefill"], help="Default: chat prefill.")
    add("--max-concurrency", nargs="+", type=integer(1, 1024), default=[1, 8, 32], help="Default: 1 8 32.")
    add("--num-prompts", type=integer(1), help="Requests in a run, at least one for each client. Default: bench's.")
    add("--input-len", type=integer(0), help="Words of filler in a prompt of prefill. Default: 1,000.")
    add("--output-len", type=integer(1), help="Cut replies at this many tokens.")
    add("--ignore-eos", action="store_true", help="Make every reply the longest.")
    add("--json", type=Path, metavar="FILE", help="Write every figure here, as each turn ends.")
    add("--read", nargs="+", type=Path, metavar="FILE", help="Start no server, and report on files from --json.")
    add("--svg", type=Path, metavar="FILE", help="Draw the ratios.")
    add("--title", default="Speed as a multiple of the best peer's", help="Of the drawing.")
    args = parser.parse_intermixed_args()
    if bool(args.servers) == bool(args.read):
        parser.error("Give either servers or --read.")
    if len(set(map(str, args.servers))) < len(args.servers):
        parser.error("Two servers of a group have one name.")
    return args


def main() -> None:
    args = arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running server is stopped too.
    turns = [Turn(**turn) for path in args.read or () for turn in json.loads(path.read_text())]
    for turn in race(args):
        turns.append(turn)
        if args.json:
            args.json.write_text(json.dumps(list(map(asdict, turns)), indent=2))
    print(tables(turns))
    if args.svg:
        args.svg.write_text(chart(turns, args.title), encoding="utf-8")


if __name__ == "__main__":
    main()
