"""Delays Ctrl-C during imports, since a half-imported package stays broken until a restart."""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_RETRY_SECONDS = 0.01


@contextlib.contextmanager
def imports_uninterrupted() -> Iterator[None]:
    """Hold a Ctrl-C until any import begun in the block has ended. A second one is not held."""
    previous = signal.getsignal(signal.SIGINT)
    in_main = threading.current_thread() is threading.main_thread()
    if not (in_main and callable(previous)) or isinstance(previous, _Handler):
        yield
        return
    # The block may itself run inside an import, as a script's top level does.
    handler = _Handler(previous, _import_depth(sys._getframe()))
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        try:
            handler.close()
        finally:
            if signal.getsignal(signal.SIGINT) is handler:
                signal.signal(signal.SIGINT, previous)


class _Handler:
    """Passes SIGINT on, or during an import sends it again a moment later."""

    def __init__(self, previous: Callable[[int, FrameType | None], Any], depth: int) -> None:
        self._previous, self._depth = previous, depth
        self._retry: threading.Timer | None = None
        self._was_resent = self._is_closed = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_second = self._retry is not None and not self._was_resent
        if self._retry:
            self._retry.cancel()
        self._retry, self._was_resent = None, False
        if is_second or self._is_closed or _import_depth(frame) <= self._depth:
            self._previous(number, frame)
            return
        self._retry = threading.Timer(_RETRY_SECONDS, self._resend)
        self._retry.start()

    def close(self) -> None:
        """Wait for a signal that is still held, which is then passed on."""
        self._is_closed = True
        if retry := self._retry:
            retry.join()

    def _resend(self) -> None:
        self._was_resent = True
        # Only a real signal ends a wait, as for a child's answer.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _import_depth(frame: FrameType | None) -> int:
    callers = traceback.walk_stack(frame) if frame else ()
    return sum(each.f_code.co_filename == "<frozen importlib._bootstrap>" for each, _ in callers)
