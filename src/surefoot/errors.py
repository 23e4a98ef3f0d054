"""The errors that Surefoot raises on purpose. Each message is one line that names the cause and the remedy."""

import logging
from functools import cache


class SurefootError(Exception):
    """The base of every error below."""


class ConfigError(SurefootError, ValueError):
    """The options cannot be honoured, on this machine or with this model."""


class CheckpointError(ConfigError):
    """The model's files are missing, damaged or of a kind that is not supported."""


class RequestError(SurefootError, ValueError):
    """One request is invalid. Nothing else is affected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class CaptureError(SurefootError, RuntimeError):
    """A graph would not give the answer of the eager step, or a batch that of one row, so the engine does not start."""


class EngineError(SurefootError, RuntimeError):
    """A step failed, or the engine has stopped."""


class UnavailableError(EngineError):
    """No engine core could be started, or the request was aborted. It may be sent again."""


def public_cause(error: BaseException) -> str:
    """For an error that several clients get. A kernel's or a library's message may quote one client's tokens."""
    return str(error) if isinstance(error, SurefootError) else f"{type(error).__name__}. The log has the details."


def one_line(error: BaseException) -> str:
    """Another library's message, fit to be quoted inside one of ours."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


@cache
def warn_once(log: logging.Logger, message: str) -> None:
    """For what is taken in place of an error. Each message is kept, so none may quote a client's text."""
    log.warning(message)
