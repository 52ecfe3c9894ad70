"""Finds where a made-up input leads a model to values on which kernels need not agree."""

import math
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.fx import nodes
from explorer.fx.interpreting import outputs_of
from explorer.fx.nodes import as_real
from explorer.util import units

_CASTS = ("to", "_to_copy", "type_as")


def is_finite(values: Any) -> bool:
    return all(as_real(each).isfinite().all() for each in nodes.tensors(values))


def has_undefined_values(program: ExportedProgram, inputs: list[Any]) -> bool:
    """Whether the outputs depend on a NaN, or on a float that its integer dtype cannot hold.

    One that the model discards, as in `where(x > 0, x.log(), 0)`, does not count.
    """

    def with_others(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function: Any = node.target
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        if result.is_floating_point():
            return result.nan_to_num(1, math.inf, -math.inf) if result.isnan().any() else result
        is_cast = units.short_op(nodes.op_name(node.target)) in _CASTS
        if is_cast and args[0].is_floating_point() and result.dtype != torch.bool:
            return result.where(args[0].trunc().double() == result.double(), result + 1)
        return result

    exact, other = (outputs_of(program, inputs, each) for each in (None, with_others))
    return not all(map(torch.equal, nodes.tensors(exact), nodes.tensors(other)))
