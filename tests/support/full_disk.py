import resource
from contextlib import contextmanager


@contextmanager
def files_limited_to(size):
    """The system then takes a write up to that size and refuses the rest, as on a disk that fills."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
