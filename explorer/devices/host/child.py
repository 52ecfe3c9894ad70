"""The main program of the launcher process, and of each process that it forks.

It is run by its path, so that no file in the working folder shadows a module that it needs.
"""

import contextlib
import ctypes
import functools
import importlib.machinery
import os
import pickle
import resource
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
# On other systems, libraries such as Metal do not work in a fork, so the worker is executed anew.
FORK_CAN_SERVE = sys.platform == "linux"
# The requests that a launcher takes.
WORKER, LAUNCHER = b"w", b"l"


class _AsInParent:
    """An import finder that takes each of the parent's modules from where the parent found it."""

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


def import_ahead(modules: list[str]) -> None:
    """Import these modules. The request that needs one meets any error again, and reports it."""
    for module in modules:
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(module)


def _end_with(launcher: int) -> None:
    if sys.platform == "linux":
        # Native code that hangs never sees the channel close, so let the kernel end an orphan.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(0)  # The launcher died before that signal was set.


def serve(descriptor: int, launcher: int) -> None:
    """Run as a worker: answer requests until the channel closes."""
    _end_with(launcher)
    with _importing_as_parent(channel := Connection(descriptor)):
        importlib.import_module("torch")
        _answer(channel)


def launch(descriptor: int) -> None:
    """Run as the launcher: import torch, and fork a process for each request."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Connection(os.dup(descriptor)) as channel, _importing_as_parent(channel):
        if FORK_CAN_SERVE:
            importlib.import_module("explorer.devices.host.contenders")
    _take_requests(descriptor, can_serve=FORK_CAN_SERVE)


def _become_launcher(descriptor: int, launcher: int) -> None:
    """Run as a second launcher, which has also imported the modules that it is sent."""
    _end_with(launcher)
    with Connection(os.dup(descriptor)) as channel, _importing_as_parent(channel):
        modules = channel.recv()
        # A fork hangs in OpenMP if its parent has used OpenMP's threads.
        importlib.import_module("torch").set_num_threads(1)
        import_ahead(modules)
    # A thread that an import started would be missing from a fork.
    _take_requests(descriptor, can_serve=threading.active_count() == 1)


def _become_worker(channel: int, launcher: int, *, can_serve: bool) -> None:
    # Its own session lets us end whatever it starts.
    os.setsid()
    os.set_inheritable(channel, not can_serve)
    if not can_serve:
        os.execv(sys.executable, [sys.executable, __file__, str(channel), str(launcher)])
    serve(channel, launcher)


def _take_requests(descriptor: int, *, can_serve: bool) -> NoReturn:
    """Fork a process for each request, and kill it when its lifeline closes."""
    roles: dict[bytes, Callable[[int, int], None]] = {
        WORKER: functools.partial(_become_worker, can_serve=can_serve),
        LAUNCHER: _become_launcher,
    }
    requests = socket.socket(fileno=descriptor)
    forks: dict[socket.socket, int] = {}
    while True:
        for ready in select.select([requests, *forks], [], [])[0]:
            if ready is not requests:
                _end(ready, forks.pop(ready))
                continue
            role, given, *_ = socket.recv_fds(requests, 1, 4)
            if not given:
                for lifeline, pid in forks.items():
                    _end(lifeline, pid)
                os._exit(0)
            lifeline = socket.socket(fileno=given.pop())
            forks[lifeline] = _fork(roles[role], [requests, lifeline, *forks], *given)


def _fork(
    become: Callable[[int, int], None],
    inherited: list[socket.socket],
    channel: int,
    output: int,
    folder: int,
) -> int:
    launcher = os.getpid()
    if (pid := os.fork()) == 0:
        try:
            for each in inherited:
                each.close()
            os.fchdir(folder)
            os.dup2(output, 1)
            os.dup2(output, 2)
            become(channel, launcher)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    for descriptor in (channel, output, folder):
        os.close(descriptor)
    return pid


def _end(lifeline: socket.socket, pid: int) -> None:
    """Kill a fork and all that it started, and report its exit status."""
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
