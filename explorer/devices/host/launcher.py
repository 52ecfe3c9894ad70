"""A process that imports torch once, and forks each child in milliseconds.

It is the one process that is kept between runs. It runs no model and imports none of the user's
code, so every child starts clean.
"""

import contextlib
import inspect
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from explorer.util.tempfiles import temp_root

_CHILD = Path(__file__).with_name("child.py")
_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)


class Launcher:
    """A handle on the launcher process, which ends with this object or with this process.

    Attributes:
        output: What the launcher has printed, which says why if it did not start.
    """

    def __init__(self) -> None:
        self.output = output_file()
        self._made_with = _inherited()
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, _CHILD, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[theirs.fileno()],
                # Its own session keeps Ctrl-C from it.
                start_new_session=True,
            )
        weakref.finalize(self, _end, os.getpid(), self._process, self._requests, self.output)
        with Connection(os.dup(self._requests.fileno())) as channel:
            send_import_paths(channel)

    def is_current(self) -> bool:
        """Whether the launcher is alive, and has this process's present environment and limits."""
        return self._made_with == _inherited() and self._process.poll() is None

    def start(self, channel: socket.socket, output: IO[bytes]) -> "Lifeline":
        """Ask for a child. This does not wait, even while torch is still being imported."""
        ours, theirs = socket.socketpair()
        folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        descriptors = [channel.fileno(), output.fileno(), folder, theirs.fileno()]
        # If the launcher is gone, the child's first request finds that out.
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._requests, [b"."], descriptors)
        os.close(folder)
        return Lifeline(ours)


class Lifeline:
    """A socket to the launcher, which kills the matching child when the socket closes."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def cut(self) -> None:
        """Have the child killed. It is safe from any thread."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def exit_status(self) -> int:
        """Wait for the status of a child after `cut`. If the launcher died, that is SIGKILL's."""
        return int(self._end.recv(8) or -signal.SIGKILL)

    def close(self) -> None:
        """Close the socket, which also ends the child."""
        self._end.close()


_kept: Launcher | None = None
_choosing = threading.Lock()


def launcher() -> Launcher:
    """The running launcher, or a new one if there is none or it is out of date."""
    global _kept
    with _choosing:
        if _kept is None or not _kept.is_current():
            _kept = Launcher()
        return _kept


def output_file() -> IO[bytes]:
    """A temporary file with no name, to take a process's standard output and error."""
    return tempfile.TemporaryFile("a+b", dir=temp_root())


def send_import_paths(channel: Connection) -> None:
    """Send `sys.argv` and the import paths, so that the other end imports the same files."""
    # A process that is already gone is found out by the first request.
    with contextlib.suppress(ConnectionError):
        channel.send((sys.argv, list(map(os.path.abspath, sys.path)), _module_folders()))


def _inherited() -> tuple[Any, ...]:
    """The state that a new process would inherit, and that torch may read when it is imported."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
    limits = list(map(resource.getrlimit, _LIMITS))
    return os.getpid(), sys.executable, dict(os.environ), cores, limits


def _end(
    owner: int, process: "subprocess.Popen[bytes]", requests: socket.socket, output: IO[bytes]
) -> None:
    # A fork of this process has a copy of the object, and does not own the launcher.
    if owner == os.getpid():
        process.kill()
        process.wait()
    requests.close()
    output.close()


def _module_folders() -> dict[str, str]:
    """The folder from which each top-level module was imported."""
    folders = {}
    for name, module in sys.modules.copy().items():
        # A lazy module imports on any attribute access.
        spec = None if "." in name else inspect.getattr_static(module, "__spec__", None)
        if isinstance(spec, ModuleSpec) and spec.has_location and spec.origin:
            is_package = spec.submodule_search_locations is not None
            folders[name] = str(Path(spec.origin).absolute().parents[int(is_package)])
    return folders
