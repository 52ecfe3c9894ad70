"""Lowers and measures one model with any number of recipes."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from explorer.capture import exporting
from explorer.capture.file_parts import write_files
from explorer.capture.hooks import ONE_AT_A_TIME, observing
from explorer.capture.noise import silenced
from explorer.capture.observation import Observation
from explorer.capture.stages import Progress, StageReporter, no_progress
from explorer.fx.model_state import generators_restored
from explorer.measure import machine
from explorer.pipeline import driving, finishing, preview, racing, shortcuts
from explorer.pipeline.children import Children
from explorer.pipeline.diagnosis import other_export
from explorer.pipeline.driving import StopAfter
from explorer.pipeline.quantizing import stage as quantize_stage
from explorer.pipeline.racing import InMemory, KeptProgram
from explorer.pipeline.reuse import Checkpoint
from explorer.pipeline.settings import Settings
from explorer.pipeline.workload import Workload
from explorer.recipe.recipe import Recipe
from explorer.record.leftovers import temp_root
from explorer.record.measurements import Timing
from explorer.record.run import Failure, Record


class Experiment:
    """One model and its inputs. It is exported once, and each run reuses what it can of the last.

    Args:
        pte: Where each run writes its program.

    Attributes:
        timing_turn: Held while timing, so that a sweep's other points can wait.
        children: If set, its runs use these and leave them running.
        keeps_programs: Whether `last_program` holds what the latest run emitted.
    """

    def __init__(self, workload: Workload, settings: Settings, pte: Path | None = None) -> None:
        self.workload, self.settings, self.pte = workload, settings, pte
        self.keeps_programs = False
        self.last_program: InMemory | None = None
        self.children: Children | None = None
        self.timing_turn: finishing.TimingTurn = contextlib.nullcontext
        self._checkpoint: Checkpoint | None = None
        self._backend_setup: dict[str, dict[Any, Any]] = defaultdict(dict)

    def run(self, recipe: Recipe, until: str, progress: Progress = no_progress) -> Record:
        """Take the model as far as `until`. A failure or a Ctrl-C gives a partial record."""
        return self.observe(recipe, until, progress).record

    def observe(self, recipe: Recipe, until: str, progress: Progress) -> Observation:
        """As `run`, with the graphs that the lowering made."""
        quantize_stage.check(self.workload, recipe)
        if recipe.strict is None:
            recipe = dataclasses.replace(recipe, strict=self.workload.strict)
        driver = StopAfter(until)
        record = machine.new_record(self.workload.title)
        record.chosen = self.workload.chosen
        if recipe.quantizing or self.workload.reference:
            record.add_stage("quantize")
        record.backends, record.fixes = recipe.names, recipe.fixes
        record.options, record.passes_to_skip = recipe.options_shown(), recipe.skipped_passes
        record.idle_options = recipe.idle_options()
        for backend in recipe.backends:
            backend.add_label(record)
        observation = Observation(StageReporter(record, progress), driver)
        with (
            ONE_AT_A_TIME,
            generators_restored(),
            shortcuts.old_objects_set_aside(),
            Children(self.settings.timeout) as own,
        ):
            children = self.children or own
            if driver.wants("verify"):
                children.start_ahead(self.workload.module, timed=driver.wants("benchmark"))
            with driving.ending_in_the_record(observation):
                if self._checkpoint and driver.wants("tag") and self._checkpoint.serves(recipe):
                    observation = self._checkpoint.resumed(observation)
            if not observation.record.interrupted:
                with driving.ending_in_the_record(observation):
                    self._lower(observation, recipe, driver)
            quantize_stage.explain_eager_mode(observation.record, self.workload)
            self._try_other_exports(observation, recipe)
            if driver.at_edge:
                self._checkpoint = Checkpoint(driver.at_edge, recipe)
            finishing.finish(
                observation,
                recipe,
                self.workload,
                self.settings,
                until,
                self.timing_turn,
                children,
            )
        emitted = self.keeps_programs and observation.artefacts.emitted
        self.last_program = InMemory(emitted) if emitted else None
        return observation

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        """For many runs in a row: they share their children, and none writes the `.pte`."""
        before = self.settings, self.pte, self.keeps_programs
        for calibration in self.workload.calibration.values():
            calibration.keep_for_later_runs()
        with Children(self.settings.timeout) as self.children:
            self.settings = dataclasses.replace(self.settings, always_ranks=False)
            self.pte, self.keeps_programs = None, True
            try:
                yield
            finally:
                self.settings, self.pte, self.keeps_programs = before
                self.children = None

    def race(self, programs: Sequence[KeptProgram]) -> list[list[Timing]]:
        """Time these programs of its runs in turn."""
        with Children(self.settings.timeout) as own, silenced():
            children = self.children or own
            children.wait_until_idle()
            return racing.race(programs, self.workload, self.settings, children.worker("program"))

    def _try_other_exports(self, observation: Observation, recipe: Recipe) -> None:
        record = observation.record

        def lowered(workload: Workload, other: Recipe, until: str) -> Record:
            observation.stages.progress(record, "trying another way to export")
            driver = StopAfter(until)
            trial = Observation(StageReporter(Record()), driver)
            with driving.ending_in_the_record(trial):
                Experiment(workload, self.settings)._lower(trial, other, driver)
            if trial.record.interrupted:
                raise KeyboardInterrupt
            return trial.record

        # With quantisation, a failure after export may be of its making.
        if recipe.quantizing and record.stage("export").status == "ok":
            return
        plain = dataclasses.replace(recipe, quantizing=None)
        with (
            driving.ending_in_the_record(observation),
            observing(record, "export", "Other ways to export"),
            silenced(),
        ):
            if failure := other_export.explained(record, self.workload, plain, lowered):
                record.revise_failure(failure)

    def _lower(self, observation: Observation, recipe: Recipe, driver: StopAfter) -> None:
        temp_root()  # ExecuTorch's serialiser writes there.
        if not observation.artefacts.edge:
            self._export(observation, recipe)
            if quantize_stage.applies(observation, recipe, self.workload):
                observation.record.add_stage("quantize")
                if driver.wants("quantize"):
                    quantize_stage.run(observation, recipe, self.workload, self.settings)
        with shortcuts.in_lowering(recipe, self._backend_setup, observation.record):
            driving.lower(observation, recipe, driver)
        preview.if_device_is_absent(observation, recipe, driver.until)
        if self.pte and observation.artefacts.emitted:
            _write_program(observation, self.pte)

    def _export(self, observation: Observation, recipe: Recipe) -> None:
        workload = self.workload
        if workload.module is None:
            driving.prepare(observation, recipe, workload.programs, "already exported")
            return
        observation.record.change_stage("export", reused=bool(workload.programs))
        if not workload.programs:
            args, kwargs = workload.examples["forward"]
            settings = {"dynamic_shapes": workload.dynamic_shapes}
            if recipe.strict is not None:
                settings["strict"] = recipe.strict
            program = exporting.export(observation, workload.module, args, kwargs, **settings)
            workload.programs = {"forward": program}
        driving.prepare(observation, recipe, workload.programs, "")


def _write_program(observation: Observation, pte: Path) -> None:
    """An error is the run's failure, so that no caller goes on with an older file."""
    step = f"writing {pte.name}"
    try:
        with observation.stages.working("emit", step, hide_output=False):
            write_files(observation.artefacts.emitted, pte)
    except OSError as error:
        message = f"{type(error).__name__}: {error}"
        observation.record.fail(Failure("emit", step, message, cause="not_written"))
