"""A request's grammar, and the threads that compute its masks."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from surefoot.sampling_params import GrammarSource
from surefoot.structured_output.matcher import GrammarMatcher, Mask, Trigger, allows, only_token
from surefoot.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from surefoot.structured_output.compiler import GrammarCompiler

_FIRST_SETBACK = 4
_SETBACK_FACTOR = 4
_FORCING_MEMORY = 16  # In steps.

Result = TypeVar("Result")


class MaskSource(Protocol):
    """What `GrammarMatcher` is to a `Grammar`."""

    @property
    def followed(self) -> int: ...

    @property
    def failure(self) -> str | None: ...

    @property
    def group(self) -> object:
        """The masks of one group are made one at a time. All choices of a request are in one."""

    @property
    def group_bytes(self) -> int:
        """The memory of the compiled grammar that its group shares."""

    def masks(self, first: int, tokens: Sequence[int], drafts: Sequence[int]) -> list[Mask]: ...


class _FairPool:
    """Groups take turns, a job each, so that the many choices of one request do not hold up the next request."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._jobs: dict[object, deque[tuple[Future[Any], Callable[[], object]]]] = {}
        self._lock = threading.Lock()

    def submit(self, group: object, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            jobs = self._jobs.setdefault(group, deque())
            jobs.append((future, work))
            if len(jobs) == 1:
                self._pool.submit(self._take_turn, group)
        return future

    def _take_turn(self, group: object) -> None:
        jobs = self._jobs[group]
        future, work = jobs[0]
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # A panic in llguidance is no Exception.
                future.set_exception(error)
        with self._lock:
            jobs.popleft()
            if jobs:
                self._pool.submit(self._take_turn, group)
            else:
                del self._jobs[group]


class MaskThreads:
    """Slow grammars have threads of their own, so that they keep no other from its masks."""

    def __init__(self) -> None:
        self.fast = _FairPool(max(2, min(8, (os.cpu_count() or 1) // 2)), "surefoot-masks")
        self.slow = _FairPool(2, "surefoot-slow-masks")


class Grammar:
    """Only the engine's thread uses it.

    A request is put into a step before its masks exist, as they depend on the step that is still running. After they
    have been late, it is slow for some tokens: it takes no drafts, and sits steps out until its next mask is there.
    """

    def __init__(self, matcher: MaskSource, threads: MaskThreads, prompt_len: int, is_strict: bool) -> None:
        """One that is not strict only bans a few tokens, so drafts are about as good without its help."""
        self.is_strict = is_strict
        self._matcher = matcher
        self._threads = threads
        self._prompt_len = prompt_len
        self._job: Future[list[Mask]] | None = None
        self._ready_for: int | None = None  # The length for which `_job` was begun ahead of its step.
        self._helping: list[Future[Any]] = []  # Jobs for drafts, which go on if the step does not wait for them.
        self._steps_since_missed = _FORCING_MEMORY
        self._slow_tokens = 0
        self._setback = 0

    @property
    def is_slow(self) -> bool:
        return self._slow_tokens > 0

    @property
    def wants_forced_drafts(self) -> bool:
        """Whether it has lately forced a token that no drafter had. Free text has none, and a lookup knows old ones."""
        return self._steps_since_missed < _FORCING_MEMORY

    def has_mask(self, token_ids: list[int]) -> bool:
        """For a slow request with no sample in flight. It has the mask made if that has not begun."""
        if not all(job.done() for job in [*self._helping, self._job] if job):
            return False
        if self._ready_for == len(token_ids):
            return True
        self._job = self._threads.slow.submit(self._matcher.group, partial(self._masks_after(token_ids, ()), ()))
        self._ready_for = len(token_ids)
        return False

    def masks(self, token_ids: list[int], unsettled: Sequence[int], drafts: Sequence[int]) -> Future[list[Mask]]:
        if self._job is None or not self.is_slow:
            work = partial(self._masks_after(token_ids, unsettled), drafts)
            self._job = self._threads.fast.submit(self._matcher.group, work)
        self._ready_for = None
        return self._job

    def draft_masks(self, token_ids: list[int], unsettled: Sequence[int], drafts: Sequence[int]) -> Future[list[Mask]]:
        """Neither this nor `better_drafts` is for a slow request."""
        return self._help(partial(self._masks_after(token_ids, unsettled), drafts))

    def better_drafts(
        self, token_ids: list[int], unsettled: Sequence[int], drafts: Sequence[int], most: int, deadline: float
    ) -> Future[list[int]]:
        """The tokens that are forced, and between them those of `drafts` that are allowed."""
        return self._help(partial(_better_drafts, self._masks_after(token_ids, unsettled), drafts, most, deadline))

    def note_masks(self, masks: Sequence[Mask], drafts: Sequence[int] | None) -> None:
        """Those of the positions that had room for a draft, and the drafters' drafts: None after a prompt."""
        forced = (only_token(mask) for mask in masks) if self.is_strict else ()
        made = drafts or ()
        if any(token is not None and token not in made[place : place + 1] for place, token in enumerate(forced)):
            # Nothing could have drafted a reply's first token, so that earns only one look.
            self._steps_since_missed = _FORCING_MEMORY - 1 if drafts is None else 0
        else:
            self._steps_since_missed += 1

    def note_arrival(self, late: bool) -> None:
        if late:
            self._slow_tokens = self._setback = max(_FIRST_SETBACK, self._setback * _SETBACK_FACTOR)
        elif self.is_slow:
            self._slow_tokens -= 1
        else:
            self._setback = max(0, self._setback - 1)

    def _help(self, work: Callable[[], Result]) -> Future[Result]:
        job = self._threads.fast.submit(self._matcher.group, work)
        self._helping = [*(each for each in self._helping if not each.done()), job]
        return job

    def _masks_after(self, token_ids: list[int], unsettled: Sequence[int]) -> Callable[[Sequence[int]], list[Mask]]:
        # After a preemption the matcher may have followed tokens that were dropped.
        first = min(self._matcher.followed, len(token_ids) - self._prompt_len)
        return partial(self._matcher.masks, first, [*token_ids[self._prompt_len + first :], *unsettled])


def _better_drafts(
    masks_after: Callable[[Sequence[int]], list[Mask]], drafts: Sequence[int], most: int, deadline: float
) -> list[int]:
    better: list[int] = []
    while len(better) < most and time.monotonic() < deadline:
        if len(masks := masks_after(better)) == len(better):
            return better[:-1]  # It is the end of the reply, which the target samples anyway.
        guess = drafts[len(better)] if len(drafts) > len(better) else None
        forced = only_token(masks[-1])
        if (token := guess if forced is None else forced) is None or not allows(masks[-1], token):
            return better
        if token != guess:
            drafts = ()
        better.append(token)
    return [*better, *drafts[len(better) : most]]


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._threads = MaskThreads()
        self._first_use = threading.Lock()
        self._triggers: dict[int, Trigger] = {}

    def matchers(
        self, source: GrammarSource, allowed: Mask, after_token: int | None, cache_salt: str | None
    ) -> Callable[[], GrammarMatcher]:
        """Compiles the grammar. The result makes a matcher for each reply."""
        with self._first_use:
            compiler = self._compiler
        grammar = compiler.compile(source, cache_salt)
        trigger = None if after_token is None else self._trigger(after_token)
        return lambda: GrammarMatcher(grammar, allowed, trigger)

    def for_reply(self, matcher: MaskSource, prompt_len: int, is_strict: bool) -> Grammar:
        return Grammar(matcher, self._threads, prompt_len, is_strict)

    def _trigger(self, token: int) -> Trigger:
        if token not in self._triggers:
            spellings = [self._tokenizer.token_bytes(each) for each in range(self._vocab_size)]
            self._triggers[token] = Trigger(token, spellings, self._eos_token_ids)
        return self._triggers[token]

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from surefoot.structured_output.compiler import GrammarCompiler

        return GrammarCompiler(self._tokenizer, self._vocab_size, self._eos_token_ids)
