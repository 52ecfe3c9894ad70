"""The XNNPACK backend, and the graphs that its partitioner takes but its later steps fail on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from explorer.backends.base import Backend
from explorer.backends.blobs import Blob, ReadBytes
from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.backends.runtime import Simulator
from explorer.backends.xnnpack import events, targets
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks
from explorer.record.graph import Op, Suggestion
from explorer.record.passes import DelegateNode
from explorer.record.quantization import Layer, Objection
from explorer.record.run import Failure, Record
from explorer.util import units

if TYPE_CHECKING:
    from explorer.capture.refusals import Listener

_MOST_AXES = 6
_FEWER_AXES = Suggestion(
    f"Use at most {_MOST_AXES} axes: merge axes that stay adjacent, or permute in two steps."
)
_ADD_A_BATCH = Suggestion("Add a batch axis before it with `unsqueeze(0)`, and remove it after.")
_AS_MUL_AND_ADD = Suggestion(
    "Write the norm as a multiply and an add: `x * scale[:, None] + shift[:, None]`, with "
    "`scale = weight * (running_var + eps).rsqrt()` and `shift = bias - running_mean * scale`."
)


class Xnnpack(Backend):
    """ExecuTorch's XNNPACK backend, which runs on any CPU."""

    title, colour, rank = "XNNPACK", "#0072b2", 10
    backend_id = "XnnpackBackend"
    partitioner_class = (
        "executorch.backends.xnnpack.partition.xnnpack_partitioner.XnnpackPartitioner"
    )
    tagging_options = (
        "config_precisions", "per_op_mode", "force_non_static_weights_for_f32_linear",
        "enable_bf16", "operator_blocklist", "configs",
    )  # fmt: skip
    exact_options = ("enable_bf16", "force_non_static_weights_for_f32_linear")
    hook_targets, shortcut_targets = targets.ALL, targets.PATTERN_TARGETS
    preprocess_is_pure = reuses_partitions = True
    can_keep_on_cpu = is_fallback = scales_each_row = suits_llm_ops = reads_weight_tags = True
    schemes = ("int8", "int8_dynamic", "8da4w")

    def options(self) -> Sequence[Option]:
        from explorer.backends.xnnpack.options import OPTIONS

        return OPTIONS

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.xnnpack.options import partitioner_call

        return partitioner_call(options)

    def reuse_setup(self, hooks: Hooks, kept: dict[Any, Any]) -> None:
        from explorer.backends.xnnpack import patterns

        patterns.export_only_where_needed(hooks)

    def quantizer(self, scheme: str) -> Call:
        from explorer.backends.xnnpack.quantizer import xnnpack_quantizer

        return Call(xnnpack_quantizer, (), {"is_dynamic": scheme == "int8_dynamic"}, pasted=True)

    def object_to(self, layer: Layer) -> Objection | None:
        from explorer.backends.xnnpack.quantizer import objection_to

        return objection_to(layer)

    def listener(self, record: Record, name: str, partitioner: Any) -> "Listener":
        from explorer.backends.xnnpack.refusals import XnnpackListener

        return XnnpackListener(record, name, partitioner)

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        from explorer.backends.xnnpack import graph

        graph.watch(hooks, work)

    def known_fault(self, record: Record, failure: Failure) -> Failure | None:
        own = (p for p in record.partitions if p.backend == self.name)
        ids = (i for p in own if failure.partition in (None, p.id) for i in p.op_ids)
        ops = sorted((record.ops[i] for i in ids), key=lambda op: op.id != failure.op_id)
        return _known_fault(record, failure, ops) if ops else None

    def simulator(self) -> Simulator:
        from explorer.backends.xnnpack.simulator import XnnpackSimulator

        return XnnpackSimulator()

    def read_blob(self, read: ReadBytes) -> Blob:
        from explorer.backends.xnnpack.graph import read_blob

        return read_blob(read)

    def kernel_ops(
        self, labels: Sequence[str], nodes: Sequence[DelegateNode]
    ) -> list[tuple[int, ...]]:
        return events.kernel_ops(labels, nodes)

    def converts_layout(self, label: str) -> bool:
        return "Transpose" in label


def _known_fault(record: Record, failure: Failure, ops: list[Op]) -> Failure | None:
    """Match a failure to a known fault. `ops` are its partitions', with the failing op first."""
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
    """A batch norm after a linear, where the failing op is one of the two."""
    for norm in (op for op in ops if "batch_norm" in op.op and _rank(op) > 2):
        after_linear = any("linear" in record.ops[source].op for source in norm.inputs)
        if after_linear and at_fault.id in (norm.id, *norm.inputs):
            return norm
    return None
