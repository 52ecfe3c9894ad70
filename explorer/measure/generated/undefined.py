"""Finds where a made-up input leads a model to values on which kernels need not agree."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.fx import nodes
from explorer.fx.interpreting import outputs_of
from explorer.measure.tolerance import as_real
from explorer.record import units

_CASTS = ("to", "_to_copy", "type_as")


def is_finite(values: Any) -> bool:
    return all(as_real(each).isfinite().all() for each in nodes.tensors(values))


def has_undefined_values(program: ExportedProgram, inputs: list[Any]) -> bool:
    """Whether the graph makes a NaN, or converts a float to an integer that cannot hold it."""
    found = False

    def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal found
        function: Any = node.target
        result = function(*args, **kwargs)
        name = units.short_op(nodes.op_name(node.target))
        # These leave their memory as they found it.
        if "empty" not in name:
            found |= any(as_real(each).isnan().any() for each in nodes.tensors(result))
        found |= name in _CASTS and _overflows(args[0], result)
        return result

    outputs_of(program, inputs, call)
    return found


def _overflows(source: torch.Tensor, result: torch.Tensor) -> bool:
    if not source.is_floating_point() or result.is_floating_point() or result.dtype == torch.bool:
        return False
    return not result.is_complex() and not source.trunc().double().equal(result.double())
