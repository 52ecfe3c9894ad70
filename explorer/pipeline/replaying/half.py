"""Estimates what computing in float16 does, by rounding what each op of a delegate reads and makes.

An op itself is computed in float32, as fused kernels accumulate.
"""

import bisect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import marks
from explorer.fx.interpreting import CallNode, outputs_of
from explorer.fx.programs import detached
from explorer.record.experiments import Overflow
from explorer.record.graph import Partition

_LARGEST = torch.finfo(torch.float16).max


class InHalf:
    """Runs the partitions that compute in float16.

    Args:
        overflowing: The only ops that are let overflow; by default, all.

    Attributes:
        overflows: The largest value of each op that has one beyond float16's, in running order.
    """

    def __init__(self, overflowing: Collection[int] | None = None) -> None:
        self._overflowing = overflowing
        self.overflows: dict[int, float] = {}

    def __call__(
        self, partition: Partition, built: ExportedProgram, inputs: list[Any], call: CallNode
    ) -> list[Any]:
        def rounding(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            op_id = next(iter(marks.served_op_ids(node)), partition.op_ids[0])
            args, kwargs = _on_floats(lambda each: self._rounded(op_id, each), (args, kwargs))
            return _on_floats(lambda each: self._rounded(op_id, each), call(node, args, kwargs))

        if partition.precision != "float16":
            return outputs_of(built, inputs, call)
        # The serialiser clamps constants to the range.
        stored = detached(built)
        stored._state_dict, stored._constants = _on_floats(
            lambda each: each.detach().clamp(-_LARGEST, _LARGEST),
            (stored.state_dict, stored.constants),
        )
        return outputs_of(stored, inputs, rounding)

    def _rounded(self, op_id: int, values: torch.Tensor) -> torch.Tensor:
        rounded = values.half().float()
        beyond = rounded.isinf() & values.isfinite()
        if not beyond.any():
            return rounded
        self.overflows.setdefault(op_id, float(values[beyond].abs().max()))
        if self._overflowing is None or op_id in self._overflowing:
            return rounded
        return torch.where(beyond, values, rounded)


def harmful_overflow(seen: dict[int, float], is_wrong: Callable[[InHalf], bool]) -> Overflow | None:
    """The first without which the outputs are right. A mask that overflows does no harm."""
    ops = list(seen)
    needed = bisect.bisect_left(range(len(ops)), True, key=lambda n: is_wrong(InHalf(ops[:n])))
    return Overflow(ops[needed - 1], seen[ops[needed - 1]]) if needed else None


def _on_floats(function: Callable[[torch.Tensor], torch.Tensor], values: Any) -> Any:
    return pytree.tree_map_only(
        torch.Tensor, lambda each: function(each) if each.dtype == torch.float32 else each, values
    )
