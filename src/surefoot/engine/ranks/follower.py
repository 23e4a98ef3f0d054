"""The process of a rank other than 0. It reads its place and the options from standard input."""

import json
import os
import sys
import threading
import traceback
from typing import NoReturn

from surefoot.backends.collector import collect_rarely
from surefoot.engine.options import EngineOptions
from surefoot.errors import SurefootError


def main() -> NoReturn:
    collect_rarely()
    from surefoot.backends.devices import open_backend
    from surefoot.backends.links import Meeting, Place
    from surefoot.backends.rank_group import RankGroup
    from surefoot.engine.assembly import Sources, assemble_on
    from surefoot.runner.mirror import follow

    brief = json.loads(sys.stdin.buffer.readline())
    place, group = Place(**brief["place"]), None
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def fail(error: Exception) -> NoReturn:
        if not isinstance(error, SurefootError):
            traceback.print_exception(error)
        if group and not group.lost:
            group.tell_failure(str(error))
        # Rank 0 speaks for the ranks beside it.
        if group is None or place.rank >= place.local_size:
            print(f"rank {place.rank}: {error}", file=sys.stderr, flush=True)
        os._exit(1)

    try:
        options = EngineOptions.from_keywords(brief["model"], brief["options"])
        backend = open_backend(options.device, place.local_size)
        group = RankGroup(Meeting(place, None, lambda: None), backend.device, fail)
        follow(assemble_on(backend, group, Sources(options)).runner, group)
    except Exception as error:
        fail(error)
    # Not a plain exit, which would wait for collectives that will never finish.
    os._exit(0)


def _end_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


if __name__ == "__main__":
    main()
