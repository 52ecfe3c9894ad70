"""Plain ExecuTorch code, which is shown to the user to paste."""

import copy
from typing import Any
from unittest import mock

from executorch.backends.vulkan import patterns
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from torch.export import ExportedProgram


def keep_off_vulkan(partitioner: VulkanPartitioner, ops: list[object]) -> VulkanPartitioner:
    """The partitioner with these ops on its blocklist, which then holds in fused patterns too."""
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
