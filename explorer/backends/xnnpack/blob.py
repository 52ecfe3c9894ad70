"""The graph in an XNNPACK delegate's blob."""

import math
import re
from importlib import resources
from typing import Any

from executorch.backends.xnnpack import serialization
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
from executorch.backends.xnnpack.utils.xnnpack_constants import (
    XNN_VALUE_FLAG_EXTERNAL_INPUT,
    XNN_VALUE_FLAG_EXTERNAL_OUTPUT,
)

from explorer.backends.blobs import Blob, BlobNode, BlobTensor, ReadBytes, decompiled
from explorer.backends.xnnpack import events

_EXTERNAL = XNN_VALUE_FLAG_EXTERNAL_INPUT | XNN_VALUE_FLAG_EXTERNAL_OUTPUT
_FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def read_blob(read: ReadBytes) -> Blob:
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
