"""Explains the errors of coremltools that say nothing of the model."""

import dataclasses
import re

from explorer.backends import Failure, Op, Record, Suggestion, units

_HIGHEST_RANK = 5
_IOS17 = Suggestion(
    "By hand, set `minimum_deployment_target` in the partitioner's compile specs.",
    "option:minimum_deployment_target=iOS17",
    "The fix sets that target.",
)
_STATE_IN_EXECUTORCH = Suggestion(
    "By hand, pass `take_over_mutable_buffer=False` to `CoreMLPartitioner`; or have Core ML keep "
    "the state, with iOS 18 as `minimum_deployment_target`.",
    "option:take_over_mutable_buffer=false",
    "The fix leaves the state to ExecuTorch, and keeps the target.",
)


def explained(record: Record, failure: Failure) -> Failure | None:
    """The failure with its cause, its line and a cure, if it is a known one."""
    if "State model is supported only >= iOS18" in failure.message:
        return _state(record, failure)
    if "only supports tensors with rank <= 5" in failure.message:
        return _rank(record, failure)
    is_about_int8 = re.search(
        r"cast operation .* Provided u?int8|quantize.* iOS17", failure.message
    )
    if is_about_int8 and any(op.converts for op in record.ops):
        lead = "The model is quantised, which needs iOS 17 as the deployment target."
        return failure.restated(lead, "backend_limit", _IOS17)
    return None


def _state(record: Record, failure: Failure) -> Failure | None:
    state = [each for each in record.constants if each.kind == "mutated buffer" and each.partition]
    if not state:
        return None
    site = record.site_of_writers(state)
    names = units.listing([f"`{name}`" for name in dict.fromkeys(each.name for each in state)])
    lead = (
        f"The model writes to {names}, which the partitioner takes over as Core ML state. That "
        "needs iOS 18 as the deployment target."
    )
    placed = record.failure_at(failure, state[0].written_by)
    placed = dataclasses.replace(placed, file=site.file, line=site.line, module=site.module)
    return placed.restated(lead, "backend_limit", _STATE_IN_EXECUTORCH)


def _rank(record: Record, failure: Failure) -> Failure | None:
    def is_too_high(op: Op) -> bool:
        return len(op.out_shape or ()) > _HIGHEST_RANK

    delegated = (record.ops[op_id] for op_id in sorted(record.partitions_by_op()))
    ops = [op for op in delegated if any(is_too_high(record.ops[i]) for i in (op.id, *op.inputs))]
    if not ops:
        return None
    lead = f"Core ML takes tensors of up to {_HIGHEST_RANK} axes, and this op works on more."
    advice = Suggestion(
        "By hand, merge neighbouring axes on that line.",
        f"keep_on_cpu:{','.join(dict.fromkeys(op.op for op in ops))}",
        "The fix stops ops of those kinds from being delegated.",
    )
    return record.failure_at(failure, ops[0].id).restated(lead, "backend_limit", advice)
