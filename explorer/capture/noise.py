"""Keeps upstream's logging, warnings and prints in the record and off the screen.

Imports neither torch nor ExecuTorch, so that it can cover importing them.
"""

import contextlib
import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall

# Vulkan logs a line for each op it skips, and export prints whole graphs.
MAX_LINES = 2000
MAX_LINE_LENGTH = 2000


class Log:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._dropped = 0

    def add(self, text: str) -> None:
        if len(self._lines) < MAX_LINES:
            self._lines.append(text.rstrip()[:MAX_LINE_LENGTH])
        else:
            self._dropped += 1

    def lines(self) -> tuple[str, ...]:
        return (*self._lines, *([f"… and {self._dropped} more"] if self._dropped else []))


class _Diverted(io.TextIOBase):
    """Outlives the block as a plain relay: a log handler created meanwhile keeps hold of it."""

    def __init__(self, stream: TextIO, divert: Callable[[str], bool]) -> None:
        self._stream = stream
        self._divert = divert

    def write(self, text: str) -> int:
        return len(text) if self._divert(text) else self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(ValueError):
            self._stream.flush()

    def fileno(self) -> int:
        return self._stream.fileno()


@contextlib.contextmanager
def logged(log: Log, *, hide: bool) -> Iterator[None]:
    """Copy this thread's log records to `log`. With `hide`, take its prints and warnings too."""
    thread: int | None = threading.get_ident()

    def handle(call: UpstreamCall, entry: logging.LogRecord) -> None:
        ours = threading.get_ident() == thread
        if ours:
            with contextlib.suppress(Exception):  # A malformed log call is logging's to report.
                log.add(f"{entry.levelname} {entry.name}: {entry.getMessage()}")
        if not (ours and hide):
            call()

    def divert(text: str) -> bool:
        ours = threading.get_ident() == thread
        if ours and text.strip():
            log.add(text)
        return ours

    def show_warning(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        log.add(f"{category.__name__}: {message}")

    with Hooks() as hooks:
        hooks.wrap(targets.LOG_RECORD, handle)
        if hide:
            hooks.enter_context(root_logger_restored())
            hooks.set(warnings, "showwarning", show_warning)
            hooks.set(sys, "stdout", _Diverted(sys.stdout, divert))
            hooks.set(sys, "stderr", _Diverted(sys.stderr, divert))
        try:
            yield
        finally:
            thread = None


@contextlib.contextmanager
def root_logger_restored() -> Iterator[None]:
    """Importing Vulkan's partitioner sets the root level, and `logging.info` adds a handler."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers


def silenced() -> contextlib.AbstractContextManager[None]:
    """For imports and side work whose output belongs to no run."""
    return logged(Log(), hide=True)
