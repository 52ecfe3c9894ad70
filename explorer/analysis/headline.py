"""A run's verdict in a few sentences, which say no more than its claims do."""

from dataclasses import dataclass
from typing import Literal

from explorer.analysis import estimates, evidence
from explorer.analysis.claims import claims, worst_pace
from explorer.analysis.findings import findings
from explorer.analysis.gaps import gaps
from explorer.analysis.index import Index
from explorer.analysis.quantization import figures_in_words, shortfall
from explorer.analysis.requirements import requirements
from explorer.record.measurements import OF_A_STEP
from explorer.record.quantization import worst_sqnr
from explorer.record.run import STATE_CAUSES, Record
from explorer.util import units

Tone = Literal["good", "warning", "error", "plain"]
_REFERENCES = {
    "model": "eager",
    "quantized": "the quantised graph",
    "program": "the exported graph",
}
_STAND_IN = "the exported graph, which stood in for the model"
_LEFT_UNCHECKED = {
    "state": "Its state across calls was not checked.",
    "generates": "It was not checked in ExecuTorch's LLM runner.",
    "accuracy": "It is quantised, and its accuracy against the float model was not checked.",
}


@dataclass(frozen=True)
class Headline:
    """A verdict in words, and its tone.

    The tone is good only where every claim is a yes, with no gap and no finding worth acting on.
    A run that was timed on a device needs no `speed`, since it has no eager time to judge by,
    and no `generates`, since it has no LLM runner.
    """

    tone: Tone
    text: str


def headline(index: Index) -> Headline:
    """The run's verdict: what failed or what was shown, then any concerns."""
    record, claimed = index.record, claims(index)
    if running := record.stages_that_are("running"):
        return Headline("plain", f"Working on {running[0].stage}…")
    failed = bool(record.failure) or "no" in (claimed["runs"].status, claimed["matches"].status)
    sentences = [_what_failed(index)] if failed else []
    if interrupted := record.stages_that_are("interrupted"):
        sentences.append(f"Interrupted during {interrupted[0].stage}.")
    if not sentences:
        sentences = _what_was_shown(index)
    accuracy = claimed.get("accuracy")
    if accuracy and accuracy.status == "no" and not failed and record.quantization:
        missed = shortfall(record.quantization, record.quantization.conclusive)
        sentences = [f"The quantised model is not accurate enough: {missed}.", *sentences]
    refused = record.text is not None and record.text.ok is False
    if refused:
        sentences = ["ExecuTorch's LLM runner does not generate from it as it should.", *sentences]
    concerns = _concerns(index, count_findings=not (failed or interrupted))
    text = " ".join((*sentences, *concerns))
    if failed or refused or (accuracy and accuracy.status == "no"):
        return Headline("error", text)
    if concerns or interrupted:
        return Headline("warning", text)
    excused = ("speed", "generates") if _was_timed_on_a_device(record) else ()
    if all(claim.status == "yes" or name in excused for name, claim in claimed.items()):
        # What a fix adds to an app's requirements does need attention.
        is_added_to = record.fixes and any(each.fix for each in requirements(index))
        return Headline("good", text if is_added_to else f"{text} Nothing needs attention.")
    return Headline("plain", text)


def _was_timed_on_a_device(record: Record) -> bool:
    return bool(record.device and record.timings) and record.stage("benchmark").status == "ok"


def _not_run(record: Record) -> str:
    where = record.device.in_words if record.device else "this machine"
    return f"{_it_lowers(record)}; it was not run on {where}."


def _it_lowers(record: Record) -> str:
    return "It was read" if record.is_bare else "It lowers"


def _what_failed(index: Index) -> str:
    """The sentence for a failed run. One interrupted while seeking a wrong op has no failure."""
    record, failure, lowers = index.record, index.record.failure, _it_lowers(index.record)
    if failure is None and (fault := evidence.fatal_fault(index)):
        verb = "run" if fault.effect == "execute" else "load"
        return f"{lowers}, but its backend's runtime is not expected to {verb} it."
    if failure is None and estimates.fatal_shortage(index):
        return f"{lowers}, but it does not fit in the SRAM that it is given."
    if failure and failure.cause == "size_guard":
        goes = "gives wrong numbers" if failure.kind == "wrong_numbers" else "does not run"
        return f"{lowers} for the example's size, but {goes} at other sizes."
    if failure and failure.cause in STATE_CAUSES:
        goes = "gives wrong numbers" if failure.kind == "wrong_numbers" else "stops running"
        return f"One call is right, but in a sequence of calls it {goes} at {failure.step}."
    if record.is_wrong_in_simulation:
        return f"{_not_run(record)} Simulated in {record.simulated_in}, it is wrong."
    if check := evidence.failed_on_generated(index):
        goes = "gives wrong numbers" if check.ran else "does not run"
        return f"It passes on the example, but {goes} on an input that the explorer made up."
    if failure is None or failure.kind == "wrong_numbers":
        return "It runs, but gives wrong numbers."
    if failure.cause == "not_written":
        return f"{lowers}, but the program could not be written."
    if failure.kind == "input" and any(each.input == 0 for each in record.mismatches):
        return f"{lowers}, but the program exported from this example input does not work."
    if failure.kind == "input":
        of_a_step = any(each.input == OF_A_STEP for each in record.mismatches)
        return f"It fails on one of the {'steps' if of_a_step else 'check inputs'}."
    verb = {"export": "export", "quantize": "quantise", "verify": "run", "benchmark": "run"}.get(
        failure.stage, "lower"
    )
    return f"It does not {verb}: {failure.stage} failed."


