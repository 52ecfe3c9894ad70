"""The other end of `Launcher`, and of each `Worker` that it starts.

It is run by its path, so that no file in the working folder stands in for a module that it needs.
"""

import contextlib
import ctypes
import importlib.machinery
import os
import pickle
import resource
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
# Elsewhere, system libraries such as Metal do not work in a fork.
_FORK_CAN_SERVE = sys.platform == "linux"


class _AsInParent:
    """Finds each module that the parent has where the parent did, whatever now comes before it."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        folder = self._folders.get(name)
        return importlib.machinery.PathFinder.find_spec(name, [folder]) if folder else None


@contextlib.contextmanager
def _importing_as_parent(channel: Connection) -> Iterator[None]:
    sys.argv, sys.path, folders = channel.recv()
    sys.meta_path.insert(0, finder := _AsInParent(folders))
    importlib.invalidate_caches()
    yield
    sys.meta_path.remove(finder)


def _answer(channel: Connection) -> None:
    from explorer.devices.host import pickling

    held: Any = None
    channel.send_bytes(pickle.dumps(None))
    while True:
        try:
            message = channel.recv_bytes()
        except EOFError:
            return
        try:
            kind, target, args = pickle.loads(message)
            result = None
            if kind == "hold":
                held = None
                held = target(*args)
            else:
                result = (getattr(held, target) if kind == "ask" else target)(*args)
            reply = pickling.dumps((True, result))
        except (Exception, SystemExit) as error:
            reply = pickle.dumps(
                (False, (f"{type(error).__name__}: {error}", traceback.format_exc()))
            )
        channel.send_bytes(reply)


def serve(descriptor: int, launcher: int) -> None:
    """Be a worker, until the channel closes."""
    if sys.platform == "linux":
        # Native code that hangs never sees the channel close, so let the kernel end an orphan.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        return  # It died before the line above.
    with _importing_as_parent(channel := Connection(descriptor)):
        importlib.import_module("torch")
        _answer(channel)


def launch(descriptor: int) -> None:
    """Fork a worker for each request, and end it when its lifeline closes. It runs no model."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Connection(os.dup(descriptor)) as channel, _importing_as_parent(channel):
        if _FORK_CAN_SERVE:
            importlib.import_module("explorer.devices.host.contenders")
    requests = socket.socket(fileno=descriptor)
    workers: dict[socket.socket, int] = {}
    while True:
        for ready in select.select([requests, *workers], [], [])[0]:
            if ready is not requests:
                _end(ready, workers.pop(ready))
            elif given := socket.recv_fds(requests, 1, 4)[1]:
                lifeline = socket.socket(fileno=given.pop())
                workers[lifeline] = _fork([requests, lifeline, *workers], *given)
            else:
                for lifeline, pid in workers.items():
                    _end(lifeline, pid)
                os._exit(0)


def _fork(not_its_own: list[socket.socket], channel: int, output: int, folder: int) -> int:
    launcher = os.getpid()
    if (pid := os.fork()) == 0:
        for each in not_its_own:
            each.close()
        _become_worker(launcher, channel, output, folder)
    for descriptor in (channel, output, folder):
        os.close(descriptor)
    return pid


def _become_worker(launcher: int, channel: int, output: int, folder: int) -> NoReturn:
    try:
        # Its own session lets us end whatever it starts.
        os.setsid()
        os.fchdir(folder)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.set_inheritable(channel, not _FORK_CAN_SERVE)
        if not _FORK_CAN_SERVE:
            os.execv(sys.executable, [sys.executable, __file__, str(channel), str(launcher)])
        serve(channel, launcher)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end(lifeline: socket.socket, pid: int) -> None:
    """Kill a worker and all that it started, and report its exit status."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with lifeline, contextlib.suppress(OSError):
        lifeline.send(str(status).encode())


if __name__ == "__main__":
    if len(sys.argv) == 2:
        launch(int(sys.argv[1]))
    else:
        serve(int(sys.argv[1]), int(sys.argv[2]))
