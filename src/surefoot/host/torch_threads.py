"""The number of threads that plain torch uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surefoot.host.machine import thread_count


def use_threads(count: int | None) -> None:
    """By default one a core. torch's own default knows nothing of a container's quota."""
    torch.set_num_threads(count or thread_count())


@contextmanager
def single_threaded() -> Iterator[None]:
    """torch's bits vary with its number of threads, and small ops crawl when those share busy cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
