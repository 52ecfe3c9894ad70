"""Plain ExecuTorch code, which is shown to the user to paste."""

import copy

from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner


def keep_off_vulkan(partitioner: VulkanPartitioner, ops: list[object]) -> VulkanPartitioner:
    """The partitioner with these ops added to its blocklist."""
    narrowed = copy.copy(partitioner)
    narrowed.operator_blocklist = {*partitioner.operator_blocklist, *ops}
    return narrowed
