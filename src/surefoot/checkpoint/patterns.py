"""Matches regular expressions that come from a file, in a process of its own, for which this file is the script.

`re` holds the GIL and cannot be stopped. The regex package has a timeout, but can take gigabytes to compile twenty
characters, and RE2 lacks the lookaheads that adapters use.
"""

import json
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

MOST_CPU_SECONDS = 2.0
MOST_BYTES = 1 << 30

Found = tuple[int, dict[str, str | None]]  # Which pattern, and its named groups.


def first_matches(patterns: Sequence[str], texts: Sequence[str], whole: bool) -> list[Found | None]:
    """For each text, the first pattern that matches all of it, or its start. A ValueError says why it cannot be."""
    if not patterns:
        return [None] * len(texts)
    job = json.dumps([patterns, texts, whole, MOST_CPU_SECONDS]).encode()
    done = subprocess.run([sys.executable, "-I", "-S", __file__], input=job, capture_output=True, check=False)
    if done.returncode:
        raise ValueError(f"takes over {MOST_CPU_SECONDS:g} s or {MOST_BYTES >> 30} GiB to match")
    if isinstance(found := json.loads(done.stdout), str):
        raise ValueError(f"has an invalid regular expression ({found})")
    return [each and (each[0], each[1]) for each in found]


def _match(patterns: list[str], texts: list[str], whole: bool, seconds: float) -> list[Found | None] | str:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # Which ends the process.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    with suppress(ValueError, OSError):  # macOS has no such limit, and a lower one may be set.
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    try:
        matchers = [each.fullmatch if whole else each.match for each in map(re.compile, patterns)]
    except (re.error, OverflowError, RecursionError) as error:
        return str(error)[:200]
    return [
        next(((index, match.groupdict()) for index, each in enumerate(matchers) if (match := each(text))), None)
        for text in texts
    ]


if __name__ == "__main__":
    json.dump(_match(*json.load(sys.stdin)), sys.stdout)
