"""XNNPACK: its partitioner, its options, and the graph that it serialises."""

import dataclasses
from collections.abc import Callable
from typing import Any

from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.fx import Node

from explorer.backends.base import Backend
from explorer.backends.calls import Call, Given
from explorer.backends.cures.keep_off_xnnpack import keep_off_xnnpack
from explorer.backends.options import Option
from explorer.backends.xnnpack_refusals import XnnpackListener
from explorer.capture import marks, nodes
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks, observing
from explorer.record.passes import Conversion, DelegateNode

_PRECISIONS = tuple(precision.name for precision in ConfigPrecisionType)
_POINTWISE = ("kernel_height", "kernel_width", "subsampling_height", "subsampling_width", "groups")


class Xnnpack(Backend):
    listener = XnnpackListener
    options = (
        Option(
            "config_precisions",
            "choices",
            None,
            "Precisions to delegate; all by default",
            _PRECISIONS,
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
    tagging_options = tuple(option.name for option in options)

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        arguments = {name: value for name, value in options.items() if value is not None}
        blocked = arguments.pop("operator_blocklist", None)
        if precisions := arguments.get("config_precisions"):
            arguments["config_precisions"] = [ConfigPrecisionType[name] for name in precisions]
        if "configs" in arguments:
            arguments["configs"] = Given("configs", arguments["configs"])
        made = Call(XnnpackPartitioner, (), arguments)
        return Call(keep_off_xnnpack, (made, blocked)) if blocked else made

    def keep_on_cpu(self, partitioner: Any, op: str) -> Call:
        return Call(keep_off_xnnpack, (partitioner, [op]))

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        """Watches `get_node_visitors`, each visitor's `define_node`, and the serialiser."""
        written_for: list[Node] = []

        def define(original: Callable[..., Any], node: Node, graph: Any, *args: Any) -> Any:
            result = original(node, graph, *args)
            written_for.extend([node] * (len(graph.xnodes) - len(written_for)))
            return result

        def visitors(original: Callable[..., Any], program: Any, *args: Any) -> Any:
            written_for.clear()
            found = original(program, *args)
            used = {getattr(node.target, "__name__", "") for node in program.graph.nodes}
            return {
                name: _Visitor(found[name], define) if name in used else found[name]
                for name in found
            }

        def serialize(original: Callable[..., Any], graph: Any, *args: Any) -> Any:
            with observing(work.lowering.record, "preprocess", "XNNPACK's serialised graph"):
                _record_graph(work, graph, written_for)
            written_for.clear()
            return original(graph, *args)

        hooks.wrap(xnnpack_preprocess, "get_node_visitors", visitors)
        hooks.wrap(xnnpack_preprocess, "serialize_xnnpack_binary", serialize)


@dataclasses.dataclass
class _Visitor:
    visitor: Any
    hook: Callable[..., Any]

    def define_node(self, *args: Any) -> Any:
        return self.hook(self.visitor.define_node, *args)


def _record_graph(work: Preprocessing, graph: Any, written_for: list[Node]) -> None:
    record = work.lowering.record
    tensors = (
        getattr(value.xvalue_union, "tensor_value", value.xvalue_union) for value in graph.xvalues
    )
    values = {
        t.id_out: f"{t.datatype.name.removeprefix('xnn_datatype_')}{list(t.dims)}" for t in tensors
    }
    rows: list[Any] = []
    for number, (xnode, node) in enumerate(zip(graph.xnodes, written_for, strict=True)):
        kind, fields = type(xnode.xnode_union).__name__, vars(xnode.xnode_union)
        op_ids = marks.served_op_ids(node)
        operands = [
            f"{k[:-3]}: {values[v]}" for k, v in fields.items() if k.endswith("_id") and v in values
        ]
        clamp = xnode.output_min_max
        fused = clamp and f"clamp to [{clamp.output_min}, {clamp.output_max}]"
        rows.append(((number, kind, "; ".join(operands), fused), op_ids))
        pointwise = kind == "XNNConv2d" and all(fields[name] == 1 for name in _POINTWISE)
        timed_as = "XNNPointwiseConv2d" if pointwise else kind
        record.delegate_nodes += (DelegateNode(work.partition, timed_as, op_ids),)
        if kind == "XNNStaticTranspose" and "_to_copy" in nodes.op_name(node.target):
            direction = "NCHW to NHWC" if list(fields["perm"]) == [0, 2, 3, 1] else "NHWC to NCHW"
            size = nodes.byte_count(node.meta.get("val"))
            record.conversions += (Conversion(work.partition, "layout", direction, size, op_ids),)
    note = "The nodes of the XNNGraph in the delegate's blob, in order."
    work.add_sheet("Serialised graph", note, ("#", "node", "tensors", "fused"), rows)


BACKEND = Xnnpack("xnnpack")
