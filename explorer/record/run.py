"""The record of one lowering. Its parts are frozen; capture swaps them in as stages finish."""

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from explorer.record.codegen import Codegen
from explorer.record.graph import AtenCall, Constant, Input, Op, Partition, Refusal
from explorer.record.measurements import Check, Divergence, InputMismatch, Peaks, Profile, Timing
from explorer.record.passes import Conversion, DelegateNode, PassHistory, PassInfo, Sheet
from explorer.record.program import Program

STAGES = ("export", "decompose", "tag", "preprocess", "codegen", "emit", "verify", "benchmark")
# "running" is seen only while a lowering is under way.
Status = Literal["ok", "failed", "skipped", "unavailable", "interrupted", "running"]
NOT_REACHED = "not reached"
FailureKind = Literal[
    "error", "missing_kernel", "missing_out_variant", "missing_fallback", "wrong_numbers", "input"
]


@dataclass(frozen=True)
class Stage:
    stage: str
    status: Status = "skipped"
    seconds: float = 0.0
    detail: str = NOT_REACHED


@dataclass(frozen=True)
class Failure:
    """Why a stage failed. `message` leads with the innermost cause."""

    stage: str
    step: str
    message: str
    traceback: str = ""
    op: str | None = None
    op_id: int | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    partition: str | None = None
    kind: FailureKind = "error"


@dataclass
class Record:
    title: str = "model"
    created: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    machine: dict[str, str] = field(default_factory=dict)
    backends: tuple[str, ...] = ()
    options: dict[str, str] = field(default_factory=dict)
    fixes: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = tuple(Stage(name) for name in STAGES)
    failure: Failure | None = None
    log: tuple[str, ...] = ()
    # What could not be observed, by stage.
    gaps: tuple[tuple[str, str], ...] = ()
    sources: dict[str, dict[int, str]] = field(default_factory=dict)
    inputs: tuple[Input, ...] = ()
    aten: tuple[AtenCall, ...] = ()
    ops: tuple[Op, ...] = ()
    constants: tuple[Constant, ...] = ()
    partitions: tuple[Partition, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    histories: tuple[PassHistory, ...] = ()
    pass_info: dict[str, PassInfo] = field(default_factory=dict)
    sheets: tuple[Sheet, ...] = ()
    conversions: tuple[Conversion, ...] = ()
    delegate_nodes: tuple[DelegateNode, ...] = ()
    codegen: tuple[Codegen, ...] = ()
    program: Program | None = None
    checks: tuple[Check, ...] = ()
    divergence: Divergence | None = None
    mismatches: tuple[InputMismatch, ...] = ()
    timings: tuple[Timing, ...] = ()
    profiles: tuple[Profile, ...] = ()
    peaks: Peaks | None = None
    # Plain ExecuTorch code: this lowering under "", and with each fix on offer under its name.
    scripts: dict[str, str] = field(default_factory=dict)

    @property
    def contender(self) -> str:
        return "+".join(self.backends) or "portable"

    def stage(self, name: str) -> Stage:
        return self.stages[STAGES.index(name)]

    def set_stage(self, name: str, status: Status, detail: str = "") -> None:
        self._swap_stage(dataclasses.replace(self.stage(name), status=status, detail=detail))

    def add_seconds(self, name: str, seconds: float) -> None:
        stage = self.stage(name)
        self._swap_stage(dataclasses.replace(stage, seconds=stage.seconds + seconds))

    def fail(self, failure: Failure) -> None:
        """The first failure is the run's; a later one only marks its stage."""
        if self.failure and self.failure.stage == failure.stage and not self.failure.traceback:
            # The explorer saw it coming, and now upstream has raised.
            self.failure = dataclasses.replace(self.failure, traceback=failure.traceback)
            return
        self.failure = self.failure or failure
        self.set_stage(failure.stage, "failed", failure.message.partition("\n")[0])

    def failure_at(self, failure: Failure, op_id: int | None) -> Failure:
        """`failure`, placed at an op and its source line."""
        if op_id is None:
            return failure
        op = self.ops[op_id]
        return dataclasses.replace(
            failure, op=op.op, op_id=op.id, file=op.site.file, line=op.site.line,
            module=op.site.module,
        )  # fmt: skip

    def note_gap(self, stage: str, text: str) -> None:
        if (stage, text) not in self.gaps:
            self.gaps += ((stage, text),)

    def copy(self) -> "Record":
        return dataclasses.replace(
            self,
            options=dict(self.options),
            sources={file: dict(lines) for file, lines in self.sources.items()},
            pass_info=dict(self.pass_info),
            scripts=dict(self.scripts),
        )

    def _swap_stage(self, stage: Stage) -> None:
        self.stages = tuple(stage if old.stage == stage.stage else old for old in self.stages)
