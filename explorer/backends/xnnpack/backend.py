"""XNNPACK: its partitioner and its options."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from explorer.backends import objections
from explorer.backends.base import Backend
from explorer.backends.blobs import Blob, ReadBytes
from explorer.backends.calls import Call, UserObject
from explorer.backends.options import Option
from explorer.backends.simulator import Simulator
from explorer.backends.xnnpack import events, faults, targets
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks
from explorer.record.passes import DelegateNode
from explorer.record.quantization import Layer, Objection
from explorer.record.run import Failure, Record

if TYPE_CHECKING:
    from explorer.capture.refusals import Listener


class Xnnpack(Backend):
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
    hook_targets = targets.ALL
    can_keep_on_cpu = takes_leftovers = scales_each_row = True
    schemes = ("int8", "int8_dynamic", "8da4w")

    def options(self) -> Sequence[Option]:
        from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType

        precisions = tuple(precision.name for precision in ConfigPrecisionType)
        return (
            Option(
                "config_precisions",
                "choices",
                None,
                "Precisions to delegate; all by default",
                precisions,
            ),
            Option("per_op_mode", "bool", False, "Give each op a partition of its own"),
            Option(
                "force_non_static_weights_for_f32_linear",
                "bool",
                False,
                "Take a linear's weight as an input",
            ),
            Option("enable_bf16", "bool", False, "Delegate bfloat16 ops"),
            Option("operator_blocklist", "ops", None, "Ops to leave on the CPU"),
            Option("configs", "object", None, "The partitioner's config classes"),
        )

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        arguments = {name: value for name, value in options.items() if value is not None}
        blocked = arguments.pop("operator_blocklist", None)
        if precisions := arguments.get("config_precisions"):
            arguments["config_precisions"] = [ConfigPrecisionType[name] for name in precisions]
        if "configs" in arguments:
            arguments["configs"] = UserObject("configs", arguments["configs"])
        made = Call(XnnpackPartitioner, (), arguments)
        return _without(made, blocked) if blocked else made

    def reuse_setup(self, hooks: Hooks, kept: dict[Any, Any]) -> None:
        from explorer.backends.xnnpack import patterns

        patterns.export_only_where_needed(hooks)

    def quantizer(self, scheme: str) -> Call:
        from explorer.backends.xnnpack.quantizer import xnnpack_quantizer

        return Call(xnnpack_quantizer, (), {"is_dynamic": scheme == "int8_dynamic"}, pasted=True)

    def object_to(self, layer: Layer) -> Objection | None:
        return (
            objections.to_weight_only(self.title, layer)
            or objections.to_dynamic_per_tensor(self.title, layer)
            or objections.to_small_groups(self.title, layer)
        )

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
        return faults.known_fault(record, failure, ops) if ops else None

    def simulator(self) -> Simulator:
        from explorer.backends.xnnpack.simulator import XnnpackSimulator

        return XnnpackSimulator()

    def read_blob(self, read: ReadBytes) -> Blob:
        from explorer.backends.xnnpack.blob import read_blob

        return read_blob(read)

    def kernel_ops(
        self, labels: Sequence[str], nodes: Sequence[DelegateNode]
    ) -> list[tuple[int, ...]]:
        return events.kernel_ops(labels, nodes)

    def converts_layout(self, label: str) -> bool:
        return "Transpose" in label


def _without(partitioner: Any, ops: list[str]) -> Call:
    from explorer.backends.xnnpack.keep_off import keep_off_xnnpack

    return Call(keep_off_xnnpack, (partitioner, ops), pasted=True)
