"""The packages that only audio needs."""

from importlib.util import find_spec

from surefoot.errors import RequestError

_MODULES = ("av", "soxr", "python_multipart")


def missing_extra() -> str | None:
    """What to tell the user, if one is missing."""
    if all(map(find_spec, _MODULES)):
        return None
    return "Audio needs the extra `audio`, which is not installed. Run: pip install 'surefoot[audio]'"


def require_extra() -> None:
    if message := missing_extra():
        raise RequestError(message)
