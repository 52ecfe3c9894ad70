"""Follows a partition through the passes of a compiler that has a graph of its own, such as MIL."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from explorer.capture.graph_diff import GraphTracker, with_changes
from explorer.record.passes import Line, PassHistory, PassRun, Removal

# Gives a graph's nodes in order. A node keeps its key from pass to pass.
ReadLines = Callable[[Any], Iterable[Line]]


class LineTracker:
    """Continues an FX graph's pass history, from its conversion to another `language` on."""

    def __init__(self, earlier: GraphTracker, language: str, graph: Any, read: ReadLines) -> None:
        self.stage, self.partition = earlier.stage, earlier.partition
        self._earlier, self._read, self._lines = earlier.history(), read, earlier.lines
        self._passes: list[PassRun] = []
        self.add(PassRun(f"in the conversion to {language}", "between", 0.0), graph)

    @property
    def passes_run(self) -> int:
        """How many passes have finished on the graph."""
        return sum(run.status == "ok" for run in self._passes)

    def history(self) -> PassHistory:
        """The FX graph at the start, and every pass since."""
        return dataclasses.replace(self._earlier, passes=(*self._earlier.passes, *self._passes))

    def add(self, run: PassRun, graph: Any) -> None:
        """Append a pass run with its changes. `graph` is None if it failed or was skipped."""
        if graph is not None:
            before, self._lines = self._lines, {line.key: line for line in self._read(graph)}
            run = with_changes(run, before, self._lines, _removals(before, self._lines))
        self._passes.append(run)


def _removals(before: dict[str, Line], after: dict[str, Line]) -> tuple[Removal, ...]:
    """Each removed node, with the last node that has taken on its first op."""
    heirs = {
        op_id: key
        for key, line in after.items()
        for op_id in line.ids
        if key not in before or op_id not in before[key].ids
    }
    gone = ((key, line.ids and heirs.get(line.ids[0])) for key, line in before.items())
    return tuple(Removal(key, heir or None, bool(heir)) for key, heir in gone if key not in after)
