"""Plain ExecuTorch code, which is shown to the user to paste."""

import copy
from typing import Any
from unittest import mock

from executorch.backends.aoti import aoti_partitioner
from torch.export import ExportedProgram
from torch.fx import Graph, Node


def comes_from(sources: list[Any], ops: list[str]) -> bool:
    """Whether a node was decomposed from one of these ops, going by its `from_node`."""
    return any(each.target in ops or comes_from(each.from_node, ops) for each in sources)


def keep_off_aoti(partitioner: Any, ops: list[str]) -> Any:
    """The partitioner, leaving these ops to be decomposed for ExecuTorch's own kernels."""

    def is_taken(node: Node) -> bool:
        name = getattr(node.target, "__name__", "")
        return name not in ops and not comes_from(node.meta.get("from_node", []), ops)

    def ops_to_not_decompose(program: ExportedProgram) -> Any:
        kept, check = partitioner.ops_to_not_decompose(program)
        return [op for op in kept if str(op) not in ops], check

    def partition(program: ExportedProgram) -> Any:
        candidates = aoti_partitioner.get_non_lowered_nodes

        def fewer(graph: Graph) -> list[Node]:
            return list(filter(is_taken, candidates(graph)))

        with mock.patch.object(aoti_partitioner, "get_non_lowered_nodes", fewer):
            return partitioner.partition(program)

    narrowed = copy.copy(partitioner)
    narrowed.ops_to_not_decompose, narrowed.partition = ops_to_not_decompose, partition
    return narrowed
