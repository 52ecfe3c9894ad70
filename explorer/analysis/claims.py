"""What a run has shown about a model. Each claim is yes, no or unchecked."""

from dataclasses import dataclass
from typing import Literal

from explorer.analysis import estimates, evidence
from explorer.analysis.index import Index, once_for_each_run
from explorer.analysis.quantization import (
    SQNR,
    figures_in_words,
    shortfall,
    why_not_judged,
    why_too_few_tokens,
)
from explorer.record.graph import quantisation_role
from explorer.record.measurements import Check
from explorer.record.quantization import Quantization, worst_logits, worst_sqnr
from explorer.record.run import Record
from explorer.util import units
from explorer.util.ratios import Ratio

ClaimName = Literal["lowers", "runs", "matches", "accuracy", "state", "generates", "speed"]
ClaimStatus = Literal["yes", "no", "unchecked"]
_MEASURING_STAGES = ("verify", "benchmark")
_REFERENCES = {
    "model": "eager",
    "program": "the exported graph in eager",
    "quantized": "the quantised graph in eager",
}


@dataclass(frozen=True)
class Claim:
    """A row of `run.claims`. `detail` gives the evidence, or why there is none."""

    claim: ClaimName
    status: ClaimStatus
    detail: str


@once_for_each_run
def claims(index: Index) -> dict[ClaimName, Claim]:
    """The run's claims, by name. A claim that does not apply to this model is left out."""
    record = index.record
    runs = _runs(index)
    matches = _matches(index, runs)
    found = [
        _lowers(record),
        runs,
        matches,
        _accuracy(record, runs),
        _state(index, matches),
        _generates(record),
        _speed(index),
    ]
    return {claim.claim: claim for claim in found if claim}


def _why_not_done(record: Record, stage: str) -> str:
    """Why a stage did not finish."""
    if record.failure:
        return f"{record.failure.stage} failed"
    if interrupted := record.stages_that_are("interrupted"):
        return f"interrupted during {interrupted[0].stage}"
    if record.stages_that_are("running"):
        return "the run is still under way"
    unavailable = record.stages_that_are("unavailable")
    if record.is_bare:
        unavailable = [each for each in unavailable if each.stage in _MEASURING_STAGES]
    if unavailable:
        return f"{unavailable[0].stage} is unavailable: {unavailable[0].detail}"
    if record.stage(stage).reached:
        return record.stage(stage).detail
    done = record.stages_that_are("ok")
    return f"the run stopped after {done[-1].stage}" if done else "no stage was run"


def _lowers(record: Record) -> Claim:
    if record.is_bare:
        return Claim("lowers", "yes", "the file holds a program")
    if record.failure and record.failure.cause == "not_written":
        return Claim("lowers", "yes", "a program was emitted, but could not be written")
    if record.failure and record.failure.stage not in _MEASURING_STAGES:
        return Claim("lowers", "no", f"{record.failure.stage} failed: {record.failure.summary}")
    if record.stage("emit").status == "ok":
        skipped = units.listing(record.skipped_passes)
        detail = (
            f"a program was emitted, with {skipped} skipped" if skipped else "a program was emitted"
        )
        return Claim("lowers", "yes", detail)
    return Claim("lowers", "unchecked", _why_not_done(record, "emit"))


def _runs(index: Index) -> Claim:
    record, checks = index.record, index.own_checks
    failed = (check for check in (*checks, *index.step_checks) if check.ok is False)
    if refused := next((check for check in failed if not check.ran), None):
        return Claim("runs", "no", f"on {_input_name(index, refused)}: {refused.detail}")
    if fault := evidence.fatal_fault(index):
        why = f"expected from {fault.call or 'the graph'} in {fault.partition}: {fault.reason}"
        return Claim("runs", "no", why)
    if short := estimates.fatal_shortage(index):
        sizes = f"{units.size(short.needed_bytes)} of SRAM, and has {units.size(short.limit_bytes)}"
        return Claim("runs", "no", f"it needs an estimated {sizes}")
    failure = record.failure
    if record.is_wrong_in_simulation:
        why = "no runtime here has the program's backend"
        if record.device:
            why = f"it was not run on {record.device.in_words}"
        return Claim("runs", "unchecked", why)
    if failure and failure.stage in _MEASURING_STAGES and (failure.stage != "verify" or not checks):
        return Claim("runs", "no", failure.headline)
    if not checks or record.stage("verify").status not in ("ok", "failed"):
        return Claim("runs", "unchecked", _why_not_done(record, "verify"))
    methods = sorted({op.method for op in record.ops} | {each.method for each in record.inputs})
    if untried := [name for name in methods if name not in {check.method for check in checks}]:
        return Claim("runs", "unchecked", f"no inputs are known for {units.listing(untried)}")
    made = {(check.method, check.input) for check in checks if check.ran}
    called = {method for method, _ in made}
    if unmade := next((check for check in checks if check.method not in called), None):
        return Claim("runs", "unchecked", f"{unmade.method} was not run: {unmade.detail}")
    made_up = f", made up for {units.listing(list(record.made_up))}" if record.made_up else ""
    where = record.device.in_words if record.device else "this host"
    where += "".join(f", with {driver}" for driver in record.drivers)
    return Claim(
        "runs",
        "yes",
        f"on {units.count(len(made) + record.only_scored, 'input')}{made_up}, on {where}",
    )


