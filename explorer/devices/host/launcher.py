"""A process that imports torch once, and forks each child in milliseconds.

It is kept between runs, with one fork of it that has also imported the latest model's installed
libraries. They run no model and import none of the user's code, so every child starts clean.
"""

import contextlib
import inspect
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from explorer.devices.host import child
from explorer.util.tempfiles import temp_root

_CHILD = Path(child.__file__)
_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)


class Launcher:
    """A handle on a launcher process, which ends with this object or with this process.

    Args:
        parent: The launcher to fork it from. With none it is a new process.
        modules: What a fork is to import.

    Attributes:
        output: What the launcher has printed, which says why if it did not start.
    """

    def __init__(self, parent: "Launcher | None" = None, modules: Sequence[str] = ()) -> None:
        # Holding the parent keeps its process, without which this one would end.
        self._parent, self.output = parent, output_file()
        self._made_with = _inherited(), _files_of(modules)
        self._requests, theirs = socket.socketpair()
        with theirs:
            if parent:
                self._end = parent.start(theirs, self.output, child.LAUNCHER).close
            else:
                self._end = _new_process(theirs, self.output)
        weakref.finalize(self, _end, os.getpid(), self._end, self._requests, self.output)
        with Connection(os.dup(self._requests.fileno())) as channel:
            send_import_paths(channel)
            if parent:
                with contextlib.suppress(ConnectionError):
                    channel.send(list(modules))

    def is_current(self, modules: Sequence[str] = ()) -> bool:
        """Whether it is alive, with these modules and this process's environment and limits."""
        if self._made_with != (_inherited(), _files_of(modules)):
            return False
        if is_dead := has_hung_up(self._requests.fileno()):
            # A worker may hold this object for long, and the process would stay a zombie.
            self._end()
        return not is_dead

    def start(
        self, channel: socket.socket, output: IO[bytes], role: bytes = child.WORKER
    ) -> "Lifeline":
        """Ask for a child. This does not wait, even while torch is still being imported."""
        ours, theirs = socket.socketpair()
        folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        descriptors = [channel.fileno(), output.fileno(), folder, theirs.fileno()]
        # If the launcher is gone, the child's first request finds that out.
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._requests, [role], descriptors)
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
_with_modules: Launcher | None = None
_choosing = threading.Lock()


def launcher(modules: Sequence[str] = ()) -> Launcher:
    """The running launcher that has these modules, or a new one if it is missing or out of date."""
    global _kept, _with_modules
    with _choosing:
        if _kept is None or not _kept.is_current():
            _kept, _with_modules = Launcher(), None
        if not (modules and child.FORK_CAN_SERVE):
            return _kept
        if _with_modules is None or not _with_modules.is_current(modules):
            _with_modules = Launcher(_kept, modules)
        return _with_modules


def has_hung_up(descriptor: int) -> bool:
    """Whether the other end of a socket has been closed."""
    watching = select.poll()
    watching.register(descriptor, select.POLLHUP)
    return bool(watching.poll(0))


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


def _files_of(modules: Sequence[str]) -> list[tuple[str, float]]:
    """Each module's file, and when it was written: one may be edited and reloaded."""
    paths = (getattr(sys.modules.get(name), "__file__", None) or name for name in modules)
    return [(each, os.path.getmtime(each) if os.path.exists(each) else 0) for each in paths]


def _new_process(requests: socket.socket, output: IO[bytes]) -> Callable[[], None]:
    """Start the launcher's program, and return a function that ends it."""
    process = subprocess.Popen(
        [sys.executable, _CHILD, str(requests.fileno())],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[requests.fileno()],
        # Its own session keeps Ctrl-C from it.
        start_new_session=True,
    )

    def end() -> None:
        process.kill()
        process.wait()

    return end


def _end(owner: int, end: Callable[[], None], requests: socket.socket, output: IO[bytes]) -> None:
    # A fork of this process has a copy of the object, and does not own the launcher.
    if owner == os.getpid():
        end()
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
