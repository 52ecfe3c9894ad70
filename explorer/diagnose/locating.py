"""Finds the op, pass or state behind a failure that `verify` saw."""

import contextlib
import dataclasses

from explorer.backends.runtime import CannotRun
from explorer.capture.hooks import observing
from explorer.diagnose.case import Case
from explorer.diagnose.divergence import OpSearch
from explorer.diagnose.state import explain_step
from explorer.lower.variants import UNDELEGATED
from explorer.measure.call_check import first_wrong
from explorer.measure.replay import MethodReplay, can_replay
from explorer.measure.symptoms import CallFails, OutputIsWrong, StepIsWrong, Symptom
from explorer.record.run import Failure


def locate(case: Case, symptom: Symptom) -> None:
    """Add the place of the symptom to the run's failure, as far as the budget allows."""
    record, failure = case.record, case.record.failure
    assert failure is not None
    if isinstance(symptom, StepIsWrong):
        case.stages.begin("verify", "finding the state at fault")
        with observing(record, "verify", "The search for the state at fault"):
            record.revise_failure(explain_step(case, symptom, failure))
    elif not case.budget.has_time():
        return
    elif isinstance(symptom, CallFails):
        case.stages.begin("verify", "finding the op that fails")
        with observing(record, "verify", "The search for the failing op"):
            op_id = OpSearch(case, symptom.method, symptom.inputs).first_failing()
            record.revise_failure(record.failure_at(failure, op_id))
    else:
        case.stages.begin("verify", "finding the first wrong op")
        wrong_undelegated = _is_wrong_undelegated(case, symptom)
        record.revise_failure(
            failure := _at_first_wrong_op(case, symptom, failure, wrong_undelegated)
        )
        # A simulation has replayed the passes already.
        if symptom.compare and not wrong_undelegated:
            record.revise_failure(_at_first_wrong_pass(case, symptom, failure))


def _is_wrong_undelegated(case: Case, symptom: OutputIsWrong) -> bool | None:
    """Whether the call is wrong with no delegate too. None where that cannot be tried."""
    record = case.record
    if symptom.compare is None:
        return None
    if not record.partitions:
        return True
    # The runtime has kernels for quantise ops only once a library has been loaded for good.
    if any(op.quantisation for op in record.ops):
        return None
    # A selective build of a runner may have no kernels for the ops that are delegated.
    with (
        observing(record, "verify", "The run without the delegate"),
        contextlib.suppress(CannotRun),
    ):
        [result] = case.run([(symptom.method, symptom.inputs)], UNDELEGATED)
        checks = symptom.compare(result.outputs)
        record.checks += tuple(dataclasses.replace(c, contender="portable") for c in checks)
        return bool(first_wrong(checks))
    return None


def _at_first_wrong_op(
    case: Case, symptom: OutputIsWrong, failure: Failure, wrong_undelegated: bool | None
) -> Failure:
    record = case.record
    with observing(record, "verify", "The search for the first wrong op"):
        search = OpSearch(case, symptom.method, symptom.inputs)
        found = search.first_wrong(symptom.judge, symptom.expected, wrong_undelegated)
        record.divergence = found
        partition = holder.id if (holder := record.partition_of(found.op_id)) else None
        message = f"{found.note} {failure.message}"
        failure = dataclasses.replace(failure, message=message, partition=partition)
        failure = record.failure_at(failure, found.op_id)
    return failure


def _at_first_wrong_pass(case: Case, symptom: OutputIsWrong, failure: Failure) -> Failure:
    with observing(case.record, "verify", "The replay of the passes"):
        if can_replay(case.observation, symptom.method) and case.budget.has_time():
            replay = MethodReplay(case.observation, case.recipe, case.settings, symptom.method)
            replay.outputs(symptom.inputs)
            case.record.add_replayed(passes=replay.passes)
            return replay.blaming(failure) or failure
    return failure
