"""The checks. Each changes one thing about a request, and says how far it could see that the change took effect."""

import logging
import secrets
import time
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from threading import Event
from typing import Any

from surefoot.frontend.api_client import APIClient, OutOfTimeError, ServerError
from surefoot.verify.url.comparison import Difference, compare
from surefoot.verify.url.server import REFUSALS, Body, Reply, Server, Token, UnsupportedError

_REPLY_TOKENS = 32
_PROMPTS = (
    "The ferry left the harbour at dawn, and",
    "def median(values):\n    ordered = sorted(values)\n",
    "Three things that every new gardener should know:\n1.",
    "Question: Why does bread rise?\nAnswer:",
    "Le petit train traversait la vallée quand",
    "Dear tenant,\n\nThe water will be off on Friday, because",
    "SELECT name, COUNT(*) FROM orders",
)
_SAMPLED = (2, 5)
_LONG_CHARACTERS, _MEDIUM_CHARACTERS = 2400, 500
_MOST_LOAD_ROUNDS = 4
_INTERLEAVINGS = 3  # Fewer can come of the client's own threads, where one reply ends and the next begins.

# Common words in a cycle: a lookup finds them in the prompt, and any model of language expects them.
_CYCLES = (
    " one two three four five six seven eight nine ten",
    " Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday,",
    " Thank you very much for your help.",
)
_CYCLE_TOKENS = 64
_LEAST_DRAFTS = 12
_LEAST_ACCEPTED = 0.2  # Tokens for each draft. A drafter that works has about 1 or more on such text.
_COUNTER_POLLS = 10

_log = logging.getLogger(__name__)


@dataclass
class Check:
    name: str
    unit: str = "replies"
    ran: bool = False  # The server was seen to do what the check is about.
    count: int = 0
    same: bool | None = None  # None if it did not run, or for the drafts, which compare nothing.
    failed: bool = False
    text_differs: int = 0
    only_logprobs_differ: int = 0
    largest_logprob_difference: float = 0
    first_difference: Difference | None = None  # Of the first reply whose text differs, if there is one.
    commands: list[str] = field(default_factory=list)  # Lines for a shell that show the fault.
    seen: str | None = None
    limits: list[str] = field(default_factory=list)  # Why it did not run, or not in full.

    def limit(self, reason: str | None) -> None:
        if reason and reason not in self.limits:
            self.limits.append(reason)


@dataclass(frozen=True)
class Verdict:
    passed: bool
    same: bool
    replies: int
    first_difference: Difference | None
    paths: list[Check]
    mean_acceptance_length: float | None
    report: dict[str, Any]
    drafter_check: None = None  # It needs the drafter's weights. The key is here so that one reader serves both forms.


def verify_url(url: str, api_key: str | None, model: str | None, seconds: int, seed: int) -> Verdict:
    """Raises ServerError if the server fails, or if the time runs out before a fault has shown."""
    began = time.monotonic()
    server = Server(APIClient(url, api_key, deadline=began + seconds), model)
    battery, checks = _Battery(server, seed), []
    _log.info("checking %s, for at most %d s", url, seconds)
    for name, run in battery.checks().items():
        checks.append(check := Check(name))
        try:
            run(check)
        except OutOfTimeError:
            if not any(each.failed for each in checks):
                raise
            check.limit("The time ran out.")
        except UnsupportedError as reason:
            check.limit(str(reason))
        except ServerError as error:
            if error.status not in REFUSALS or check is checks[0]:
                raise
            check.limit(str(error))
        if check.same is False and check is not checks[0] and checks[0].failed:
            check.limit("Replies change on a mere repeat too, so the cause may lie elsewhere.")
        if not check.ran and not check.failed:
            check.same = None
    first = next((check.first_difference for check in checks if check.first_difference), None)
    return Verdict(
        passed=not any(check.failed for check in checks),
        same=first is None,
        replies=sum(check.count for check in checks if check.same is not None),
        first_difference=first,
        paths=checks,
        mean_acceptance_length=battery.acceptance_length,
        report={"url": url, "model": server.model, "route": server.route, "seconds": time.monotonic() - began},
    )


