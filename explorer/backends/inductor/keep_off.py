"""Plain ExecuTorch code, which is shown to the user to paste."""

import copy
from typing import Any
from unittest import mock

from executorch.backends.aoti import aoti_partitioner
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from explorer.backends.keep_off import chosen_nodes


def keep_off_aoti(partitioner: Any, ops: list[str], number: int | None = None) -> Any:
    """The partitioner, leaving these ops to be decomposed for ExecuTorch's own kernels."""

    def ops_to_not_decompose(program: ExportedProgram) -> Any:
        kept, check = partitioner.ops_to_not_decompose(program)
        return [op for op in kept if str(op) not in ops], check

    def partition(program: ExportedProgram) -> Any:
        candidates = aoti_partitioner.get_non_lowered_nodes
        hidden = {node for op in ops for node in chosen_nodes(program, op, number)}

        def fewer(graph: Graph) -> list[Node]:
            return [node for node in candidates(graph) if node not in hidden]

        with mock.patch.object(aoti_partitioner, "get_non_lowered_nodes", fewer):
            return partitioner.partition(program)

    narrowed = copy.copy(partitioner)
    narrowed.ops_to_not_decompose, narrowed.partition = ops_to_not_decompose, partition
    return narrowed
