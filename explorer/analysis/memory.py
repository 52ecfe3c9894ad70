"""The peak of each memory plan."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from explorer.record.program import Arena, PlannedTensor, Program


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
    found = []
    for arena in program.arenas if program else ():
        assert program is not None
        tensors = [t for t in program.tensors if (t.method, t.arena) == (arena.method, arena.arena)]
        change: dict[int, int] = defaultdict(int)
        for tensor in tensors:
            change[tensor.first] += tensor.bytes
            change[tensor.last + 1] -= tensor.bytes
        steps = sorted(change)
        totals = dict(zip(steps, itertools.accumulate(change[step] for step in steps), strict=True))
        step = max(totals, key=totals.__getitem__, default=0)
        live = sorted((t for t in tensors if t.first <= step <= t.last), key=lambda t: -t.bytes)
        found.append(Peak(arena, tensors, step, live))
    return found
