"""Reads a serialised method, an `ExecutionPlan`, whether it was just emitted or is in a file."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from explorer.fx import nodes
from explorer.fx.programs import SHARED_ARENA
from explorer.record import units
from explorer.record.graph import Shape
from explorer.record.program import Arena, InstructionKind, Method


def called(plan: Any, call: Any) -> tuple[str, InstructionKind]:
    """The name and the kind of an instruction."""
    if isinstance(call, schema.KernelCall):
        kernel = plan.operators[call.op_index]
        return f"{kernel.name}.{kernel.overload}" if kernel.overload else kernel.name, "kernel"
    if isinstance(call, schema.DelegateCall):
        return plan.delegates[call.delegate_index].id, "delegate"
    return type(call).__name__, "other"


def arenas(plan: Any, *, shares_state: bool) -> Iterator[Arena]:
    devices = {
        each.buffer_idx: f"{each.device_type.name.lower()}:{each.device_index}"
        for each in plan.non_const_buffer_device or ()
        if each.device_type != schema.DeviceType.CPU
    }
    # The first entry is a placeholder.
    for number, size in list(enumerate(plan.non_const_buffer_sizes))[1:]:
        shared = shares_state and number == SHARED_ARENA
        yield Arena(plan.name, number, size, devices.get(number, "cpu"), shared)


def method(plan: Any) -> Method:
    def texts(ids: Iterable[int]) -> tuple[str, ...]:
        return tuple(value_text(plan.values[each].val) for each in ids)

    return Method(plan.name, texts(plan.inputs), texts(plan.outputs))


def left_out(backends: Iterable[str], *, has_constants: bool) -> Iterator[tuple[str, str]]:
    """What no memory plan holds, each with the reason."""
    if has_constants:
        yield "constants", "they are read in place from the file"
    for backend in dict.fromkeys(backends):
        yield f"{backend}'s tensors and packed weights", "a delegate allocates its own memory"
    yield "kernel scratch space", "it comes from the runtime's temporary allocator"


def dtype_of(tensor: Any) -> str:
    return nodes.dtype_name(get_scalar_type(tensor.scalar_type))


def shape_of(tensor: Any) -> Shape:
    """The file does not say which axes of a dynamic tensor vary."""
    is_static = tensor.shape_dynamism == schema.TensorShapeDynamism.STATIC
    return tuple(int(size) if is_static else f"≤{size}" for size in tensor.sizes)


def byte_count(tensor: Any) -> int:
    return int(math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize)


def value_text(value: Any) -> str:
    if isinstance(value, schema.Tensor):
        return units.tensor(dtype_of(value), shape_of(value))
    if isinstance(value, schema.Int | schema.Double | schema.Bool | schema.String):
        return repr(next(iter(vars(value).values())))
    return "None" if isinstance(value, schema.Null) else type(value).__name__
