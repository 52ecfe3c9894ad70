"""The time that one run's searches share."""

import time


class OutOfTime(Exception):
    """A search was about to make another lowering, and `search_seconds` had run out."""


class Budget:
    """`search_seconds`, counted from when a search first asks."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadline: float | None = None

    def has_time(self) -> bool:
        if self._deadline is None:
            self._deadline = time.monotonic() + self.seconds
        return time.monotonic() < self._deadline

    def check(self) -> None:
        if not self.has_time():
            raise OutOfTime
