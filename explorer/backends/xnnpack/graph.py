"""XNNPACK's serialised graph: recorded during `preprocess`, or read from a delegate's blob."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from executorch.backends.xnnpack import serialization
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
from executorch.backends.xnnpack.utils.xnnpack_constants import (
    XNN_VALUE_FLAG_EXTERNAL_INPUT,
    XNN_VALUE_FLAG_EXTERNAL_OUTPUT,
)
from torch.fx import Node

from explorer.backends.blobs import Blob, BlobNode, BlobTensor, ReadBytes, decompiled
from explorer.backends.xnnpack import events, targets
from explorer.capture.adapter import Preprocessing, SheetRow
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.fx import marks, nodes


def watch(hooks: Hooks, work: Preprocessing) -> None:
    """Hook `XnnpackBackend.preprocess`, to record each serialised node with its edge ops."""
    written_for: list[Node] = []

    def define(call: UpstreamCall, node: Node, graph: Any) -> Any:
        result = call()
        written_for.extend([node] * (len(graph.xnodes) - len(written_for)))
        return result

    def visitors(call: UpstreamCall) -> Any:
        written_for.clear()
        # Each partition gets visitors of its own.
        made = call()
        used = {getattr(node.target, "__name__", "") for node in call.args[0].graph.nodes}
        for name in used & made.keys():
            hooks.wrap(targets.DEFINE_NODE, define, on=made[name])
        return made

    def serialise(call: UpstreamCall, graph: Any) -> Any:
        with work.observing("XNNPACK's serialised graph"):
            _record_graph(work, list(zip(graph.xnodes, written_for, strict=True)), graph.xvalues)
        written_for.clear()
        work.reserialise = functools.partial(_reserialised, call.function, graph, call.args[1:])
        return call()

    hooks.wrap(targets.NODE_VISITORS, visitors)
    hooks.wrap(targets.SERIALISE, serialise)


def _reserialised(serialise: Any, graph: Any, rest: Any, handles: Mapping[int, int]) -> Any:
    xnodes = [
        dataclasses.replace(each, debug_handle=handles.get(each.debug_handle, each.debug_handle))
        for each in graph.xnodes
    ]
    return serialise(dataclasses.replace(graph, xnodes=xnodes), *rest)


def _record_graph(work: Preprocessing, written: list[tuple[Any, Node]], xvalues: Any) -> None:
    tensors = (getattr(each.xvalue_union, "tensor_value", each.xvalue_union) for each in xvalues)
    values = {
        t.id_out: f"{t.datatype.name.removeprefix('xnn_datatype_')}{list(t.dims)}" for t in tensors
    }
    rows: list[SheetRow] = []
    timed_nodes = []
    for number, (xnode, node) in enumerate(written):
        kind, fields = type(xnode.xnode_union).__name__, vars(xnode.xnode_union)
        op_ids = marks.served_op_ids(node)
        operands = (
            f"{name.removesuffix('_id')}: {values[value]}"
            for name, value in fields.items()
            if name.endswith("_id") and value in values
        )
        clamp = xnode.output_min_max
        fused = clamp and f"clamp to [{clamp.output_min}, {clamp.output_max}]"
        rows.append(((number, kind, "; ".join(operands), fused), op_ids))
        timed_nodes.append((events.node_kind(kind, fields), op_ids))
        if kind == "XNNStaticTranspose" and "_to_copy" in nodes.op_name(node.target):
            direction = "NCHW to NHWC" if list(fields["perm"]) == [0, 2, 3, 1] else "NHWC to NCHW"
            work.add_conversion("layout", direction, nodes.byte_count(node.meta.get("val")), op_ids)
    work.add_nodes(timed_nodes)
    note = "The nodes of the XNNGraph in the delegate's blob, in order."
    work.add_sheet("Serialised graph", note, ("#", "node", "tensors", "fused"), rows)


_EXTERNAL = XNN_VALUE_FLAG_EXTERNAL_INPUT | XNN_VALUE_FLAG_EXTERNAL_OUTPUT
_FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def read_blob(read: ReadBytes) -> Blob:
    """The graph in an XNNPACK delegate's blob."""
    header = XNNHeader.from_bytes(read(0, XNNHeader.EXPECTED_LENGTH))
    schema = (resources.files(serialization) / "schema.fbs").read_bytes()
    graph = decompiled(schema, read(header.flatbuffer_offset, header.flatbuffer_size))
    values = (each["xvalue_union"] for each in graph["xvalues"])
    tensors = {
        value["id_out"]: _tensor(value, graph.get("constant_data", []))
        for value in (each.get("tensor_value", each) for each in values)
    }
    return Blob([_node(each, tensors) for each in graph["xnodes"]], tensors)


def _tensor(value: dict[str, Any], constants: list[dict[str, Any]]) -> BlobTensor:
    dtype, shape = value["datatype"].removeprefix("xnn_datatype_"), tuple(value.get("dims", ()))
    bits = re.search(r"\d+", dtype)
    constant = value["constant_buffer_idx"]
    return BlobTensor(
        dtype=_FLOATS.get(dtype, dtype),
        shape=shape,
        bytes=math.prod(shape) * int(bits[0] if bits else 32) // 8,
        key=constants[constant].get("named_key", "") if constant else None,
        argument=value["external_id"] if value["flags"] & _EXTERNAL else None,
        is_quantized=dtype.startswith("q"),
    )


def _node(node: dict[str, Any], tensors: dict[int, BlobTensor]) -> BlobNode:
    kind, fields = node["xnode_union_type"], node["xnode_union"]
    ids = {
        name: value for name, value in fields.items() if name.endswith("_id") and value in tensors
    }
    return BlobNode(
        kind=events.node_kind(kind, fields),
        op=f"xnnpack.{kind.removeprefix('XNN')}",
        reads=tuple(value for name, value in ids.items() if not name.startswith("output")),
        writes=tuple(value for name, value in ids.items() if name.startswith("output")),
    )
