"""Takes a subject through the stages. Importing this imports torch and ExecuTorch."""

import contextlib
import datetime
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig

from explorer.analysis import findings
from explorer.analysis.index import Index
from explorer.api.subject import Subject
from explorer.backends import driver, fixes
from explorer.backends.calls import Given
from explorer.backends.recipe import Recipe, choices
from explorer.capture import exporting
from explorer.capture.file_parts import write_files
from explorer.capture.lowering import Lowering, Progress
from explorer.capture.noise import silenced
from explorer.capture.watcher import ONE_AT_A_TIME
from explorer.measure import machine, stages
from explorer.measure.reference import Reference
from explorer.measure.settings import Settings
from explorer.record.run import Label, Record

_LABELS = {
    "xnnpack": ("XNNPACK", "#0072b2"),
    "vulkan": ("Vulkan", "#cc79a7"),
    "aoti": ("AOTInductor", "#009e73"),
    "cuda": ("CUDA", "#56b4e9"),
    "metal": ("Metal", "#d55e00"),
}
_CONFIG_TYPES = {"compile_config": EdgeCompileConfig, "backend_config": ExecutorchBackendConfig}


def make_recipe(backend: Any, options: Any, fix_names: Any, **configs: Any) -> Recipe:
    """`configs` are `compile_config`, `transform_passes` and `backend_config`."""
    for name, kind in _CONFIG_TYPES.items():
        if not isinstance(configs.get(name), kind | None):
            raise TypeError(
                f"{name} must be an {kind.__name__}, not {type(configs[name]).__name__}"
            )
    passes = configs.get("transform_passes")
    if not (isinstance(passes, list | tuple | dict | None) or hasattr(passes, "passes")):
        raise TypeError(
            "transform_passes must be a list of passes, a dict of lists or a pass manager, not "
            f"{type(passes).__name__}"
        )
    given = {name: Given(name, value) for name, value in configs.items() if value is not None}
    named = [fix_names] if isinstance(fix_names, str) else () if fix_names is None else fix_names
    return fixes.applied(Recipe(choices(backend, options), **given), named)  # type: ignore[arg-type]


def new_record(title: str) -> Record:
    created = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    labels = {name: Label(*label) for name, label in _LABELS.items()}
    return Record(title, created, machine.versions(), machine.describe(), labels=labels)


@contextlib.contextmanager
def failure_is_a_result(lowering: Lowering) -> Iterator[None]:
    record = lowering.record
    try:
        yield
    except KeyboardInterrupt:
        if not record.interrupted:
            waiting = (
                s.stage for s in record.stages.values() if s.status == "running" or not s.reached
            )
            record.set_stage(next(waiting, "benchmark"), "interrupted", "interrupted")
    except Exception:
        if not record.failure:
            raise


@contextlib.contextmanager
def _old_objects_set_aside() -> Iterator[None]:
    """Python's full collections walk all that torch has loaded: a tenth of a lowering's time."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        # The lowering's graphs are cyclic and hold weights: collect them while that is cheap.
        gc.collect()
        gc.unfreeze()


def write_scripts(record: Record, recipe: Recipe, methods: list[str]) -> None:
    with silenced():
        record.scripts = {"": recipe.script(methods)}
        for fix in {finding.fix for finding in findings.proposed(Index(record)) if finding.fix}:
            # A fix that this recipe cannot take, or already has, is not offered.
            with contextlib.suppress(ValueError):
                if fix not in recipe.fixes:
                    record.scripts[fix] = fixes.applied(recipe, [fix]).script(methods)


class Job:
    """One subject, which may be lowered many times. What can be reused from the last time is."""

    def __init__(self, subject: Subject, settings: Settings, pte: Path | None = None) -> None:
        self.subject, self.settings, self.pte = subject, settings, pte
        self.quiet_machine: Callable[[], Any] = contextlib.nullcontext
        self._exported_before = False
        self._last: tuple[Lowering, Recipe] | None = None

    def run(self, recipe: Recipe, until: str, progress: Progress) -> Record:
        with _old_objects_set_aside():
            return self._run(recipe, until, progress)

    def _run(self, recipe: Recipe, until: str, progress: Progress) -> Record:
        lowering = Lowering(new_record(self.subject.title), progress, driven=True, until=until)
        with failure_is_a_result(lowering), ONE_AT_A_TIME:
            if (
                self._last
                and until not in ("export", "decompose")
                and driver.can_retag(*self._last, recipe)
            ):
                lowering = self._from_edge(self._last[0], lowering)
        record = lowering.record
        record.backends, record.options, record.fixes = (
            recipe.names,
            recipe.options_shown(),
            recipe.fixes,
        )
        with failure_is_a_result(lowering), ONE_AT_A_TIME:
            if not record.interrupted:
                self._lower(lowering, recipe)
                self._write_program(lowering)
                reference = Reference(self.subject.module, self.subject.programs)
                stages.measure(
                    lowering, reference, self.subject.inputs, self.settings, self.quiet_machine
                )
        if lowering.at_edge:
            self._last = (lowering.at_edge, recipe)
        write_scripts(record, recipe, list(self.subject.inputs))
        return record

    def _from_edge(self, at_edge: Lowering, fresh: Lowering) -> Lowering:
        lowering = at_edge.fork()
        lowering.progress, lowering.until, lowering.at_edge = fresh.progress, fresh.until, at_edge
        lowering.record.created = fresh.record.created
        for stage in map(lowering.record.stage, ("export", "decompose")):
            detail = stage.detail.removesuffix(", reused")
            lowering.record.change_stage(stage.stage, seconds=0.0, detail=detail, reused=True)
        return lowering

    def _lower(self, lowering: Lowering, recipe: Recipe) -> None:
        subject = self.subject
        if lowering.edge:
            driver.retag(lowering, recipe)
        else:
            how = (
                "reused"
                if self._exported_before
                else ""
                if subject.module is not None
                else "already exported"
            )
            if not subject.programs:
                assert subject.module is not None
                program = exporting.export(
                    lowering, subject.module, *subject.inputs["forward"][0], subject.dynamic_shapes
                )
                subject.programs, self._exported_before = {"forward": program}, True
            driver.lower(lowering, subject.programs, recipe, how)
        if "cuda" in recipe.names:
            from explorer.measure.preview import preview

            preview(lowering, recipe)

    def _write_program(self, lowering: Lowering) -> None:
        if self.pte and lowering.emitted:
            with lowering.attempting("emit", f"writing {self.pte.name}", watch_passes=False):
                write_files(lowering.emitted, self.pte)
