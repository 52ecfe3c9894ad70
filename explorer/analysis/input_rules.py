"""What a program accepts as each input, in words: its dtype, memory order and valid sizes."""

import re
from collections.abc import Iterator

from explorer.analysis.index import Index
from explorer.record.generated import SizeGuard
from explorer.record.graph import Axis, Input
from explorer.record.run import Record
from explorer.util import units

_SYMBOL = re.compile(r"\b[su]\d+\b")
_ONLY_BOUNDS = "A .pte gives each axis's largest size, but not which axes may be smaller."


def described(index: Index, given: Input) -> tuple[str, str]:
    """What an app must pass as this input, and any remarks on it."""
    if given.shape is None:
        return _scalar(index.record, given)
    dynamic = {axis.index for axis in given.axes}
    shape = tuple("?" if at in dynamic else size for at, size in enumerate(given.shape))
    clauses = (
        f"Pass {units.tensor(given.dtype, shape)}",
        _memory_order(given),
        *(f"axis {axis.index} is {_sizes(index, given, axis)}" for axis in given.axes),
    )
    return "; ".join(filter(None, clauses)), " ".join(_remarks(index, given))


def _scalar(record: Record, given: Input) -> tuple[str, str]:
    # A bare file has only the value. A model's input has its type first, as in `int 3`.
    kind, _, value = ("", "", given.dtype) if record.is_bare else given.dtype.partition(" ")
    if not kind.startswith("Sym"):
        return f"Pass {value}", "Export fixed this value, and the runtime refuses any other."
    methods = record.program.methods if record.program else ()
    in_file = (
        f"The file declares it as {text}, and the runtime refuses any other value."
        for each in methods
        if each.name == given.method
        for text in each.inputs[given.position : given.position + 1]
    )
    return "It was exported as a dynamic number", next(in_file, "")


def _memory_order(given: Input) -> str:
    if len(given.shape or ()) < 2:
        return ""
    if given.dim_order is None:
        return "memory order not recorded"
    if given.has_unusual_order:
        return f"stored in axis order {list(given.dim_order)}"
    return "contiguous" if list(given.dim_order) == sorted(given.dim_order) else "channels-last"


def _axis_name(given: Input, axis: Axis) -> str:
    return f"{given.name}.shape[{axis.index}]"


def _guards(record: Record, given: Input, axis: Axis) -> list[SizeGuard]:
    """The size guards on an axis, but for those that verify found harmless."""
    own = (given.method, _axis_name(given, axis))
    return [e for e in record.size_guards if (e.method, e.axis) == own and e.outcome != "harmless"]


def _tried(index: Index, given: Input, axis: Axis) -> Iterator[tuple[int, bool | None]]:
    """The size of this axis in each check of a generated input, with the result."""
    for check in index.own_checks:
        generated = index.generated.get((check.method, check.input))
        size = generated and generated.sizes.get(_axis_name(given, axis))
        if size and check.method == given.method:
            yield size, check.ok


def _sizes(index: Index, given: Input, axis: Axis) -> str:
    """The valid sizes of an axis: a formula in other axes, or else a range."""
    inputs = [each for each in index.record.inputs if each.method == given.method]
    # The first axis that has a size names it.
    names = {e.symbol: _axis_name(each, e) for each in inputs[::-1] for e in each.axes[::-1]}
    if names[axis.symbol] != _axis_name(given, axis):
        return names[axis.symbol]
    is_derived = not _SYMBOL.fullmatch(axis.symbol)
    if is_derived and set(symbols := _SYMBOL.findall(axis.symbol)) <= set(names) and symbols:
        return _SYMBOL.sub(lambda found: names[found[0]], axis.symbol)
    if guards := _guards(index.record, given, axis):
        return guards[0].served
    # Export starts a range at 2 even where a size of 1 works.
    at_one = {ok for size, ok in _tried(index, given, axis) if size == 1}
    low = 1 if at_one == {True} else max(1, axis.lower or 1)
    sizes = f"{low} to {axis.bound}" if axis.bound else f"{low} or more, with no known bound"
    return f"{sizes}, of the form {_SYMBOL.sub('n', axis.symbol)}" if is_derived else sizes


def _remarks(index: Index, given: Input) -> Iterator[str]:
    record = index.record
    if record.is_bare and any(isinstance(size, str) for size in given.shape or ()):
        yield _ONLY_BOUNDS
    for axis in given.axes:
        if guards := _guards(record, given, axis):
            conditions = units.listing([each.condition for each in guards])
            yield f"Export assumed {conditions}, which the runtime does not check."
        elif failed := {size for size, ok in _tried(index, given, axis) if ok is False}:
            yield f"Verify failed with axis {axis.index} at {min(failed)}."
        if axis.bound and axis.declared_upper is None:
            yield f"Axis {axis.index} has no maximum, so it is capped at the example's length."
    if given.same_as:
        yield f"It must equal {given.same_as}: the example passed one tensor as both."
    if record.program and any(name == given.name for name, _ in record.program.unplanned):
        yield "The runtime does not copy it, so keep its memory alive during the call."
