"""The peak of each memory plan."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from explorer.record.graph import Axis
from explorer.record.program import Arena, PlannedTensor, Program
from explorer.record.run import Record


@dataclass(frozen=True)
class Peak:
    """The step at which most bytes are live. The arena is larger where the plan leaves holes."""

    arena: Arena
    tensors: list[PlannedTensor]
    step: int
    live: list[PlannedTensor]

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.live)


def peaks(program: Program | None) -> list[Peak]:
    """The peak of each arena."""
    if program is None:
        return []
    return [_peak(program, arena) for arena in program.arenas]


def bounding_axes(
    record: Record, method: str, tensors: list[PlannedTensor]
) -> list[tuple[str, Axis]]:
    """The dynamic axes that these tensors' sizes depend on, each with its input's name."""
    symbols = {symbol for tensor in tensors for symbol in tensor.symbols}
    inputs = (each for each in record.inputs if each.method == method)
    return [(each.name, axis) for each in inputs for axis in each.axes if axis.symbol in symbols]


def _peak(program: Program, arena: Arena) -> Peak:
    tensors = [t for t in program.tensors if (t.method, t.arena) == (arena.method, arena.arena)]
    step = _fullest_step(tensors)
    live = sorted((t for t in tensors if t.first <= step <= t.last), key=lambda t: -t.bytes)
    return Peak(arena=arena, tensors=tensors, step=step, live=live)


def _fullest_step(tensors: list[PlannedTensor]) -> int:
    change: dict[int, int] = defaultdict(int)
    for tensor in tensors:
        change[tensor.first] += tensor.bytes
        change[tensor.last + 1] -= tensor.bytes
    steps = sorted(change)
    totals = dict(zip(steps, itertools.accumulate(change[step] for step in steps), strict=True))
    return max(totals, key=totals.__getitem__, default=0)
