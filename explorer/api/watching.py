"""`watch`: records the user's own lowering code, unchanged."""

import warnings
from typing import TYPE_CHECKING, Any

from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.arguments import Arguments
from explorer.arguments.signatures import passes_on
from explorer.capture.log_capture import silenced
from explorer.devices import machine

if TYPE_CHECKING:
    from explorer.capture.watcher import Watcher


@passes_on("watch")
def watch(until: str | None = None, **arguments: Any) -> "Watch":
    """Record each lowering inside a `with` block; verify and benchmark them when it ends.

    Args:
        until: "emit" or "verify", to leave out the later stages. The block always runs in full.
    """
    return Watch(Arguments(None, until=until, **arguments))


class Watch:
    """The context manager that `watch` returns, which holds the runs that it has recorded."""

    def __init__(self, arguments: Arguments) -> None:
        self._until, self._progress = arguments.last_stage, arguments.progress
        self._settings = arguments.settings
        self._watcher: Watcher | None = None
        self._finished: list[Run] = []

    @property
    def runs(self) -> list[Run]:
        """One run for each lowering, in order."""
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

        self._watcher, self._quantizations = watched.start_watching(self._until)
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
        for seen in () if interrupted else self._quantizations.failed:
            self._finished.append(Run(watched.failed_calibration(seen, self._settings)))
        del self._quantizations
