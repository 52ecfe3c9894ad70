"""A child process that holds one object and answers calls on it, each within a time limit."""

import contextlib
import os
import pickle
import socket
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

from explorer.devices.device import RunFailed, RunTimedOut, death
from explorer.devices.host import child, pickling
from explorer.devices.host.launcher import has_hung_up, launcher, output_file, send_import_paths
from explorer.errors import MachineFault

# Importing torch takes long on a cold or busy machine, and is not the model's doing.
_STARTUP_SECONDS = 300.0
_LONGEST_OUTPUT = 20_000


class Worker:
    """A handle on one child process, which starts and imports `modules` in the background.

    A request raises `RunFailed` if it raises in the child or the child dies, and `RunTimedOut`
    after `timeout` seconds.
    """

    def __init__(self, timeout: float, modules: Sequence[str] = ()) -> None:
        self.timeout = timeout
        self._launcher, self._output = launcher(modules), output_file()
        ours, theirs = socket.socketpair()
        with theirs:
            self._lifeline = self._launcher.start(theirs, self._output)
        self._channel = Connection(ours.detach())
        self._started = self._ready = False
        send_import_paths(self._channel)
        with contextlib.suppress(ConnectionError):
            self._channel.send_bytes(pickling.dumps(("call", child.import_ahead, (modules,))))

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        """Whether the child is usable, as far as is known. A death shows at the next request."""
        return not self._channel.closed

    def close_if_dead(self) -> None:
        """Close the worker if its child died while idle, so that no model is blamed for that."""
        if has_hung_up(self._channel.fileno()):
            self.close()

    def hold(self, factory: Callable[..., Any], *args: Any) -> None:
        """Make `factory(*args)` in the child, and keep it there in place of any earlier object."""
        self._request("hold", factory, args, max(self.timeout, _STARTUP_SECONDS))

    def ask(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        """Call a method of the object that the child holds, and return the result."""
        return self._request("ask", method, args, timeout or self.timeout)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function in the child, and return the result."""
        return self._request("call", function, args, self.timeout)

    def wait_until_idle(self) -> None:
        """Wait for the child to start and import. Raises `RunFailed` if an import kills it."""
        if self._ready:
            return
        if not self._started:
            self._await_start()
        self._exchange(None, _STARTUP_SECONDS)
        self._ready = True

    def close(self) -> None:
        """End the child, and discard its output."""
        if self.alive:
            self._end()
        self._output.close()

    def kill(self) -> None:
        """Kill the child, from any thread. A thread that awaits an answer gets `RunFailed`."""
        self._lifeline.cut()

    def _end(self) -> int:
        self.kill()
        self._channel.close()
        with contextlib.closing(self._lifeline):
            # The launcher answers nothing until it has imported torch.
            return self._lifeline.exit_status() if self._started else 0

    def _request(self, kind: str, target: Any, args: Any, timeout: float) -> Any:
        message = pickling.dumps((kind, target, args))
        self.wait_until_idle()
        return self._exchange(message, timeout)

    def _exchange(self, message: bytes | None, timeout: float) -> Any:
        """Send a message and return the answer. With no message, take an earlier one's answer."""
        start = _size(self._output)
        try:
            if message:
                self._channel.send_bytes(message)
            succeeded, result = self._receive(timeout, start)
        except (EOFError, ConnectionError):
            raise death(self._end(), _written(self._output, start)) from None
        if not succeeded:
            raise RunFailed(result[0], _written(self._output, start), result[1])
        return result

    def _await_start(self) -> None:
        """Wait for the child's first message.

        It has no model yet, so a failure is the machine's.
        """
        try:
            self._receive(_STARTUP_SECONDS, 0)
        except (EOFError, ConnectionError, RunTimedOut):
            self._end()
            words = _written(self._output, 0) or _written(self._launcher.output, 0)
            last_words = words.strip().rpartition("\n")[2]
            raise MachineFault(f"a child process did not start. {last_words}".strip()) from None
        self._started = True

    def _receive(self, timeout: float, start: int) -> Any:
        if not self._channel.poll(timeout):
            self._end()
            raise RunTimedOut(timeout, _written(self._output, start))
        return pickle.loads(self._channel.recv_bytes())


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _written(file: IO[bytes], since: int) -> str:
    end = _size(file)
    start = max(since, end - _LONGEST_OUTPUT)
    return os.pread(file.fileno(), end - start, start).decode(errors="replace")
