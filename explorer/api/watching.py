"""`watch`: records the user's own lowering code, unchanged."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.arguments import Settings
from explorer.capture.log_capture import silenced
from explorer.devices import machine
from explorer.errors import unknown
from explorer.pipeline.preparing import checked_settings, checked_stage

if TYPE_CHECKING:
    from explorer.capture.watcher import Watcher

_SETTINGS = [each.name for each in dataclasses.fields(Settings) if each.name != "always_ranks"]


def watch(until: str | None = None, *, progress: bool = True, **settings: Any) -> "Watch":
    """Record each lowering inside a `with` block; verify and benchmark them when it ends.

    The block's own code always runs in full: `until` only leaves out `verify` or `benchmark`.
    `settings` are the arguments of `explore` that say how to measure and judge, such as
    `tolerance`, `timeout`, `threads` and `metric`.
    """
    if strangers := [name for name in settings if name not in _SETTINGS]:
        raise unknown("argument of watch:", strangers[0], ("until", "progress", *_SETTINGS))
    return Watch(checked_stage(until), progress, settings)


class Watch:
    """What `watch` returns: the context manager, and then its runs."""

    def __init__(self, until: str, progress: bool, settings: dict[str, Any]) -> None:
        self._until, self._progress = until, progress
        self._settings = checked_settings(**settings)
        self._watcher: Watcher | None = None
        self._finished: list[Run] = []

    @property
    def runs(self) -> list[Run]:
        """One for each lowering, in order."""
        under_way = self._watcher.observations if self._watcher else []
        return [*self._finished, *(Run(each.record.copy()) for each in under_way)]

    @property
    def run(self) -> Run | None:
        """The last run, or None if nothing was lowered."""
        return next(reversed(self.runs), None)

    def __enter__(self) -> "Watch":
        if self._watcher:
            raise RuntimeError("this watch() is already in use; make another")
        machine.warn_about_pair()
        with silenced():
            from explorer.pipeline import watched

        self._watcher = watched.start_watching(self._until)
        for gap in self._watcher.blind_spots:
            warnings.warn(f"{gap} Run `et-explorer doctor`.", RuntimeWarning, stacklevel=2)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        from explorer.pipeline import watched

        assert self._watcher is not None
        watcher, self._watcher = self._watcher, None
        watcher.close()
        interrupted = kind is KeyboardInterrupt
        for observation in watcher.observations:
            with ProgressLine(self._progress) as line:
                until = "emit" if interrupted else self._until
                watched.finish(observation, self._settings, until, line)
            interrupted = interrupted or observation.record.interrupted
            self._finished.append(Run(observation.record))
