"""One lowering under observation: its record, and the live objects that later stages need."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from explorer.capture import edge, failures
from explorer.capture.clock import Clock
from explorer.capture.exported import Programs, detached
from explorer.capture.hooks import Hooks, Stop, observing
from explorer.capture.keeping import Request
from explorer.capture.noise import Log, logged
from explorer.capture.passes import PassRecorder
from explorer.record import units
from explorer.record.run import STAGES, Record, Status

# Called with the record and what is being done now, whenever either changes.
Progress = Callable[[Record, str], None]


class Lowering:
    """`driven` is False for a user's own script, which is never stopped or silenced."""

    def __init__(
        self,
        record: Record,
        progress: Progress,
        *,
        driven: bool,
        until: str = STAGES[-1],
    ) -> None:
        self.record, self.progress, self.driven, self.until = record, progress, driven, until
        self.log = Log()
        self.clock = Clock(record.add_seconds)
        self.passes = PassRecorder(record)
        self.step = ""
        self.partition: str | None = None
        self.programs: Programs = {}
        # The edge programs as the first partitioner received them.
        self.edge: Programs = {}
        self.compile_config: Any = None
        self.transform_passes: list[Any] = []
        self.backend_config: Any = None
        self.constant_methods: Any = None
        self.requests: list[Request] = []
        # Each round maps methods to partitioners. `rounds_planned` is known only in one call.
        self.rounds: list[dict[str, Any]] = []
        self.rounds_planned: int | None = None
        self.partitioner_names: dict[int, str] = {}
        self.weight_origins: dict[str, tuple[str, tuple[int, ...]]] = {}
        # From a backend: what to add to a failure whose message holds each key.
        self.hints: dict[str, str] = {}
        self.emitted: Any = None
        self.retagging = False
        # This lowering as it stood when `decompose` ended.
        self.at_edge: Lowering | None = None

    def fork(self) -> "Lowering":
        """A copy that can go another way from here."""
        twin = copy.copy(self)
        twin.record = self.record.copy()
        twin.log = copy.deepcopy(self.log)
        twin.clock = Clock(twin.record.add_seconds)
        twin.passes = PassRecorder(twin.record)
        twin.transform_passes = list(self.transform_passes)
        twin.rounds = list(self.rounds)
        twin.partitioner_names = dict(self.partitioner_names)
        twin.weight_origins = dict(self.weight_origins)
        return twin

    def wants(self, stage: str) -> bool:
        return STAGES.index(stage) <= STAGES.index(self.until)

    @property
    def in_last_round(self) -> bool:
        return len(self.rounds) == self.rounds_planned

    def stop_unless_wanted(self, stage: str) -> None:
        if not self.wants(stage):
            raise Stop

    def begin(self, stage: str, step: str) -> None:
        """Say what is under way: it is shown as progress, and named if it fails."""
        self.step = step
        if self.record.stage(stage).status != "failed":
            self.record.set_stage(stage, "running", step)
        self.clock.settle()
        self.progress(self.record, step)

    def end(self, stage: str, detail: str, status: Status = "ok") -> None:
        if self.record.stage(stage).status != "failed":
            self.record.set_stage(stage, status, detail)
        self.clock.settle()
        self.progress(self.record, "")

    @contextlib.contextmanager
    def attempting(self, stage: str, step: str, *, watch_passes: bool = True) -> Iterator[Hooks]:
        """Run a piece of the pipeline. An error or a Ctrl-C goes in the record, and on upward."""
        try:
            with Hooks(self.record, stage) as hooks, self.clock.running(stage):
                hooks.enter_context(logged(self.log, hide=self.driven or not watch_passes))
                if watch_passes:
                    self.passes.install(hooks)
                self.step = step
                yield hooks
        except Exception as error:
            # Between stages, only upstream's closing check of what was tagged can raise.
            idle = "tag" if stage == "decompose" and self.rounds else stage
            stage = next((s.stage for s in self._running()[::-1]), idle)
            if self.record.stage("codegen").status == "failed":
                stage = "codegen"  # A missing fallback is recorded before upstream raises for it.
            if stage == "codegen" and self.record.stage("preprocess").status == "running":
                self.record.set_stage("preprocess", "ok", "its passes ran; codegen then failed")
            failed_pass = self.passes.failed
            step = failed_pass[0] if failed_pass else self.step
            partition = (failed_pass and failed_pass[1].partition) or self.partition
            failure = failures.describe(self.record, stage, step, error, partition)
            self.record.fail(failures.with_hints(failure, self.hints))
            self._close_running("skipped", f"not finished, because {stage} failed")
            raise
        except KeyboardInterrupt:
            self._close_running("interrupted", f"interrupted during {self.step}")
            raise
        finally:
            self.partition = self.passes.failed = None
            self.record.log = self.log.lines()

    def _running(self) -> list[Any]:
        return self.record.stages_that_are("running")

    def _close_running(self, status: Status, detail: str) -> None:
        for stage in self._running():
            self.record.set_stage(stage.stage, status, detail)

    def number_ops(self, manager: Any, *, about_to_change: bool) -> None:
        """Close `decompose` on this edge manager, unless an earlier call already has."""
        if self.edge:
            return
        self.passes.flush()
        programs = dict(manager._edge_programs)
        with observing(self.record, "decompose", "The edge graph"):
            edge.record_ops(self.record, programs)
        self.edge = {name: detached(p, graph=about_to_change) for name, p in programs.items()}
        self.compile_config = manager.compile_config
        self.constant_methods = manager._config_methods
        aten, ops = len(self.record.aten), len(self.record.ops)
        self.end("decompose", f"{units.count(aten, 'ATen call')} became {units.count(ops, 'op')}")
        self.at_edge = self.fork()
