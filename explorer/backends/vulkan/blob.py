"""The graph in a Vulkan delegate's blob."""

import math
from importlib import resources
from typing import Any

from executorch.backends.vulkan import serialization
from executorch.backends.vulkan.serialization.vulkan_graph_serialize import VulkanDelegateHeader

from explorer.backends.blobs import Blob, BlobNode, BlobTensor, ReadBytes, decompiled
from explorer.backends.vulkan.graph import item_bytes


def read_blob(read: ReadBytes) -> Blob:
    """Upstream's `flatbuffer_to_vk_graph` cannot read a graph that holds an infinity."""
    header = VulkanDelegateHeader.from_bytes(read(0, VulkanDelegateHeader.EXPECTED_LENGTH))
    schema = (resources.files(serialization) / "schema.fbs").read_bytes()
    graph = decompiled(schema, read(header.flatbuffer_offset, header.flatbuffer_size))
    values, outputs = graph["values"], graph.get("output_ids", [])
    arguments = {value: at for at, value in enumerate(graph.get("input_ids", []))}
    arguments |= {value: at - len(outputs) for at, value in enumerate(outputs)}
    tensors = {
        at: _tensor(each["value"], graph.get("constants", []), arguments.get(at))
        for at, each in enumerate(values)
        if each["value_type"] == "VkTensor"
    }

    def among(ids: list[int]) -> tuple[int, ...]:
        is_list = {each: values[each]["value_type"] == "ValueList" for each in ids}
        members = (values[each]["value"]["items"] if is_list[each] else [each] for each in ids)
        return tuple(each for own in members for each in own if each in tensors)

    calls = ((call["name"], call["args"]) for call in graph.get("chain", []))
    nodes = [BlobNode(name, name, among(args[:-1]), among(args[-1:])) for name, args in calls]
    return Blob(nodes, tensors)


def _tensor(value: dict[str, Any], constants: list[Any], argument: int | None) -> BlobTensor:
    dtype, shape, constant = value["datatype"], tuple(value.get("dims", ())), value["constant_id"]
    return BlobTensor(
        dtype=dtype.lower(),
        shape=shape,
        bytes=math.prod(shape) * item_bytes(dtype),
        key=constants[constant].get("named_key", "") if constant >= 0 else None,
        argument=argument,
        is_quantized=constant >= 0 and dtype in ("INT8", "UINT8"),
    )
