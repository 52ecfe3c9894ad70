"""A run's verdict in a few sentences, which say no more than its claims do."""

import re
from dataclasses import dataclass
from typing import Literal

from explorer.analysis import evidence
from explorer.analysis.claims import claims, worst_pace
from explorer.analysis.findings import findings
from explorer.analysis.gaps import gaps
from explorer.analysis.index import Index
from explorer.analysis.quantization import scores, shortfall
from explorer.record.measurements import OF_A_STEP
from explorer.record.quantization import worst_sqnr
from explorer.record.run import STATE_CAUSES, Record
from explorer.util import units

Tone = Literal["good", "warning", "error", "plain"]
_MATCHES = {
    "model": "It lowers, runs and matches eager.",
    "quantized": "It lowers, runs and matches the quantised graph.",
    "program": "It lowers, runs and matches the exported graph.",
}
_STOOD_IN = "It lowers, runs and matches the exported graph, which stood in for the model."
_LEFT_UNCHECKED = {
    "state": "Its state across calls was not checked.",
    "accuracy": "It is quantised, and its accuracy against float was not checked.",
}


@dataclass(frozen=True)
class Headline:
    """Its tone is good only where every claim is a yes, and nothing is missing or worth doing."""

    tone: Tone
    text: str


def headline(index: Index) -> Headline:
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
        sentences = [f"Quantised, it is not accurate enough: {missed}.", *sentences]
    concerns = _concerns(index, count_findings=not (failed or interrupted))
    text = " ".join((*sentences, *concerns))
    if record.is_bare:
        text = re.sub(r"^It lowers(?:,| and) runs", "It runs", text).replace(
            "It lowers", "It was read"
        )
    if failed or (accuracy and accuracy.status == "no"):
        return Headline("error", text)
    if concerns or interrupted:
        return Headline("warning", text)
    if all(claim.status == "yes" for claim in claimed.values()):
        return Headline("good", f"{text} Nothing needs attention.")
    return Headline("plain", text)


def _what_failed(index: Index) -> str:
    """With no failure, the run was interrupted while it sought the first wrong op."""
    record, failure = index.record, index.record.failure
    if failure is None and evidence.absent_calls(index):
        return "It lowers, and its backend's runtime cannot load it."
    if failure and failure.cause == "size_guard":
        goes = "gives wrong numbers" if failure.kind == "wrong_numbers" else "does not run"
        return f"It lowers for the example's size, and {goes} at other sizes."
    if failure and failure.cause in STATE_CAUSES:
        goes = "gives wrong numbers" if failure.kind == "wrong_numbers" else "stops running"
        return f"One call is right, and in a sequence it {goes} at {failure.step}."
    if record.is_wrong_in_simulation:
        return "It lowers; it was not run on this machine. Simulated in eager, it is wrong."
    if check := evidence.failed_on_generated(index):
        goes = "gives wrong numbers" if check.ran else "does not run"
        return f"It passes on the example, and {goes} on an input that the explorer made up."
    if failure is None or failure.kind == "wrong_numbers":
        return "It runs, and gives wrong numbers."
    if failure.cause == "not_written":
        return "It lowers, and the program could not be written."
    if failure.kind == "input" and any(each.input == 0 for each in record.mismatches):
        return "It lowers, and the example input makes a program that does not work."
    if failure.kind == "input":
        of_a_step = any(each.input == OF_A_STEP for each in record.mismatches)
        return f"It fails on one of the {'steps' if of_a_step else 'check inputs'}."
    verb = {"export": "export", "quantize": "quantise", "verify": "run", "benchmark": "run"}.get(
        failure.stage, "lower"
    )
    return f"It does not {verb}: {failure.stage} failed."


def _what_was_shown(index: Index) -> list[str]:
    record, claimed = index.record, claims(index)
    if claimed["lowers"].status != "yes":
        done = record.stages_that_are("ok")
        return [f"No failure as far as {done[-1].stage}." if done else "Not started."]
    if claimed["runs"].status != "yes":
        if index.own_checks:
            return ["It lowers; some of its methods were not run."]
        if record.stage("verify").status == "unavailable":
            return ["It lowers; it was not run on this machine.", *_in_simulation(record)]
        return ["It lowers; it was not run."]
    sentences = [_how_it_compares(index), *(f"{each}." for each in record.cut_outputs[:1])]
    unchecked = [claim.claim for claim in claimed.values() if claim.status == "unchecked"]
    sentences += (text for name, text in _LEFT_UNCHECKED.items() if name in unchecked)
    if record.quantization and not record.quantization.can_be_judged:
        sentences.append("That needs real check_inputs which did not calibrate it.")
    if (state := claimed.get("state")) and state.status == "yes" and index.record.calls:
        sentences.append(f"That holds over {len(index.record.calls.steps)} calls in a row.")
    if (accuracy := claimed.get("accuracy")) and accuracy.status == "yes":
        sentences += accuracy_in_words(record)
    if claimed["speed"].status == "unchecked":
        is_timed_alone = index.record.is_bare and index.record.timings
        if (pace := worst_pace(index)) and pace.keeps_up is None:
            sentences.append("Its timings do not show whether it is slower than eager.")
        elif is_timed_alone:
            sentences.append("It was timed, with no model beside it.")
        else:
            sentences.append("Its speed was not checked.")
    return sentences


def accuracy_in_words(record: Record) -> list[str]:
    """A sentence with the SQNR and any scores, if there is a figure."""
    if (found := record.quantization) is None or (sqnr := worst_sqnr(found.accuracy)) is None:
        return []
    others = "".join(f", and {name} is {value}" for name, value in scores(found).items())
    return [f"It has {units.decibels(sqnr)} against float{others}."]


def _in_simulation(record: Record) -> list[str]:
    checks = record.simulated_checks
    if checks and all(check.ok for check in checks if not check.generated):
        return ["Simulated in eager, its passes keep the results; its kernels were not checked."]
    return []


def _how_it_compares(index: Index) -> str:
    compared = [check.ok is not None for check in index.own_checks if not check.generated]
    if not any(compared):
        return "It lowers and runs; its outputs could not be compared."
    if not all(compared):
        return "It lowers and runs; only some of its outputs could be compared, and those match."
    if why := evidence.why_unproven(index):
        return f"It lowers and runs; {why}."
    return _MATCHES.get(index.record.reference.kind, _STOOD_IN)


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
