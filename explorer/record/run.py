"""The record of one lowering. Its parts are frozen; capture swaps them in as stages finish."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from explorer.record.calls import Calls, Text, TokenTime
from explorer.record.codegen import Codegen
from explorer.record.compiled import DelegateNeed, Estimate, Listing
from explorer.record.delegates import DelegateFault, Driver
from explorer.record.experiments import DelegationTry, LineCost, Reduction, Replay, ReplayedPass
from explorer.record.generated import GeneratedInput, SizeGuard
from explorer.record.graph import (
    AtenCall,
    Constant,
    Frame,
    Input,
    Op,
    Partition,
    Refusal,
    Site,
    Suggestion,
)
from explorer.record.measurements import (
    Check,
    CutOutput,
    DeviceInfo,
    Divergence,
    InputMismatch,
    Peaks,
    Profile,
    Reference,
    Timing,
)
from explorer.record.passes import Conversion, DelegateNode, PassHistory, PassInfo, Sheet
from explorer.record.program import Program
from explorer.record.quantization import Quantization

STAGES = ("export", "decompose", "tag", "preprocess", "codegen", "emit", "verify", "benchmark")
# Only a run of a quantised model has `quantize`.
ALL_STAGES = (STAGES[0], "quantize", *STAGES[1:])
_MOST_GAPS_A_STAGE = 100
# The entries of `Record.machine` that identify a machine. Host names change between CI runs.
HARDWARE = ("system", "cpu", "cores")
# "running" is seen only while a lowering is under way.
Status = Literal["ok", "failed", "skipped", "unavailable", "interrupted", "running"]
FailureKind = Literal[
    "error", "missing_kernel", "missing_out_variant", "missing_fallback", "wrong_numbers", "input"
]
FixOutcome = Literal["cures", "fails otherwise", "fails alike"]
# The causes for which one call from a fresh load is right, but a sequence of calls fails.
STATE_CAUSES = ("frozen_attribute", "unshared_state", "wrong_state", "state_reset")
FailureCause = Literal[
    "specialised_axis", "kept_not_delegated", "not_written", "needs_no_grad", "other_export",
    "frozen_attribute", "unshared_state", "wrong_state", "state_reset", "size_guard",
    "data_dependent", "violated_dim", "example_of_one", "bad_dynamic_shapes", "not_flattened",
    "untraceable", "fails_in_eager", "dtypes", "not_core", "unbounded_size", "not_emitted",
    "runtime_check", "backend_limit", "faulty_pass", "hung", "control_flow", "torch_helper",
    "post_processing", "wrong_delegate",
]  # fmt: skip


@dataclass(frozen=True)
class Stage:
    """How far one stage got.

    Attributes:
        detail: Text for the user. No code parses it.
        reached: False until the stage begins, or is known not to apply.
        reused: Whether the result was taken from an earlier run of the same model.
    """

    stage: str
    status: Status = "skipped"
    seconds: float = 0.0
    detail: str = ""
    reached: bool = False
    reused: bool = False

    @property
    def description(self) -> str:
        """The detail as it is shown, which also says if the stage was reused or not reached."""
        if not self.reached:
            return "not reached"
        return f"{self.detail}, reused" if self.reused else self.detail


@dataclass(frozen=True)
class Failure:
    """Why a stage failed.

    Attributes:
        step: The pass or call that was under way.
        message: The error as it was raised, with the innermost cause first.
        cause: The family of the error, where it is a known one.
        suggestion: What to do about it, where that was found while the model was at hand.
        explanation: The cause in plain words, where that is known.
        shown: What the change that cured it shows, such as "It fails only in bfloat16."
        named_ops: The ops that the explanation names, by their short names.
        signal: The name of the signal that killed the runtime, if one did.
        stopped_after: The seconds after which a call was stopped, if one was.
        raised_at: The model's line that raised the error, where another line causes it.
        called_from: The user's own line, where the line that causes it is in a library.
    """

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
    cause: FailureCause | None = None
    suggestion: Suggestion | None = None
    explanation: str = ""
    named_ops: tuple[str, ...] = ()
    signal: str = ""
    stopped_after: float | None = None
    shown: str = ""
    raised_at: Frame | None = None
    called_from: Frame | None = None

    @property
    def headline(self) -> str:
        """The first line of the error."""
        return self.message.partition("\n")[0]

    @property
    def summary(self) -> str:
        """The explanation, or else the first line of the error."""
        return self.explanation or self.headline

    def restated(
        self,
        lead: str,
        cause: FailureCause | None,
        advice: Suggestion | None,
        named_ops: tuple[str, ...] = (),
    ) -> "Failure":
        """A copy with the explanation `lead`, and with this cause and advice."""
        return dataclasses.replace(
            self, explanation=lead, cause=cause, suggestion=advice, named_ops=named_ops
        )


@dataclass(frozen=True)
class Gap:
    """Something that the explorer could not observe. It is never the model's fault."""

    stage: str
    what: str
    detail: str
    traceback: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.what} is unavailable: {self.detail}"


