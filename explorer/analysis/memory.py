"""The peak of each memory plan."""

from collections import defaultdict
from dataclasses import dataclass

from explorer.analysis.index import Index, once_for_each_run
from explorer.record.graph import Axis
from explorer.record.program import Arena, PlannedTensor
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
        """The bytes that are live at the peak. Overlapping tensors count once."""
        return _covered(self.live)


@once_for_each_run
def peaks(index: Index) -> list[Peak]:
    """The peak of each arena."""
    program = index.record.program
    if program is None:
        return []
    planned = defaultdict(list)
    for tensor in program.tensors:
        planned[tensor.method, tensor.arena].append(tensor)
    return [_peak(arena, planned[arena.method, arena.arena]) for arena in program.arenas]


def bounding_axes(
    record: Record, method: str, tensors: list[PlannedTensor]
) -> list[tuple[str, Axis]]:
    """The dynamic axes that these tensors' sizes depend on, each with its input's name."""
    symbols = {symbol for tensor in tensors for symbol in tensor.symbols}
    inputs = (each for each in record.inputs if each.method == method)
    return [(each.name, axis) for each in inputs for axis in each.axes if axis.symbol in symbols]


def _peak(arena: Arena, own: list[PlannedTensor]) -> Peak:
    # Some saved runs list a view beside its base. Their `memory` table keeps both rows.
    bases: dict[tuple[int, int, int, int], PlannedTensor] = {}
    for tensor in own:
        bases.setdefault((tensor.offset, tensor.bytes, tensor.first, tensor.last), tensor)
    tensors = list(bases.values())
    step = _fullest_step(tensors)
    live = sorted((t for t in tensors if t.first <= step <= t.last), key=lambda t: -t.bytes)
    return Peak(arena=arena, tensors=tensors, step=step, live=live)


def _fullest_step(tensors: list[PlannedTensor]) -> int:
    starting: dict[int, list[PlannedTensor]] = defaultdict(list)
    growth: dict[int, int] = defaultdict(int)
    for tensor in tensors:
        starting[tensor.first].append(tensor)
        growth[tensor.first] += tensor.bytes
        growth[tensor.last + 1] -= tensor.bytes
    live: list[PlannedTensor] = []
    fullest, most, summed = 0, -1, 0
    for step in sorted(growth):
        live += starting[step]
        summed += growth[step]
        # Tensors may overlap, so their sum is only a bound.
        if starting[step] and summed > most:
            live = [tensor for tensor in live if tensor.last >= step]
            if (covered := _covered(live)) > most:
                fullest, most = step, covered
    return fullest


def _covered(tensors: list[PlannedTensor]) -> int:
    """Bytes that several tensors hold, as when an op works in place, count once."""
    total = reached = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        end = tensor.offset + tensor.bytes
        total += max(0, end - max(reached, tensor.offset))
        reached = max(reached, end)
    return total
