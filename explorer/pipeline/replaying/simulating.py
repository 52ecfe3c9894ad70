"""The check of a program that no runtime here can run: its delegates' graphs, in eager."""

import dataclasses
import functools
from collections.abc import Iterable

from explorer.fx.interpreting import outputs_of
from explorer.pipeline.beyond_example import try_generated_inputs
from explorer.pipeline.harness import Harness
from explorer.pipeline.replaying import half
from explorer.pipeline.replaying.method import MethodReplay, can_replay
from explorer.pipeline.trial import Trial, first_wrong
from explorer.record.experiments import Replay
from explorer.record.measurements import Check

_UNEXPLAINED = "the outputs differ from eager's, and no pass could be shown to be the cause"


def simulate(harness: Harness) -> None:
    """Wrong numbers are the run's failure only where a pass or the edge graph is shown wrong."""
    for method, all_inputs in harness.inputs.items():
        if not can_replay(harness, method):
            continue
        replay = MethodReplay(harness, method)
        check = functools.partial(_check, replay)
        for number, given in enumerate(all_inputs):
            check(Trial(harness, method, number, given))
        try_generated_inputs(harness, method, check)
        harness.record.add_replayed(passes=replay.passes)


def _check(replay: MethodReplay, trial: Trial) -> None:
    trial.record.add_replayed(checks=_labelled(trial.harness, _simulated(trial, replay)))


def _simulated(trial: Trial, replay: MethodReplay) -> Iterable[Check]:
    if trial.mismatches:
        return [trial.unchecked(trial.mismatches[0].message)]
    if why := trial.why_eager_fails():
        return [trial.unchecked(why)]
    try:
        outputs = replay.outputs(trial.values)
    except Exception as error:
        if trial.number == 0:
            raise
        return [trial.unchecked(f"its graph raised {type(error).__name__} in eager")]
    checks = trial.compared(outputs)
    if wrong := first_wrong(checks):
        return checks if _blamed(trial, replay, wrong) else _unchecked(checks, _UNEXPLAINED)
    if replay.doubt:
        return _unchecked(checks, replay.doubt)
    # Whether float16 has the range is a question about real values.
    is_half = any(each.precision == "float16" for each in trial.record.partitions)
    return _in_half(trial, replay) if is_half and not trial.generated else checks


def _blamed(trial: Trial, replay: MethodReplay, wrong: Check) -> bool:
    failure = trial.symptom(wrong, "simulate in eager")
    if trial.broken_guard:
        trial.fail(failure)
    elif first_wrong(trial.compared(outputs_of(trial.edge, trial.values))):
        trial.fail(trial.at_first_wrong_op(failure, None) if trial.searches else failure)
    elif blamed := replay.blaming(failure):
        trial.fail(blamed)
    else:
        return False
    return True


def _in_half(trial: Trial, replay: MethodReplay) -> Iterable[Check]:
    def checked(rounding: half.InHalf) -> tuple[Check, ...]:
        return trial.compared(replay.outputs(trial.values, rounding))

    record, rounding = trial.record, half.InHalf()
    checks = checked(rounding)
    found = dataclasses.replace(record.replay or Replay(), precision="float16")
    if first_wrong(checks) and not found.overflow:
        overflow = half.harmful_overflow(
            rounding.overflows, lambda e: bool(first_wrong(checked(e)))
        )
        found = dataclasses.replace(found, overflow=overflow)
    record.replay = found
    return checks


def _unchecked(checks: Iterable[Check], why: str) -> list[Check]:
    return [dataclasses.replace(each, ok=None, detail=why) for each in checks]


def _labelled(harness: Harness, checks: Iterable[Check]) -> tuple[Check, ...]:
    name = f"{harness.record.contender} simulated"
    return tuple(dataclasses.replace(each, contender=name) for each in checks)
