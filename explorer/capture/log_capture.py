"""Keeps upstream's logging, warnings and prints in the record and off the screen.

Imports neither torch nor ExecuTorch, so that it can cover importing them.
"""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from explorer.capture import targets
from explorer.capture.hooks import ONE_AT_A_TIME, Hooks, UpstreamCall
from explorer.util.interrupts import imports_uninterrupted

# Vulkan logs a line for each op it skips, and export prints whole graphs.
MAX_LINES = 2000
MAX_LINE_LENGTH = 2000


class Log:
    """A run's captured output, cut to a limited number and length of lines."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._dropped = 0

    def __len__(self) -> int:
        return len(self._lines) + self._dropped

    def add(self, text: str) -> None:
        """Append a message, or only count it once the log is full."""
        if len(self._lines) < MAX_LINES:
            self._lines.append(text.rstrip()[:MAX_LINE_LENGTH])
        else:
            self._dropped += 1

    def lines(self) -> tuple[str, ...]:
        """The messages, and a last line that says how many were dropped, if any were."""
        return (*self._lines, *([f"… and {self._dropped} more"] if self._dropped else []))


class _Diverted:
    """A stand-in for a stream, which offers each text to `divert` before writing it.

    It outlives the block as a plain relay: a log handler created meanwhile keeps hold of it.
    """

    def __init__(self, stream: TextIO, divert: Callable[[str], bool]) -> None:
        self._stream = stream
        self._divert = divert

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def write(self, text: str) -> int:
        is_taken = isinstance(text, str) and self._divert(text)
        return len(text) if is_taken else self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with contextlib.suppress(ValueError):
            self._stream.flush()


@contextlib.contextmanager
def logged(log: Log, *, hide: bool) -> Iterator[None]:
    """Copy this thread's log records to `log`. With `hide`, take its prints and warnings too.

    Upstream is imported and called only inside such blocks, so they also guard its imports.
    """
    thread: int | None = threading.get_ident()

    def handle(call: UpstreamCall, entry: logging.LogRecord) -> None:
        ours = threading.get_ident() == thread
        # torch's structured trace logs a record with no text for each new symbol.
        if ours and entry.msg != "":
            with contextlib.suppress(Exception):  # A malformed log call is logging's to report.
                log.add(f"{entry.levelname} {entry.name}: {entry.getMessage()}")
        if not (ours and hide):
            call()

    def divert(text: str) -> bool:
        ours = threading.get_ident() == thread
        if ours and text.strip():
            log.add(text)
        return ours

    def show_warning(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not divert(f"{category.__name__}: {message}"):
            show_as_usual(message, category, *args, **kwargs)

    with imports_uninterrupted(), ONE_AT_A_TIME, Hooks() as hooks:
        show_as_usual = warnings.showwarning
        hooks.wrap(targets.LOG_RECORD, handle)
        if hide:
            hooks.enter_context(root_logger_restored())
            hooks.set(warnings, "showwarning", show_warning)
            for name in ("stdout", "stderr"):
                hooks.enter_context(_stream_diverted(name, divert))
        try:
            yield
        finally:
            thread = None


@contextlib.contextmanager
def _stream_diverted(name: str, divert: Callable[[str], bool]) -> Iterator[None]:
    stream = getattr(sys, name)
    stand_in = stream and _Diverted(stream, divert)
    setattr(sys, name, stand_in)
    try:
        yield
    finally:
        # A stream that the model or another thread has set meanwhile is theirs to undo.
        if getattr(sys, name) is stand_in:
            setattr(sys, name, stream)


@contextlib.contextmanager
def root_logger_restored() -> Iterator[None]:
    """Restore the root logger's level and handlers after the block.

    Importing Vulkan's partitioner sets the root level, and `logging.info` adds a handler.
    """
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers


def silenced() -> contextlib.AbstractContextManager[None]:
    """Discard the block's logging, warnings and prints, for work that belongs to no run."""
    return logged(Log(), hide=True)