def _matches(index: Index, runs: Claim) -> Claim:
    record, checks = index.record, [e for e in index.own_checks if e.ran or e.ok is None]
    if wrong := next((check for check in checks if check.ok is False), None):
        where = f"output {wrong.output} of {wrong.method}"
        return Claim("matches", "no", f"{where} is wrong on {_input_name(index, wrong)}")
    if record.failure and record.is_wrong_in_simulation:
        simulated = f"simulated in {record.simulated_in}"
        return Claim("matches", "no", f"{simulated}: {record.failure.headline}")
    if runs.status != "yes":
        reason = "the program does not run" if runs.status == "no" else runs.detail
        return Claim("matches", "unchecked", reason)
    given = [check for check in checks if not check.generated]
    if left_out := [check for check in given if check.ok is None]:
        share = f"{len(left_out)} of {units.count(len(given), 'output')}"
        return Claim("matches", "unchecked", f"{share} not compared: {left_out[0].detail}")
    error = f"largest error {units.number(max(check.max_abs_error or 0 for check in given))}"
    if record.reference.kind == "stand_in":
        stood_in = f"the exported graph stood in for the model, since {record.reference.why}"
        return Claim("matches", "unchecked", f"{stood_in}; {error} against that graph")
    if why := evidence.why_unproven(index):
        return Claim("matches", "unchecked", why)
    against = f"{error} against {_REFERENCES[record.reference.kind]}"
    return Claim("matches", "yes", "; ".join((against, *evidence.what_was_tried(index))))


def _input_name(index: Index, check: Check) -> str:
    if generated := index.generated.get((check.method, check.input)):
        return f"{check.input_name}, which the explorer made up with {generated.purpose}"
    return check.input_name


def _accuracy(record: Record, runs: Claim) -> Claim | None:
    if record.is_bare:
        return None
    names = {call.op for call in record.aten} | {op.op for op in record.ops}
    if "quantize" not in record.stages and not any(map(quantisation_role, names)):
        return None
    found = record.quantization
    if found is None or not found.accuracy:
        detail = "the model is quantised, but was not compared with the float model"
        if found and not found.has_float:
            detail += "; pass the float model as reference"
        return Claim("accuracy", "unchecked", detail)
    sqnr = worst_sqnr(found.accuracy)
    figure = "; ".join(figures_in_words(found))
    if not found.can_be_judged:
        return Claim("accuracy", "unchecked", why_not_judged(found))
    if missed := shortfall(found, found.conclusive):
        return Claim("accuracy", "no", f"{missed}{_whose_loss(found)}")
    if found.min_metric is not None and any(each.metric is None for each in found.accuracy):
        return Claim("accuracy", "unchecked", "your metric gave no score")
    if found.lacks_tokens:
        return Claim("accuracy", "unchecked", why_too_few_tokens(found))
    if sqnr is None and found.min_metric is None:
        agreement = min(each.top1_agreement or 0 for each in found.accuracy)
        is_yes = agreement == 1 and runs.status == "yes"
        equal = f"{units.percent(agreement)} of the values equal the float model's"
        detail = f"no output has a {SQNR}; {equal}"
        return Claim("accuracy", "yes" if is_yes else "unchecked", detail)
    if not found.measured or runs.status != "yes":
        detail = f"the program's own accuracy is not known; simulated in eager, {figure}"
        return Claim("accuracy", "unchecked", detail)
    lead = "" if worst_logits(found.accuracy) else f"on {units.count(found.input_count, 'input')}, "
    return Claim("accuracy", "yes", lead + figure)


def _whose_loss(found: Quantization) -> str:
    """A further sentence on whether quantising or the backend lost the accuracy."""
    in_eager = worst_sqnr(found.simulated)
    if not found.measured:
        return ". This was simulated in eager"
    if in_eager is None:
        return ""
    if shortfall(found, found.simulated):
        return ". The quantised graph falls short in eager too, so the loss is from quantising"
    if found.misses_kl(found.measured):
        return ""
    figure = units.decibels(in_eager)
    return f". In eager the quantised graph's SQNR is {figure}, so the drop comes from the backend"


