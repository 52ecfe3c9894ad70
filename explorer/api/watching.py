"""`watch`: records the user's own lowering code, unchanged."""

from typing import TYPE_CHECKING, Any

from explorer import backends
from explorer.api.exploring import checked_settings, checked_stage
from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.capture.noise import silenced
from explorer.measure import machine
from explorer.record.run import STAGES

if TYPE_CHECKING:
    from explorer.capture.lowering import Lowering


def watch(until: str | None = None, *, progress: bool = True, **settings: Any) -> "Watch":
    """Record each lowering inside a `with` block; verify and benchmark them when it ends.

    The block's own code always runs in full: `until` only leaves out `verify` or `benchmark`.
    `settings` are `explore`'s `tolerance`, `timeout`, `contenders`, `threads`,
    `benchmark_seconds` and `profile`.
    """
    return Watch(checked_stage(until), progress, settings)


class Watch:
    def __init__(self, until: str, progress: bool, settings: dict[str, Any]) -> None:
        self._until = max(until, "emit", key=STAGES.index)
        self._progress, self._settings = progress, checked_settings(**settings)
        self._watcher: Any = None
        self._finished: list[Run] = []

    @property
    def runs(self) -> list[Run]:
        """One for each lowering, in order."""
        return [*self._finished, *(Run(each.record.copy()) for each in self._lowerings())]

    @property
    def run(self) -> Run | None:
        """The last run, or None if nothing was lowered."""
        return next(reversed(self.runs), None)

    def _lowerings(self) -> list["Lowering"]:
        return list(self._watcher.lowerings) if self._watcher else []

    def __enter__(self) -> "Watch":
        if self._watcher:
            raise RuntimeError("this watch() is already in use; make another")
        machine.warn_about_pair()
        with silenced():
            from explorer.api.job import new_record
            from explorer.capture import helper_frames
            from explorer.capture.lowering import Lowering
            from explorer.capture.watcher import Watcher

        def start() -> "Lowering":
            return Lowering(new_record("model"), lambda *_: None, driven=False, until=self._until)

        self._watcher = Watcher(start, backends).__enter__()
        helper_frames.install(self._watcher)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watcher.close()
        lowerings, self._watcher = self._lowerings(), None
        interrupted = kind is KeyboardInterrupt
        for lowering in lowerings:
            self._finish(lowering, measure=not interrupted)
            interrupted |= lowering.record.interrupted
            self._finished.append(Run(lowering.record))

    def _finish(self, lowering: "Lowering", *, measure: bool) -> None:
        from explorer.api import job
        from explorer.api.subject import Subject
        from explorer.measure import stages
        from explorer.measure.reference import Reference

        if not lowering.programs:
            return
        subject, record = Subject(dict(lowering.programs), None, None, None, ()), lowering.record
        passes = lowering.transform_passes
        recipe = job.make_recipe(
            [next(iter(chosen.values())) for chosen in lowering.rounds if chosen] or "portable",
            None,
            (),
            compile_config=lowering.compile_config,
            backend_config=lowering.backend_config,
            transform_passes=passes[0] if len(passes) == 1 else passes or None,
        )
        record.title, record.options = subject.title, recipe.options_shown()
        with ProgressLine(self._progress) as lowering.progress, job.failure_is_a_result(lowering):
            if measure:
                stages.measure(
                    lowering, Reference(None, lowering.programs), subject.inputs, self._settings
                )
        job.write_scripts(record, recipe, list(lowering.programs))
