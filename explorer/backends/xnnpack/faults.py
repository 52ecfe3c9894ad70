"""Graphs that XNNPACK's partitioner takes and its later steps cannot handle."""

from explorer.record.graph import Op, Suggestion
from explorer.record.run import Failure, Record
from explorer.util import units

_MOST_AXES = 6
_FEWER_AXES = Suggestion(
    f"Keep to {_MOST_AXES} axes: merge those that stay side by side, or permute in two steps."
)
_ADD_A_BATCH = Suggestion("Add a batch axis before it with `unsqueeze(0)`, and remove it after.")
_AS_MUL_AND_ADD = Suggestion(
    "Write the norm as a multiply and an add: `x * scale[:, None] + shift[:, None]`, with "
    "`scale = weight * (running_var + eps).rsqrt()` and `shift = bias - running_mean * scale`."
)


def known_fault(record: Record, failure: Failure, ops: list[Op]) -> Failure | None:
    """`ops` are those of the partitions that it may be in, with the failure's own first."""
    deep = next((op for op in ops if _rank(op) > _MOST_AXES), None)
    if deep and "xnn_status_unsupported_parameter" in failure.message:
        lead = f"A tensor has {_rank(deep)} axes, and XNNPACK holds at most {_MOST_AXES}."
        return record.failure_at(failure.restated(lead, "backend_limit", _FEWER_AXES), deep.id)
    if failure.op_id is None:
        return None
    op = record.ops[failure.op_id]
    if "non-NHWC" in failure.message and _rank(op) == 3:
        name = units.short_op(op.op)
        lead = (
            f"`{name}` is given an image with no batch axis, and XNNPACK can change the layout "
            "only of tensors with 4 axes."
        )
        return failure.restated(lead, "backend_limit", _ADD_A_BATCH, (name,))
    if failure.step == "FuseBatchNormPass" and (norm := _norm_after_linear(record, op, ops)):
        lead = (
            "FuseBatchNormPass folds this batch norm into the linear before it along the wrong "
            "axis: the norm works on axis 1, and the linear on the last."
        )
        return record.failure_at(failure.restated(lead, "faulty_pass", _AS_MUL_AND_ADD), norm.id)
    return None


def _rank(op: Op) -> int:
    return len(op.out_shape or ())


def _norm_after_linear(record: Record, at_fault: Op, ops: list[Op]) -> Op | None:
    """The norm that is the op at fault, or reads it."""
    for norm in (op for op in ops if "batch_norm" in op.op and _rank(op) > 2):
        after_linear = any("linear" in record.ops[source].op for source in norm.inputs)
        if after_linear and at_fault.id in (norm.id, *norm.inputs):
            return norm
    return None
