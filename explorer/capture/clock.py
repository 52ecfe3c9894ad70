"""Time that is charged to one name at a time, because upstream's stages nest and interleave."""

import contextlib
import time
from collections.abc import Callable, Iterator


class Clock:
    def __init__(self, charge: Callable[[str, float], None]) -> None:
        self._charge = charge
        self._names: list[str] = []
        self._since = 0.0

    @property
    def current(self) -> str | None:
        return self._names[-1] if self._names else None

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        self.settle()
        self._names.append(name)
        try:
            yield
        finally:
            self.settle()
            self._names.pop()

    def switch(self, name: str) -> None:
        """Charge the rest of the innermost `running` block to another name."""
        self.settle()
        self._names[-1] = name

    def settle(self) -> None:
        now = time.perf_counter()
        if self._names:
            self._charge(self._names[-1], now - self._since)
        self._since = now
