"""Rebuilds a serialised method's data flow and tensor lifetimes from its instructions."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

from executorch.exir import schema

from explorer.capture import program_files
from explorer.capture.emit import is_stored
from explorer.record.program import PlannedTensor


class Values:
    """Tracks which op wrote each value of an execution plan, and when each tensor is live.

    A tensor is identified by its place in memory, since a view may have no instruction of its own.

    Attributes:
        planned: The tensors in the arenas. Their lifetimes are in instruction numbers.
        state: The positions in `planned` of the tensors that are kept from call to call.
        stored_state: The names of those whose starting values the files hold.
    """

    def __init__(self, plan: Any, input_names: list[str]) -> None:
        self._plan, self._end = plan, len(plan.chains[0].instructions)
        self._writers: dict[Hashable, int] = {}
        self._made = set(plan.inputs)
        self._bases: dict[int, int] = {}
        self._live: dict[Hashable, int] = {}
        self.planned: list[PlannedTensor] = []
        self.state: set[int] = set()
        self.stored_state: list[str] = []
        for value, name in zip(plan.inputs, input_names, strict=True):
            self._begin(value, name, 0, None)

    def members(self, values: Iterable[int]) -> list[int]:
        """These values, with each list's members in its place."""
        found = []
        for at in values:
            value = self._plan.values[at].val
            is_list = isinstance(
                value, schema.TensorList | schema.OptionalTensorList | schema.IntList
            )
            found += [each for each in value.items if each >= 0] if is_list else [at]
        return found

    def tensor(self, value: int) -> Any:
        """The serialised tensor at this index, or None if the value is not a tensor."""
        held = self._plan.values[value].val
        return held if isinstance(held, schema.Tensor) else None

    def is_made(self, value: int) -> bool:
        """Whether this value is an input or a constant, or has already been written."""
        tensor = self.tensor(value)
        # Any tensor on a device has extra info too, but only a stored one has a name there.
        return value in self._made or bool(tensor.data_buffer_idx or _stored_name(tensor))

    def read(self, value: int, step: int) -> int | None:
        """Note that an instruction reads a value. Returns the id of the op that wrote it."""
        value = self._bases.get(value, value)
        place = self._place(value)
        if place not in self._live and (tensor := self.tensor(value)) and tensor.allocation_info:
            self._begin(value, _stored_name(tensor) or f"buffer {value}", 0, None)
            self.state.add(self._live[place])
            self.stored_state += [self.planned[-1].name] if is_stored(tensor) else []
            step = self._end
        if (at := self._live.get(place)) is not None and step > self.planned[at].last:
            self.planned[at] = dataclasses.replace(self.planned[at], last=step)
        return self._writers.get(place)

    def write(self, value: int, name: str, step: int, op_id: int, *, in_place: bool) -> None:
        """Note that an op writes a value. That starts a lifetime, unless in place or to state."""
        place = self._place(value)
        if not in_place and self._live.get(place) not in self.state:
            self._begin(value, name, step, op_id)
        self._writers[place] = op_id
        self._made.add(value)

    def view(self, value: int, base: int, op_id: int) -> None:
        """Note that an op makes `value` a view of `base`."""
        self._bases[value] = self._bases.get(base, base)
        self._made.add(value)
        self._writers[self._place(self._bases[value])] = op_id

    def finish(self) -> None:
        """Extend the lifetimes of the method's outputs to its end."""
        for value in self.members(self._plan.outputs):
            self.read(value, self._end)

    def _place(self, value: int) -> Hashable:
        where = (tensor := self.tensor(value)) and tensor.allocation_info
        return (where.memory_id, where.memory_offset) if where else value

    def _begin(self, value: int, name: str, step: int, op_id: int | None) -> None:
        if not ((tensor := self.tensor(value)) and (where := tensor.allocation_info)):
            return
        self._live[self._place(value)] = len(self.planned)
        planned = PlannedTensor(
            method=self._plan.name,
            name=name,
            op_id=op_id,
            arena=where.memory_id,
            offset=where.memory_offset,
            bytes=program_files.byte_count(tensor),
            first=step,
            last=step,
            shape=tuple(tensor.sizes),
            dtype=program_files.dtype_of(tensor),
        )
        self.planned.append(planned)


def _stored_name(tensor: Any) -> str | None:
    return tensor.extra_tensor_info.fully_qualified_name if tensor.extra_tensor_info else None
