"""How an input differs from the one that the program was exported with."""

from collections.abc import Iterator
from typing import Any

import torch

from explorer.fx import nodes
from explorer.record.graph import Input
from explorer.record.measurements import Check, InputMismatch
from explorer.record.run import Record


def mismatches(
    record: Record, method: str, number: int, values: list[Any]
) -> Iterator[InputMismatch]:
    """Each way in which these flat inputs differ from the method's exported signature."""
    exported = [each for each in record.inputs if each.method == method]
    if len(values) != len(exported):
        text = f"{len(values)} values were given, and {method} was exported with {len(exported)}"
        yield InputMismatch(method, number, "signature", text)
        return
    for spec, value in zip(exported, values, strict=True):
        if isinstance(value, torch.Tensor) and spec.shape is not None:
            yield from _tensor_mismatches(spec, number, value)


def _tensor_mismatches(spec: Input, number: int, value: torch.Tensor) -> Iterator[InputMismatch]:
    shape, name = spec.shape or (), f"`{spec.name}`"
    fixed_differs = any(
        isinstance(a, int) and a != b for a, b in zip(shape, value.shape, strict=False)
    )
    if nodes.dtype_name(value.dtype) != spec.dtype or value.dim() != len(shape) or fixed_differs:
        text = f"{name} is {nodes.value_text(value)}, and was exported as {spec.dtype}{list(shape)}"
        yield InputMismatch(spec.method, number, "signature", text)
        return
    for axis in spec.axes:
        if axis.bound and (length := value.shape[axis.index]) > axis.bound:
            cap = f"the example's length, {axis.bound}, because it was given no maximum"
            limit = cap if axis.declared_upper is None else f"its declared maximum, {axis.bound}"
            text = f"axis {axis.index} of {name} is {length} long, and is capped at {limit}"
            yield InputMismatch(spec.method, number, "bound", text, axis.symbol)
    given, order = nodes.dim_order(value), spec.dim_order or ()
    if [axis for axis in given if axis in order] != [axis for axis in order if axis in given]:
        text = (
            f"the memory order of {name} differs from the exported one: it is "
            f"{_order_name(given)}, "
            f"and the program expects {_order_name(order)}"
        )
        yield InputMismatch(spec.method, number, "memory_order", text)


def unlike_repeats(record: Record, call: Check, values: list[Any]) -> Iterator[InputMismatch]:
    """A mismatch for each pair of inputs that differ here, but were one tensor at export."""
    exported = [each for each in record.inputs if each.method == call.method]
    given = {each.name: value for each, value in zip(exported, values, strict=True)}
    for each in exported:
        if each.same_as and not given[each.name].equal(given[each.same_as]):
            text = (
                f"`{each.same_as}` and `{each.name}` differ. The example passed one tensor as "
                "both, so export took them for one input"
            )
            yield InputMismatch(call.method, call.input, "repeated", text)


def unusual_orders(record: Record, method: str) -> Iterator[InputMismatch]:
    """A mismatch for each example tensor whose memory order is likely to make the program fail."""
    for spec in record.inputs:
        if spec.method == method and spec.has_unusual_order:
            text = f"`{spec.name}` is {_order_name(spec.dim_order or ())}, and export keeps that"
            yield InputMismatch(method, 0, "example_order", text)


def _order_name(order: tuple[int, ...]) -> str:
    ascending = sorted(order)
    if list(order) == ascending:
        return "contiguous"
    channels_last = [*(axis for axis in ascending if axis != 1), 1]
    return (
        "channels-last" if list(order) == channels_last else f"stored in axis order {list(order)}"
    )


def in_exported_order(record: Record, method: str, values: list[Any]) -> list[Any]:
    """The same flat inputs, each stored in the memory order that it was exported with."""

    def laid_out(spec: Input, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or spec.dim_order is None:
            return value
        order = [
            *(axis for axis in range(value.dim()) if axis not in spec.dim_order),
            *spec.dim_order,
        ]
        in_order = spec.dim_order == tuple(sorted(spec.dim_order))
        return (
            value.contiguous()
            if in_order
            else torch.empty_permuted(value.shape, order, dtype=value.dtype).copy_(value)
        )

    exported = (each for each in record.inputs if each.method == method)
    return [laid_out(spec, value) for spec, value in zip(exported, values, strict=True)]