class _Battery:
    def __init__(self, server: Server, seed: int) -> None:
        self.acceptance_length: float | None = None
        self._server = server
        self._seed = seed
        self._whole: list[Reply] = []  # Each request alone, with a cold cache.
        self._streamed: list[Reply] = []

    def checks(self) -> dict[str, Callable[[Check], None]]:
        """In order: later ones compare with the replies of earlier ones."""
        return {
            "repeat": self._repeat,
            "streaming": self._streaming,
            "load": self._load,
            "prefix cache": self._prefix_cache,
            "rescoring": self._rescoring,
            "drafts": self._drafts,
        }

    def _repeat(self, check: Check) -> None:
        server, seeds = self._server, self._honours_seeds()
        if not seeds:
            check.limit("A seed does not fix a sample here, so all requests are greedy.")
        for index, prompt in enumerate((*_PROMPTS, self._diary(_MEDIUM_CHARACTERS))):
            sampling = {"temperature": 0.9, "seed": self._seed + index} if seeds and index in _SAMPLED else {}
            # Replies of unequal lengths make a batch shrink.
            reply = server.ask(server.cold(server.body(prompt, _REPLY_TOKENS - 2 * index, **sampling)))
            if reply.arrivals:
                self._whole.append(reply)
                self._judge(check, self._again(reply), reply)
                check.ran = True
        if not self._whole:
            raise ServerError("Every reply of the server was empty, so nothing can be compared. Check the model.")

    def _honours_seeds(self) -> bool:
        """Some servers take a seed and ignore it. At this temperature their samples will not repeat."""
        try:
            body = self._server.body(_PROMPTS[0], 12, temperature=1.5, seed=self._seed)
            first = self._server.ask(self._server.cold(body))
            return self._again(first).text == first.text
        except ServerError as error:
            if error.status not in REFUSALS:
                raise
            return False

    def _streaming(self, check: Check) -> None:
        streamed = []
        for reference in self._whole:
            streamed.append(self._again(reference, stream=True))
            self._judge(check, streamed[-1], reference, across_forms=True)
            check.ran = True
        self._streamed = streamed

    def _load(self, check: Check) -> None:
        """Streams show whether replies were made together. They are compared with streams, to change one thing."""
        alone, together = self._streamed or self._whole, 0
        for number in range(_MOST_LOAD_ROUNDS):
            if number >= 2 and (together or not self._streamed):
                break
            bodies = [self._server.cold(reference.body) for reference in alone]
            replies = self._at_once(bodies, staggered=number == 1 and bool(self._streamed))
            together = max(together, _interleaved(replies))
            for reply, reference in zip(replies, alone, strict=True):
                self._judge(check, reply, reference, beside=[body for body in bodies if body is not reply.body])
            check.ran = together > 0 or not self._streamed
        if together:
            check.seen = f"{together} of {len(alone)} replies were seen to run beside another."
        elif self._streamed:
            check.limit("No two replies were seen to run together: the server queues them, or is too quick to tell.")
        else:
            check.limit("Without streams it cannot be seen whether the replies ran together.")

    def _at_once(self, bodies: Sequence[Body], staggered: bool) -> list[Reply]:
        """If `staggered`, each waits for the first chunk of the one before, so that prefills join running decodes."""
        begun = [Event() for _ in bodies]

        def ask(index: int) -> Reply:
            if staggered and index:
                begun[index - 1].wait()
            try:
                return self._server.ask(bodies[index], begun[index].set)
            finally:
                begun[index].set()

        with ThreadPoolExecutor(len(bodies)) as clients:
            return list(clients.map(ask, range(len(bodies))))

    def _prefix_cache(self, check: Check) -> None:
        """A whole prompt that is cached, and then a next turn, whose prefix was partly computed by decoding."""
        server = self._server
        # A server that ignores salts has not seen this opening either.
        prompt = f"{secrets.randbelow(10**8)}. {self._diary(_LONG_CHARACTERS)}"
        body = server.body(prompt, _REPLY_TOKENS // 2)
        cold = self._ask_counting_hits(server.cold(body))
        warm = self._ask_counting_hits(server.warm(body, cold.body))
        hits = [self._judge_hit(check, warm, cold, [cold.body, warm.body])]

        body = server.body(f"{prompt}{cold.text}\nIn short,", _REPLY_TOKENS // 2)
        later = self._ask_counting_hits(server.warm(body, cold.body))
        later_cold = self._ask_counting_hits(server.cold(body))
        hits.append(self._judge_hit(check, later, later_cold, [later_cold.body, cold.body, later.body]))
        if check.ran:
            check.seen = f"{sum(hits):,} prompt tokens came from the cache."
            if not all(hits):
                check.limit("Only one of the two prompts could be had both cold and cached.")
        elif warm.cached_tokens is None:
            check.limit("No cache hit was seen: neither the usage nor /metrics shows this request's hits.")
        else:
            check.limit("No cache hit was seen: the server has its prefix cache off, or did not use it.")

    def _judge_hit(self, check: Check, warm: Reply, cold: Reply, bodies: Sequence[Body]) -> int:
        hit = max(0, (warm.cached_tokens or 0) - (cold.cached_tokens or 0))
        check.ran |= hit > 0
        self._judge(check, warm, cold, bodies=bodies)
        return hit

    def _ask_counting_hits(self, body: Body) -> Reply:
        """By default vLLM tells of hits only in its metrics, which count other clients' too."""
        before = Counter[str]()
        with suppress(UnsupportedError):
            before = self._server.counters()
        reply = self._server.ask(body)
        if reply.cached_tokens is None and "hits" in before:
            since = self._counted_since(before, "queries", 1)
            if 0 < since["queries"] <= (reply.prompt_tokens or 0):
                reply.cached_tokens = since["hits"]
        return reply

    def _rescoring(self, check: Check) -> None:
        """The logprobs that decoding gave, against those of one prefill of the prompt and the reply."""
        server = self._server
        if server.is_chat:
            raise UnsupportedError("The server has no /v1/completions, which could score a prompt.")
        for reference in self._whole:
            # Some servers give the logprobs of a sample after its temperature.
            if reference.body["temperature"] or all(token.logprob is None for token in reference.tokens):
                continue
            echo, tokens = self._rescored(reference)
            if len(tokens) < len(reference.tokens):
                check.limit("Some text splits into other tokens when it is sent back. It was compared up to there.")
            if any(token.logprob is not None for token in tokens):
                shared = replace(reference, tokens=reference.tokens[: len(tokens)])
                self._judge(check, replace(echo, text=reference.text, tokens=tokens), shared, across_forms=True)
                check.ran = True
        if not check.ran and not check.limits:
            check.limit("The server gives no logprobs.")

    def _rescored(self, reply: Reply) -> tuple[Reply, list[Token]]:
        """The echo, and the reply's tokens with its logprobs, as far as it has the same tokens."""
        token_ids = [token.id for token in reply.tokens if token.id is not None]
        if reply.prompt_token_ids and len(token_ids) == len(reply.tokens):
            echo, scored = self._echo(reply.prompt_token_ids + token_ids)
            pairs = list(zip(reply.tokens, scored[len(reply.prompt_token_ids) :], strict=False))
        else:
            _, prompt = self._echo(reply.body["prompt"])
            echo, scored = self._echo(reply.body["prompt"] + reply.text)
            pairs = list(takewhile(_spelled_alike, zip(prompt + reply.tokens, scored, strict=False)))
            pairs = pairs[len(prompt) :]
        return echo, [made._replace(logprob=again.logprob) for made, again in pairs]

    def _echo(self, prompt: str | list[int]) -> tuple[Reply, list[Token]]:
        """With the tokens of the prompt alone."""
        try:
            echo = self._server.ask(self._server.cold(self._server.body(prompt, 1, echo=True)))
        except ServerError as error:
            if error.status == 500 and "echo" in str(error).partition("status 500")[2]:  # So llama.cpp once refused it.
                raise UnsupportedError("The server gives no logprobs for a prompt: it refuses echo.") from None
            raise
        if len(echo.tokens) <= 1:
            raise UnsupportedError("The server gives no logprobs for a prompt: it ignores echo.")
        if len(echo.tokens) - (echo.prompt_tokens or 0) not in (0, 1):
            raise UnsupportedError("The server's token counts do not show where the prompt ends in an echo.")
        return echo, echo.tokens[: echo.prompt_tokens]

    def _drafts(self, check: Check) -> None:
        """On free text a lookup may well miss. So a drafter fails only on replies that repeat what came before."""
        server, check.unit = self._server, "drafts"
        if "drafts" not in server.counters():
            raise UnsupportedError("/metrics has no spec_decode counters: no drafter runs, or it is not counted there.")
        total, certain, bodies = Counter[str](), Counter[str](), []
        for cycle in _CYCLES:
            prompt = self._fitting(("Go on repeating this:" if server.is_chat else "") + cycle * 5, _CYCLE_TOKENS)
            before = server.counters()
            reply = server.ask(server.cold(server.body(prompt, _CYCLE_TOKENS)))
            tokens = reply.output_tokens or len(reply.tokens)
            since = self._counted_since(before, "generated", tokens - 1)
            if "generated" in before and abs(since["generated"] - tokens) > tokens / 4:
                check.limit("Some counts were left out, as /metrics counted other requests or another replica.")
                continue
            total += since
            if _repeats(prompt, reply.text):
                certain += since
                bodies.append(reply.body)
        check.count = total["drafts"]
        if check.count:
            self.acceptance_length = 1 + total["accepted"] / check.count
            check.seen = f"{total['accepted']:,} tokens were accepted in {check.count:,} drafts."
        if server.counters()["alarm"]:
            check.ran = check.failed = True
            check.seen = "The server's own alarm says that its model drafter's drafts are not accepted."
        elif certain["drafts"] >= _LEAST_DRAFTS and certain["accepted"] < _LEAST_ACCEPTED * certain["drafts"]:
            check.ran = check.failed = True
        elif check.count and total["accepted"] >= _LEAST_ACCEPTED * check.count:
            check.ran = True
        elif check.count:
            check.limit("Too few drafts were for text that repeats, and only there must a drafter be right.")
        elif not check.limits:
            check.limit("No draft was made: no drafter runs, or it chose not to draft.")
        if check.failed:
            counters = server.counters_command()
            check.commands = [counters, *map(server.command, bodies[:1]), counters] if bodies else [counters]

    def _counted_since(self, before: Counter[str], name: str, least: int) -> Counter[str]:
        """A server may count a step a moment after it has sent the reply."""
        for _ in range(_COUNTER_POLLS):
            since = self._server.counters() - before
            if name not in before or since[name] >= least:
                break
            time.sleep(0.05)
        return since

    def _again(self, reply: Reply, **fields: Any) -> Reply:
        return self._server.ask(self._server.cold(reply.body | fields))

    def _judge(
        self,
        check: Check,
        found: Reply,
        reference: Reply,
        across_forms: bool = False,
        bodies: Sequence[Body] = (),
        beside: Sequence[Body] = (),
    ) -> None:
        """`bodies` show a difference, if the two requests do not. `beside` ran at the same time as `found`."""
        comparison = compare(check.name, check.count, found, reference, across_forms)
        check.count += 1
        check.limit(comparison.limit)
        if difference := comparison.difference:
            only_logprobs = difference.kind == "logprobs"
            if not check.failed or not (only_logprobs or check.text_differs):
                *earlier, last = map(self._server.command, bodies or (reference.body, found.body))
                others = [f"{self._server.command(body)} >/dev/null &" for body in beside]
                check.first_difference, check.commands = difference, [*earlier, *others, last + "; wait" * bool(others)]
            check.failed = True
            check.only_logprobs_differ += only_logprobs
            check.text_differs += not only_logprobs
            check.largest_logprob_difference = max(check.largest_logprob_difference, comparison.gap)
        check.same = not check.failed

    def _diary(self, characters: int) -> str:
        days = (
            f"On day {day} we walked {day * 7 % 23 + 4} miles and saw {day % 5 + 2} herons. " for day in range(1, 99)
        )
        return self._fitting("".join(days)[:characters], 4 * _REPLY_TOKENS).rpartition(". ")[0] + ". After that"

    def _fitting(self, text: str, reserve: int) -> str:
        """No token is shorter than a character of ASCII."""
        return text[: max(64, self._server.context - reserve - 1)] if self._server.context else text


def _spelled_alike(pair: tuple[Token, Token]) -> bool:
    """A part of a character has no spelling of its own, so it shows nothing."""
    one, other = pair
    return one.text == other.text and "\ufffd" not in (one.text or "")


def _interleaved(replies: Sequence[Reply]) -> int:
    """How many of the streams took turns with another one."""

    def turns(one: Reply, other: Reply) -> int:
        return sum(bisect(other.arrivals, start) < bisect(other.arrivals, end) for start, end in pairwise(one.arrivals))

    return sum(any(turns(one, other) >= _INTERLEAVINGS for other in replies if other is not one) for one in replies)


def _repeats(prompt: str, reply: str, span: int = 16) -> bool:
    """Whether nearly every stretch of the reply had come before."""
    text = prompt + reply
    known = [text.find(text[at : at + span]) < at for at in range(len(prompt), len(text) - span)]
    return len(known) >= span and sum(known) >= 0.9 * len(known)
