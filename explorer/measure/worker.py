"""A child process that holds one object and answers calls on it, each within a time limit."""

import contextlib
import inspect
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from explorer.errors import MachineFault
from explorer.measure import pickling
from explorer.record.leftovers import temp_root

# Importing torch takes long on a cold or busy machine, and is not the model's doing.
_STARTUP_SECONDS = 300.0
_LONGEST_OUTPUT = 20_000
_CHILD = Path(__file__).with_name("child.py")


class ChildFailed(Exception):
    """`output` is what the child wrote meanwhile: the runtime gives its reasons only there."""

    def __init__(
        self, message: str, output: str, traceback: str = "", *, died: bool = False
    ) -> None:
        super().__init__(message)
        self.output, self.traceback, self.died = output, traceback, died


class ChildHung(ChildFailed):
    pass


class Worker:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._output = tempfile.TemporaryFile("a+b", dir=temp_root())  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, _CHILD, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                # Its own session keeps Ctrl-C from it, and lets us end whatever it starts.
                start_new_session=True,
            )
        self._channel = Connection(ours.detach())
        self._ready = False
        # A child that is already gone is found out by the first request.
        with contextlib.suppress(ConnectionError):
            self._channel.send((sys.argv, list(map(os.path.abspath, sys.path)), _module_folders()))

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return not self._channel.closed

    def hold(self, factory: Callable[..., Any], *args: Any) -> None:
        """Make `factory(*args)` in the child, in place of what it held."""
        self._request("hold", factory, args, max(self.timeout, _STARTUP_SECONDS))

    def ask(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return self._request("ask", method, args, timeout or self.timeout)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._request("call", function, args, self.timeout)

    def close(self) -> None:
        if self.alive:
            self._end()
        self._output.close()

    def kill(self) -> None:
        """Safe from any thread: the one waiting for an answer sees the child die."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _end(self) -> int:
        self.kill()
        self._channel.close()
        return self._process.wait()

    def _request(self, kind: str, target: Any, args: Any, timeout: float) -> Any:
        message = pickling.dumps((kind, target, args))
        if not self._ready:
            self._await_start()
        start = os.fstat(self._output.fileno()).st_size
        try:
            self._channel.send_bytes(message)
            succeeded, result = self._receive(timeout, start)
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            raise ChildFailed(_how_it_ended(self._end()), self._since(start), died=True) from None
        if not succeeded:
            raise ChildFailed(result[0], self._since(start), result[1])
        return result

    def _await_start(self) -> None:
        """The child has seen nothing of the model yet, so a failure now is the machine's."""
        try:
            self._receive(_STARTUP_SECONDS, 0)
        except (EOFError, ConnectionError, ChildHung):
            self._end()
            last_words = self._since(0).strip().rpartition("\n")[2]
            raise MachineFault(f"a child process did not start. {last_words}".strip()) from None
        self._ready = True

    def _receive(self, timeout: float, start: int) -> Any:
        if not self._channel.poll(timeout):
            self._end()
            message = (
                f"It did not finish within {timeout:g} s and was stopped; `timeout` sets the limit."
            )
            raise ChildHung(message, self._since(start), died=True)
        return pickle.loads(self._channel.recv_bytes())

    def _since(self, start: int) -> str:
        end = os.fstat(self._output.fileno()).st_size
        start = max(start, end - _LONGEST_OUTPUT)
        return os.pread(self._output.fileno(), end - start, start).decode(errors="replace")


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


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return f"The process exited with status {status}."
    name = signal.Signals(-status).name
    hint = " The machine may have run out of memory." if name == "SIGKILL" else ""
    return f"The process was killed by {name} ({signal.strsignal(-status)}).{hint}"
