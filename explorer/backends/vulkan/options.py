"""Vulkan's options, and the partitioner that they make."""

import copy
from typing import Any
from unittest import mock

from executorch.backends.vulkan import patterns, utils
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.vulkan.serialization.vulkan_graph_schema import (
    VkMemoryLayout,
    VkStorageType,
)
from torch.export import ExportedProgram

from explorer.backends.calls import Call
from explorer.backends.options import Option, edge_op

_ENUMS: dict[str, Any] = {
    "storage_type_override": VkStorageType,
    "memory_layout_override": VkMemoryLayout,
}
_STORAGE = tuple(each.name for each in VkStorageType if "DEFAULT" not in each.name)
_LAYOUTS = tuple(each.name for each in VkMemoryLayout if each.name.startswith("TENSOR"))
_OP_LISTS = ("operator_blocklist", "operator_allowlist")
_MODULE_LISTS = ("nn_module_blocklist", "nn_module_allowlist")
_ONLY_UNTAGGED = "only the runtime reads it, and only with skip_tag_memory_metadata"
OPTIONS = (
    Option("texture_limits", "triple", utils.DEFAULT_TEXTURE_LIMITS, "Largest texture: x, y, z"),
    Option("small_texture_limits", "bool", False, "Use the limits of most desktop GPUs"),
    Option(
        "storage_type_override",
        "choice",
        "TEXTURE_3D",
        "Storage of untagged tensors",
        _STORAGE,
        no_effect=_ONLY_UNTAGGED,
    ),
    Option(
        "memory_layout_override",
        "choice",
        "TENSOR_WIDTH_PACKED",
        "Packing of untagged tensors",
        _LAYOUTS,
        no_effect=_ONLY_UNTAGGED,
    ),
    Option("force_fp16", "bool", False, "Compute float32 in float16, and prefer textures"),
    Option("downcast_64_bit", "bool", True, "Store 64-bit tensors in 32 bits"),
    Option("skip_tag_memory_metadata", "bool", False, "Leave storage and packing to the runtime"),
    Option("skip_memory_planning", "bool", False, "Give every tensor its own memory"),
    Option("require_dynamic_shapes", "bool", False, "Decline ops that cannot be resized"),
    Option("skip_bool_tensors", "bool", False, "Decline ops on bool tensors"),
    Option("alias_buffer_mutations", "bool", False, "Update mutated buffers in place"),
    Option(
        "buffer_limit",
        "int",
        utils.DEFAULT_BUFFER_LIMIT,
        "Largest buffer, in elements",
        no_effect="ExecuTorch stores it and never reads it",
    ),
    Option(
        "warmup_execute_after_compile",
        "bool",
        False,
        "Run once when the program is loaded",
        no_effect="only the runtime reads it",
    ),
    Option(
        "external_constants_max_data_bytes",
        "int",
        None,
        "Put constants in .ptd files of this size",
    ),
    Option("operator_blocklist", "ops", None, "Ops not to delegate"),
    Option("operator_allowlist", "ops", None, "The only ops to delegate, besides fused patterns"),
    Option(
        "nn_module_blocklist",
        "names",
        None,
        "Do not delegate modules whose type's name contains one of these",
    ),
    Option(
        "nn_module_allowlist",
        "names",
        None,
        "Delegate only modules whose type's name contains one of these",
    ),
)


def partitioner_call(options: dict[str, Any]) -> Call:
    """The call that makes a `VulkanPartitioner` with these options."""
    lists: dict[str, Any] = {}
    compile_options = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in _OP_LISTS:
            lists[name] = [edge_op(op) for op in value]
        elif name in _MODULE_LISTS:
            lists[name] = value
        else:
            compile_options[name] = _ENUMS[name][value] if name in _ENUMS else value
    blocked = lists.pop("operator_blocklist", None)
    made = Call(VulkanPartitioner, (compile_options,) if compile_options else (), lists)
    return Call(keep_off_vulkan, (made, blocked), pasted=True) if blocked else made


# `run.script()` holds this word for word.
def keep_off_vulkan(partitioner: VulkanPartitioner, ops: list[object]) -> VulkanPartitioner:
    """A copy of the partitioner with these ops on its blocklist, even inside fused patterns.

    `VulkanPartitioner` accepts a fused pattern before it reads its blocklist, and has no argument
    or method for the patterns, so the function that finds them is patched.
    """
    narrowed = copy.copy(partitioner)
    narrowed.operator_blocklist = blocked = {*partitioner.operator_blocklist, *ops}

    def is_allowed(match: Any) -> bool:
        return not any(getattr(node, "target", None) in blocked for node in match.all_nodes)

    def partition(program: ExportedProgram) -> Any:
        allowed = list(filter(is_allowed, patterns.get_all_fusable_subgraphs(program.graph_module)))
        with mock.patch.object(patterns, "get_all_fusable_subgraphs", return_value=allowed):
            return type(narrowed).partition(narrowed, program)

    narrowed.partition = partition
    return narrowed