def _what_was_shown(index: Index) -> list[str]:
    record, claimed, lowers = index.record, claims(index), _it_lowers(index.record)
    if claimed["lowers"].status != "yes":
        done = record.stages_that_are("ok")
        return [f"No failure as far as {done[-1].stage}." if done else "Not started."]
    if claimed["runs"].status != "yes":
        if any(check.ran for check in index.own_checks):
            return [f"{lowers}; some of its methods were not run."]
        if index.own_checks or record.stage("verify").status == "unavailable":
            return [_not_run(record), *_in_simulation(record)]
        return [f"{lowers}; it was not run."]
    sentences = [_how_it_compares(index), *(f"{each}." for each in record.cut_outputs[:1])]
    unchecked = [claim.claim for claim in claimed.values() if claim.status == "unchecked"]
    sentences += (text for name, text in _LEFT_UNCHECKED.items() if name in unchecked)
    if record.quantization and not record.quantization.can_be_judged:
        sentences.append("Checking accuracy needs real check_inputs not used for calibration.")
    if (state := claimed.get("state")) and state.status == "yes" and index.record.calls:
        sentences.append(f"Its state is right over {len(index.record.calls.steps)} calls in a row.")
    if record.text and record.text.ok:
        sentences.append("It writes text in ExecuTorch's LLM runner.")
    if (accuracy := claimed.get("accuracy")) and accuracy.status == "yes":
        sentences += accuracy_in_words(record)
    if claimed["speed"].status == "unchecked":
        is_timed_alone = index.record.is_bare and index.record.timings
        if (pace := worst_pace(index)) and pace.keeps_up is None:
            sentences.append("Its timings do not show whether it is slower than eager.")
        elif _was_timed_on_a_device(record):
            sentences.append("It was timed on the device, so its speed is not set against eager.")
        elif is_timed_alone:
            sentences.append("It was timed, but there is no model to compare its speed with.")
        else:
            sentences.append("Its speed was not checked.")
    return sentences


def accuracy_in_words(record: Record) -> list[str]:
    """Sentences that give the accuracy's figures. There are none if no SQNR is known."""
    if (found := record.quantization) is None or worst_sqnr(found.accuracy) is None:
        return []
    return [f"{clause[0].upper()}{clause[1:]}." for clause in figures_in_words(found)]


def _in_simulation(record: Record) -> list[str]:
    checks, replay = record.simulated_checks, record.replay
    given = [check for check in checks if not check.generated]
    if replay and replay.reference_model and given and given[0].ok:
        reference = _REFERENCES.get(record.reference.kind, _STAND_IN)
        inputs = {(check.method, check.input) for check in given}
        left = {(check.method, check.input) for check in given if not check.ok}
        on = f" on {len(inputs - left)} of {len(inputs)} inputs" if left else ""
        return [f"Simulated in {replay.reference_model}, it matches {reference}{on}."]
    if not (replay and checks and all(check.ok for check in given)):
        return []
    if {each.partition for each in replay.passes} >= {each.id for each in record.partitions}:
        return ["Simulated in eager, its passes keep the results; its kernels were not checked."]
    return ["Simulated in eager, it keeps its results in float16; its passes were not checked."]


def _how_it_compares(index: Index) -> str:
    compared = [check.ok is not None for check in index.own_checks if not check.generated]
    is_bare = index.record.is_bare
    runs = "It runs" if is_bare else "It lowers and runs"
    if not any(compared):
        return f"{runs}; its outputs could not be compared."
    if not all(compared):
        return f"{runs}; only some of its outputs could be compared, and those match."
    if why := evidence.why_unproven(index):
        return f"{runs}; {why}."
    reference = _REFERENCES.get(index.record.reference.kind, _STAND_IN)
    return f"It {'runs' if is_bare else 'lowers, runs'} and matches {reference}."


def _concerns(index: Index, *, count_findings: bool) -> list[str]:
    concerns = []
    if skipped := index.record.skipped_passes:
        concerns.append(
            f"With {units.listing(skipped)} skipped, it is not what ExecuTorch would build."
        )
    if (pace := worst_pace(index)) and pace.is_slower:
        concerns.append(f"It is {pace}.")
    worth_acting_on = sum(finding.severity != "info" for finding in findings(index))
    if count_findings and worth_acting_on:
        concerns.append(f"{units.count(worth_acting_on, 'finding')} worth acting on.")
    if missed := gaps(index):
        stages = units.listing(list(dict.fromkeys(gap.stage for gap in missed)))
        concerns.append(f"Part of {stages} could not be observed, so findings may be missing.")
    return concerns
