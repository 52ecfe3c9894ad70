"""Plain ExecuTorch code, which is shown to the user to paste."""

import copy

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner


def keep_off_xnnpack(partitioner: XnnpackPartitioner, ops: list[str]) -> XnnpackPartitioner:
    """The partitioner without its configs for these ops."""
    names = {op.partition(".")[2] for op in ops}
    configs = partitioner.target_partitioner_configs
    narrowed = copy.copy(partitioner)
    narrowed.target_partitioner_configs = {k: v for k, v in configs.items() if k not in names}
    return narrowed