def _state(index: Index, matches: Claim) -> Claim | None:
    record, calls = index.record, index.record.calls
    if calls is None:
        buffers = [each.name for each in record.constants if each.kind == "mutated buffer"]
        if not buffers:
            return None
        names = units.listing(list(dict.fromkeys(buffers)), 3)
        why = f"the model writes to {names}, and no second call on one loaded program was checked"
        return Claim("state", "unchecked", why)
    if wrong := next((check for check in calls.checks if check.ok is False), None):
        step = calls.name_of(wrong.step or 0)
        what = f"{wrong.subject} is wrong at {step}" if wrong.ran else f"{step} does not run"
        return Claim("state", "no", what)
    if left_out := next((check for check in calls.checks if check.ok is None), None):
        step = calls.name_of(left_out.step or 0)
        undone = "compared" if left_out.ran else "run"
        return Claim("state", "unchecked", f"{step} was not {undone}: {left_out.detail}")
    if not calls.checks:
        return Claim("state", "unchecked", "no step was compared")
    if matches.status == "no" or record.reference.kind == "stand_in":
        return Claim("state", "unchecked", matches.detail)
    if len(calls.steps) < 2:
        return Claim("state", "unchecked", "only one call was asked for")
    later = [check for check in calls.checks if check.step]
    if later and all(check.vacuous for check in later):
        return Claim(
            "state", "unchecked", f"after the first call, every output is {later[0].vacuous}"
        )
    error = max((check.max_abs_error or 0 for check in calls.checks), default=0)
    detail = f"{len(calls.steps)} calls on one loaded program; largest error {units.number(error)}"
    if frozen := [f"self.{each.name}" for each in calls.attributes]:
        detail += f"; export freezes {units.listing(frozen, 3)}, which did not affect these calls"
    return Claim("state", "yes", detail)


def _generates(record: Record) -> Claim | None:
    if (text := record.text) is None or not text.by_runner:
        return None
    if text.ok:
        return Claim(
            "generates", "yes", "TextLLMRunner loads it, and writes the program's own tokens"
        )
    return Claim("generates", "unchecked" if text.ok is None else "no", text.detail)


def is_wrong(index: Index) -> bool:
    """Whether a comparison with eager failed, in one call or across calls."""
    checks = (*index.own_checks, *index.step_checks)
    return any(check.ok is False and check.ran for check in checks)


@dataclass(frozen=True)
class Pace:
    """The program's speed against eager's, for one method or for the steps with one label.

    Attributes:
        keeps_up: Whether it is no slower. None where the samples do not show which.
    """

    name: str
    speedup: Ratio
    keeps_up: bool | None
    busy: bool
    baseline: str = "eager"

    @property
    def is_slower(self) -> bool:
        """Whether the timings show the program to be slower, beyond noise."""
        return self.keeps_up is False

    def __str__(self) -> str:
        words = f"no slower than {self.baseline}"
        if self.keeps_up is None:
            words = f"the timings against {self.baseline} are too noisy to tell: {self.speedup}"
        elif self.is_slower:
            words = f"{units.number(1 / self.speedup.value)}x slower than {self.baseline}"
        elif self.speedup.is_faster:
            words = f"{units.number(self.speedup.value)}x faster than {self.baseline}"
        if self.name != "forward":
            words += f" in {self.name}"
        return f"{words} on a busy machine" if self.busy else words


@once_for_each_run
def worst_pace(index: Index) -> Pace | None:
    """The pace of the method that does worst against eager, among those timed in both."""
    record = index.record
    eager = record.timings_of("eager")
    in_float = record.quantization and record.quantization.has_float
    baseline = "the float model in eager" if in_float else "eager"
    paces = [
        Pace(own.name, other.over(own), own.keeps_up_with(other), own.busy, baseline)
        for own in record.timings
        if own.contender == record.contender and (other := eager.get(own.subject))
    ]
    worst_first = (False, None, True)
    return min(paces, key=lambda e: (worst_first.index(e.keeps_up), e.speedup.value), default=None)


def _speed(index: Index) -> Claim:
    record, pace = index.record, worst_pace(index)
    if pace and pace.is_slower:
        return Claim("speed", "no", str(pace))
    if record.stage("benchmark").status != "ok":
        return Claim("speed", "unchecked", _why_not_done(record, "benchmark"))
    if record.device and record.timings:
        why = f"it was timed on {record.device.in_words}, and eager is not timed on a device"
        return Claim("speed", "unchecked", why)
    own, eager = record.timings_of(record.contender), record.timings_of("eager")
    if pace is None or own.keys() - eager.keys():
        return Claim("speed", "unchecked", "eager was not timed alongside the program")
    if record.quantization and not record.quantization.has_float:
        why = "eager only simulates the quantised arithmetic; pass the float model as reference"
        return Claim("speed", "unchecked", why)
    return Claim("speed", "yes" if pace.keeps_up else "unchecked", str(pace))
