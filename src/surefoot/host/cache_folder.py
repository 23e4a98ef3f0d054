"""The user's cache folder: files that can be made again, within a limit of size, shared by the user's processes."""

import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from surefoot.errors import ConfigError

FOLDER_VARIABLE = "SUREFOOT_CACHE_DIR"
LIMIT_VARIABLE = "SUREFOOT_CACHE_GIB"
DEFAULT_LIMIT_GIB = 16
SPARE_DISK_BYTES = 4 << 30
_SECONDS_TO_WAIT = 120  # For another process that is writing.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.[a-z]+")  # Nothing else is ever counted or removed.


def limit_bytes() -> int:
    given = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GIB)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", given):
        raise ConfigError(f"{LIMIT_VARIABLE} must be a number of GiB, or 0 to turn the cache off, not {given!r}.")
    return int(float(given) * 2**30)


class CacheFolder:
    """Whatever goes wrong is an `OSError`. A file's name is a SHA-256 in hex, and a suffix."""

    def __init__(self, topic: str, limit: int) -> None:
        self.path = _root() / topic
        self._limit = limit
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise OSError(errno.EPERM, "Other users can write to it", str(self.path))

    def open(self, name: str) -> BinaryIO | None:
        """It is not removed to make room while it is open or mapped."""
        try:
            file = (self.path / name).open("rb", buffering=0)
        except FileNotFoundError:
            return None
        if os.fstat(file.fileno()).st_uid != os.geteuid():  # A folder above may not be private.
            file.close()
            raise OSError(errno.EPERM, "It belongs to another user", str(self.path / name))
        with suppress(OSError):  # A read-only folder still serves what it has.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.utime(file.fileno())
        return file

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def writing(self, name: str, size: int, wait_seconds: float = _SECONDS_TO_WAIT) -> Iterator[BinaryIO | None]:
        """The file appears whole or not at all. It is None if another process has just written it."""
        with self._alone(wait_seconds):
            if (self.path / name).exists():
                yield None
                return
            partial = self.path / "partial"
            partial.unlink(missing_ok=True)  # Left by a process that was killed.
            self._make_room(size)
            try:
                with open(partial, "xb", opener=_open_privately) as file:
                    yield file
                partial.replace(self.path / name)
            finally:
                partial.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """The least recently used go first, and none goes unless that makes enough room."""
        files = [(path.stat(), path) for path in self.path.iterdir() if _OWN_FILE.fullmatch(path.name)]
        over_limit = size + sum(status.st_size for status, _ in files) - self._limit
        over_disk = size + SPARE_DISK_BYTES - shutil.disk_usage(self.path).free
        lacking, unused = max(over_limit, over_disk), []
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if lacking > 0 and not _is_in_use(path):
                lacking -= status.st_size
                unused.append(path)
        if lacking > 0:
            full = f"Less than {SPARE_DISK_BYTES >> 30} GiB of the disk would stay free"
            reason = full if over_disk > over_limit else f"{LIMIT_VARIABLE} leaves no room beside the files in use"
            raise OSError(errno.ENOSPC, reason, str(self.path))
        for path in unused:
            path.unlink(missing_ok=True)

    @contextmanager
    def _alone(self, wait_seconds: float) -> Iterator[None]:
        with open(self.path / "lock", "ab", opener=_open_privately) as lock:
            deadline = time.monotonic() + wait_seconds
            while not _take(lock):
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, "Another process is still writing to it", str(self.path))
                time.sleep(0.05)
            yield


def _root() -> Path:
    if given := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(given))  # noqa: PTH111  (pathlib's raises on an unknown ~user)
    caches = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))  # noqa: PTH111
    if not caches.is_absolute():
        raise OSError(errno.ENOENT, "The user has no cache folder", str(caches))
    return caches / "surefoot"


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _take(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_in_use(path: Path) -> bool:
    with path.open("r+b") as file:  # NFS gives this lock only to a writer.
        return not _take(file)
