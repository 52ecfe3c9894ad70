"""Lowers and measures one model with any number of recipes."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from explorer.arguments import Settings
from explorer.capture.data_files import write_files
from explorer.capture.hooks import ONE_AT_A_TIME
from explorer.capture.observation import Observation
from explorer.capture.partition_reuse import EarlierPartitions
from explorer.capture.stages import Progress, StageReporter, no_progress
from explorer.devices import machine
from explorer.devices.device import Device
from explorer.fx.model_state import generators_restored
from explorer.lower import observed, preview, shortcuts
from explorer.lower.observed import StopAfter
from explorer.lower.reuse import Checkpoint
from explorer.pipeline import results
from explorer.quantize import stage as quantize_stage
from explorer.recipe.recipe import Recipe
from explorer.record.run import Failure, Record
from explorer.sources.workload import Workload
from explorer.util.tempfiles import temp_root


class Experiment:
    """Runs one model through the pipeline, with any number of recipes.

    The model is exported once, and each run reuses what it can of the one before.

    Args:
        pte: Where each run writes its program.

    Attributes:
        timing_turn: Held while timing, so that a sweep's other points can wait.
        device: If set, its runs use this one and leave it open.
        keeps_programs: Whether `last_emitted` holds the latest run's `ExecutorchProgramManager`,
            and the next run may reuse its partitions.
    """

    def __init__(self, workload: Workload, settings: Settings, pte: Path | None = None) -> None:
        self.workload, self.settings, self.pte = workload, settings, pte
        self.keeps_programs = False
        self.last_emitted: Any = None
        self.device: Device | None = None
        self.timing_turn: results.TimingTurn = contextlib.nullcontext
        self._at_edge: Checkpoint | None = None
        self._untransformed: Checkpoint | None = None
        self._partitions = EarlierPartitions()
        self._backend_setup: dict[str, dict[Any, Any]] = defaultdict(dict)

    def run(self, recipe: Recipe, until: str, progress: Progress = no_progress) -> Record:
        """Take the model as far as `until`. A failure or a Ctrl-C gives a partial record."""
        return self.observe(recipe, until, progress).record

    def observe(self, recipe: Recipe, until: str, progress: Progress) -> Observation:
        """Make a run as `run` does, and return its record together with its graphs."""
        self.workload.set_up_for(recipe, self.settings)
        recipe = self.workload.defaults.applied(recipe)
        quantize_stage.check(self.workload, recipe)
        driver = StopAfter(until)
        driver.cores = shortcuts.cores_for_partitions(recipe)
        if self.keeps_programs and shortcuts.may_reuse_partitions(recipe):
            self._partitions.begin_lowering()
            driver.partitions = self._partitions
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
            shortcuts.old_objects_set_aside(recipe),
            self.on_its_device() as device,
        ):
            if driver.wants("verify"):
                device.start(self.workload.module, timed=driver.wants("benchmark"))
            with observed.ending_in_the_record(observation):
                kept = filter(None, (self._at_edge, self._untransformed))
                serving = (each for each in kept if driver.wants("tag") and each.serves(recipe))
                if checkpoint := next(serving, None):
                    observation = checkpoint.resumed(observation)
            if not observation.record.interrupted:
                with observed.ending_in_the_record(observation):
                    self._lower(observation, recipe, driver)
            quantize_stage.explain_eager_mode(observation.record, self.workload)
            if driver.at_edge:
                self._at_edge = Checkpoint(driver.at_edge, recipe)
            if driver.untransformed:
                self._untransformed = Checkpoint(driver.untransformed, recipe)
            results.add_results(
                observation,
                recipe,
                self.workload,
                self.settings,
                device,
                until,
                self.timing_turn,
            )
        self.last_emitted = observation.artefacts.emitted if self.keeps_programs else None
        return observation

    @contextlib.contextmanager
    def on_its_device(self) -> Iterator[Device]:
        """Open the device unless it is already open. All runs inside the block share it."""
        if self.device:
            yield self.device
            return
        with results.open_device(self.settings) as self.device:
            try:
                yield self.device
            finally:
                self.device = None

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        """Set up for a search's many runs: they share one device, and none writes the `.pte`."""
        before = self.settings, self.pte, self.keeps_programs
        for calibration in self.workload.calibration.values():
            calibration.keep_for_later_runs()
        with self.on_its_device():
            self.settings = dataclasses.replace(self.settings, in_depth=False)
            self.pte, self.keeps_programs = None, True
            try:
                yield
            finally:
                self.settings, self.pte, self.keeps_programs = before

    def _lower(self, observation: Observation, recipe: Recipe, driver: StopAfter) -> None:
        temp_root()  # ExecuTorch's serialiser writes there.
        if not observation.artefacts.resumes:
            observed.export(observation, recipe, self.workload)
            if quantize_stage.applies(observation, recipe, self.workload):
                observation.record.add_stage("quantize")
                if driver.wants("quantize"):
                    quantize_stage.run(
                        observation,
                        recipe,
                        self.workload,
                        self.settings,
                        will_be_run=driver.wants("verify"),
                    )
        record = observation.record if driver.wants("decompose") else None
        with shortcuts.in_lowering(recipe, self._backend_setup, record):
            observed.lower(observation, recipe, driver)
        preview.if_device_is_absent(observation, recipe, driver.until)
        if self.pte and observation.artefacts.emitted:
            _write_program(observation, self.pte)


def _write_program(observation: Observation, pte: Path) -> None:
    """Write the `.pte`. An error fails the run, so that no caller goes on with an older file."""
    step = f"writing {pte.name}"
    try:
        with observation.stages.working("emit", step, hide_output=False):
            write_files(observation.artefacts.emitted, pte)
    except OSError as error:
        message = f"{type(error).__name__}: {error}"
        observation.record.fail(Failure("emit", step, message, cause="not_written"))
