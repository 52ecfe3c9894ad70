"""Temporary files that are removed even when a signal ends the process, with no `finally`."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
# Each path, with the process that made it: a fork must not remove its parent's.
_temporary: dict[Path, int] = {}


@contextlib.contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """Remove a file or folder when the block ends, or when a signal ends the process in it."""
    in_main = threading.current_thread() is threading.main_thread()
    # A handler of the user's own decides for itself whether the process ends.
    taken = [n for n in _ENDING_SIGNALS if in_main and signal.getsignal(n) == signal.SIG_DFL]
    _temporary[path] = os.getpid()
    for number in taken:
        signal.signal(number, _clean_up_and_end)
    try:
        yield path
    finally:
        _remove(path)
        del _temporary[path]
        for number in taken:
            if signal.getsignal(number) is _clean_up_and_end:
                signal.signal(number, signal.SIG_DFL)


def temp_root() -> Path:
    """The system's temporary folder, created again if it was removed after Python found it."""
    root = Path(tempfile.gettempdir())
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder, which is removed even after a SIGKILL."""
    folder = Path(tempfile.mkdtemp(prefix="explorer-", dir=temp_root()))
    # `read` returns when the pipe closes, which is when this process dies.
    janitor_command = ["/bin/sh", "-c", 'read line; rm -rf -- "$0"', str(folder)]
    with (
        temporary(folder),
        subprocess.Popen(janitor_command, stdin=subprocess.PIPE, start_new_session=True) as janitor,
    ):
        try:
            yield folder
        finally:
            janitor.kill()


def _clean_up_and_end(number: int, _: object) -> None:
    for path, owner in list(_temporary.items()):
        if owner == os.getpid():
            _remove(path)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    # A container's first process ignores a signal that it has no handler for.
    os._exit(128 + number)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