@dataclass(frozen=True)
class Label:
    """How a backend is shown, stored so that a run opens without the backend's package."""

    title: str
    colour: str
    is_npu: bool = False
    schemes: tuple[str, ...] = ()


@dataclass(frozen=True)
class FixEffect:
    """The ops that a fix would rewrite, and what it does to them."""

    op_ids: tuple[int, ...]
    advice: str
    cuts_outputs: bool = False


def _no_stage_reached() -> dict[str, Stage]:
    return {name: Stage(name) for name in STAGES}


@dataclass
class Record:
    """Everything that was observed of one lowering.

    Attributes:
        backends: The names of the partitioners' backends, in order.
        labels: By backend name, for the backends used and any that an offered fix would add.
        passes_to_skip: The names that the user gave. `skipped_passes` has the passes found.
        idle_options: The given options that do not change the lowering, each with the reason.
        stages: By name, in the order that they run.
        sources: The text of each function that an op came from, by file and line.
        scripts: Plain ExecuTorch code: this lowering under "", and with each fix that applies to
            it under that fix's name.
        cures: By fix name, the effect of each of those fixes that rewrites ops.
        chosen: What the explorer chose for a model that was given by name.
        is_bare: Whether the run was read from a `.pte`, with no model. Its ops are then the file's
            kernel calls and the nodes in its delegates.
        made_up: The methods that were run on inputs which the explorer made up.
        generated: The further inputs that verify made up.
        has_second_call: Whether a model with no state was also right on a second call.
        only_scored: How many check inputs were compared with the float model, and have no `checks`.
        reused_partitions: The ids of those whose `preprocess` was taken from an earlier run.
        cut_outputs: The outputs of which a fix returns only a part.
        shortcuts: The names of those that its lowering took. None in a run saved without them.
        device: Where it was verified and timed. None for the host's Python runtime.
        libraries: The file names of the further libraries that were loaded into the runtime.
        drivers: The drivers that its backends ran on, where the runtime named them.
        delegate_faults: The delegates' calls on which their runtime is known to fail.
        tried_fixes: The outcome of each change that was tried on the failure, in the whole model. A
            change is a fix, or else is named in words.
        tried_on_part: The same, in the fewest ops that fail.
        rewrite_cost: The cost of the lines that the `decompose` fix rewrites, with that fix.
        delegation_tries: The changes that were tried on costly ops that are not delegated.
        listings, estimates, delegate_needs: What the backends' own compilers made and said.
    """

    title: str = "model"
    created: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    machine: dict[str, str] = field(default_factory=dict)
    backends: tuple[str, ...] = ()
    labels: dict[str, Label] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)
    fixes: tuple[str, ...] = ()
    passes_to_skip: tuple[str, ...] = ()
    idle_options: dict[str, str] = field(default_factory=dict)
    stages: dict[str, Stage] = field(default_factory=_no_stage_reached)
    failure: Failure | None = None
    log: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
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
    reference: Reference = field(default_factory=Reference)
    checks: tuple[Check, ...] = ()
    divergence: Divergence | None = None
    mismatches: tuple[InputMismatch, ...] = ()
    timings: tuple[Timing, ...] = ()
    profiles: tuple[Profile, ...] = ()
    peaks: Peaks | None = None
    scripts: dict[str, str] = field(default_factory=dict)
    quantization: Quantization | None = None
    cures: dict[str, FixEffect] = field(default_factory=dict)
    calls: Calls | None = None
    chosen: str = ""
    reduction: Reduction | None = None
    replay: Replay | None = None
    tried_fixes: dict[str, FixOutcome] = field(default_factory=dict)
    is_bare: bool = False
    made_up: tuple[str, ...] = ()
    generated: tuple[GeneratedInput, ...] = ()
    size_guards: tuple[SizeGuard, ...] = ()
    has_second_call: bool = False
    only_scored: int = 0
    reused_partitions: tuple[str, ...] = ()
    cut_outputs: tuple[CutOutput, ...] = ()
    shortcuts: tuple[str, ...] | None = None
    device: DeviceInfo | None = None
    libraries: tuple[str, ...] = ()
    drivers: tuple[Driver, ...] = ()
    delegate_faults: tuple[DelegateFault, ...] = ()
    text: Text | None = None
    token_times: tuple[TokenTime, ...] = ()
    tried_on_part: dict[str, FixOutcome] = field(default_factory=dict)
    rewrite_cost: LineCost | None = None
    delegation_tries: tuple[DelegationTry, ...] = ()
    listings: tuple[Listing, ...] = ()
    estimates: tuple[Estimate, ...] = ()
    delegate_needs: tuple[DelegateNeed, ...] = ()

    def add_stage(self, name: str) -> None:
        """Add a stage in its place in the order, unless the record already has it."""
        stages = {name: Stage(name)} | self.stages
        self.stages = {each: stages[each] for each in ALL_STAGES if each in stages} | stages

    def tried(self, name: str) -> dict[str, FixOutcome]:
        """The outcome of each fix of this name that was tried, whatever its argument."""
        return {fix: e for fix, e in self.tried_fixes.items() if fix.partition(":")[0] == name}

    @property
    def contender(self) -> str:
        """The lowered program's name among the things that are checked and timed."""
        return "+".join(self.backends) or "portable"

    def timings_of(self, contender: str) -> dict[tuple[str, str | None], Timing]:
        """One contender's timings, by their subject."""
        return {each.subject: each for each in self.timings if each.contender == contender}

    @property
    def device_name(self) -> str | None:
        """The address of the run's device. None for the host's Python runtime."""
        return self.device.name if self.device else None

    @property
    def environment(self) -> dict[str, str]:
        """The versions, the machine, the device and its libraries, for a table of settings."""
        device = vars(self.device) if self.device else {}
        found = {
            **self.versions,
            **{f"machine {name}": value for name, value in self.machine.items()},
            **{f"device {name}": value for name, value in device.items() if value},
            **{f"{each.backend} driver": each.name for each in self.drivers},
        }
        return found | {"libraries": ", ".join(self.libraries)} if self.libraries else found

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C stopped any stage."""
        return bool(self.stages_that_are("interrupted"))

    @property
    def simulated_checks(self) -> tuple[Check, ...]:
        """The comparisons made by simulating the delegates, where no runtime ran."""
        return self.replay.checks if self.replay else ()

    @property
    def simulated_in(self) -> str:
        """What the delegates were simulated in: `eager`, or a reference model's name."""
        return self.replay.reference_model or "eager" if self.replay else "eager"

    @property
    def is_wrong_in_simulation(self) -> bool:
        """Whether the failure is wrong numbers in a simulation, with the program itself not run."""
        return bool(self.simulated_checks and self.failure and self.failure.kind == "wrong_numbers")

    @property
    def writes_buffers(self) -> bool:
        """Whether any method mutates a buffer."""
        return any(each.kind == "mutated buffer" for each in self.constants)

    @property
    def shortcuts_text(self) -> str:
        """The shortcuts that were taken, for a table of settings."""
        return "not recorded" if self.shortcuts is None else ", ".join(self.shortcuts) or "none"

    @property
    def skipped_passes(self) -> list[str]:
        """The names of the passes that were skipped, each once."""
        runs = (run for history in self.histories for run in history.passes)
        return list(dict.fromkeys(run.name for run in runs if run.status == "skipped"))

    def partition_of(self, op_id: int | None) -> Partition | None:
        """The partition that holds an op, if any. For many ops, use `partitions_by_op`."""
        return next((each for each in self.partitions if op_id in each.op_ids), None)

    def partitions_by_op(self) -> dict[int, Partition]:
        """The partition of each delegated op, by op id. Each call builds the mapping anew."""
        return {op_id: each for each in self.partitions for op_id in each.op_ids}

    def stage(self, name: str) -> Stage:
        """The stage of this name."""
        return self.stages[name]

    def stages_that_are(self, status: Status) -> list[Stage]:
        """The stages that have this status, in order."""
        return [stage for stage in self.stages.values() if stage.status == status]

    def set_stage(self, name: str, status: Status, detail: str = "") -> None:
        """Mark a stage as reached, with this status and detail."""
        self.change_stage(name, status=status, detail=detail, reached=True)

    def add_seconds(self, name: str, seconds: float) -> None:
        """Add to a stage's time, which is a sum because ExecuTorch interleaves the stages."""
        self.change_stage(name, seconds=self.stages[name].seconds + seconds)

    def change_stage(self, name: str, **changes: object) -> None:
        """Replace some fields of a stage."""
        self.stages[name] = dataclasses.replace(self.stages[name], **changes)  # type: ignore[arg-type]

    def fail(self, failure: Failure) -> None:
        """Record a failure. Only the first becomes the run's; a later one just marks its stage."""
        self.failure = self.failure or failure
        if self.stage(failure.stage).status != "failed":
            self.set_stage(failure.stage, "failed", failure.headline)

    def revise_failure(self, failure: Failure) -> None:
        """Replace the run's failure with a better account of it."""
        self.failure = failure
        self.set_stage(failure.stage, "failed", failure.summary)

    def failure_at(self, failure: Failure, op_id: int | None) -> Failure:
        """A copy of `failure` that points to an edge op and its source line."""
        if op_id is None:
            return failure
        op = self.ops[op_id]
        return dataclasses.replace(
            failure, op=op.op, op_id=op.id, file=op.site.file, line=op.site.line,
            module=op.site.module,
        )  # fmt: skip

    def failure_at_call(self, failure: Failure, aten_id: int) -> Failure:
        """A copy of `failure` that points to an ATen call, or to an edge op that it became.

        An op in the failing partition is preferred.
        """
        pieces = [op.id for op in self.ops if op.origin == aten_id]
        held = next((p.op_ids for p in self.partitions if p.id == failure.partition), ())
        if pieces:
            return self.failure_at(failure, next((i for i in pieces if i in held), pieces[-1]))
        call = self.aten[aten_id]
        site = call.site
        return dataclasses.replace(
            failure, op=call.op, file=site.file, line=site.line, module=site.module
        )

    def site_of_write(self, method: str, name: str, op_id: int | None) -> Site:
        """Where a buffer or an input is last written to. `op_id` gives its new value."""
        calls = (
            each for each in reversed(self.aten) if (each.method, each.writes) == (method, name)
        )
        otherwise = Site() if op_id is None else self.ops[op_id].site
        return next((call.site for call in calls if call.site.file), otherwise)

    def site_of_writers(self, buffers: Iterable[Constant]) -> Site:
        """The first source line at which any of these buffers is written to.

        Export keeps no line for a method that is not `forward`.
        """
        sites = (self.site_of_write(each.method, each.name, each.written_by) for each in buffers)
        return next((site for site in sites if site.file), Site())

    def shares(self, one: Constant, other: Constant) -> bool:
        """Whether two methods of the program use one copy of a buffer. Sharing goes by name."""
        is_planned = one.partition is None and other.partition is None
        has_arena = self.program is not None and self.program.shares_state
        return has_arena and is_planned and one.name == other.name

    def unshared_state(self) -> list[list[Constant]]:
        """The buffers that methods share in the model, but not in the program.

        Each is given as its `Constant` in every method that has it.
        """
        holders: dict[int, list[Constant]] = {}
        for each in self.constants:
            if each.state is not None and (each.op_ids or each.kind == "mutated buffer"):
                holders.setdefault(each.state, []).append(each)
        return [
            own
            for own in holders.values()
            if any(e.method != own[0].method and not self.shares(own[0], e) for e in own)
        ]

    def add_replayed(
        self, passes: tuple[ReplayedPass, ...] = (), checks: tuple[Check, ...] = ()
    ) -> None:
        """Append results of running the delegates' graphs in eager."""
        known = self.replay or Replay()
        self.replay = dataclasses.replace(
            known, passes=known.passes + passes, checks=known.checks + checks
        )

    def note_gap(self, gap: Gap) -> None:
        """Add a gap. A stage keeps only its first ones, as one fault can give a gap for each op."""
        if gap in self.gaps:
            return
        if sum(each.stage == gap.stage for each in self.gaps) >= _MOST_GAPS_A_STAGE:
            gap = Gap(gap.stage, "More of this stage", "only its first gaps are listed.")
        if gap not in self.gaps:
            self.gaps += (gap,)

    def copy(self) -> "Record":
        """A record that can change without changing this one."""
        dictionaries = {
            name: dict(value) for name, value in vars(self).items() if isinstance(value, dict)
        }
        dictionaries["sources"] = {file: dict(lines) for file, lines in self.sources.items()}
        return dataclasses.replace(self, **dictionaries)  # type: ignore[arg-type]
