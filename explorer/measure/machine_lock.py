"""Lets a sweep's points lower side by side, and be timed alone, across processes on one machine."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from explorer.record.leftovers import temp_root


class MachineLock:
    """Shared while inside `with`. The system drops it if the process dies."""

    def __enter__(self) -> "MachineLock":
        path = temp_root() / f"executorch-explorer-{os.getuid()}.lock"
        self._file = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        fcntl.flock(self._file, fcntl.LOCK_SH)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._file)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_UN)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_SH)
