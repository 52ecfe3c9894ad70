"""Decides whether the values that a program gave for one input are the right ones."""

from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from explorer.fx import nodes, traits
from explorer.measure import tolerance
from explorer.measure.tolerance import Verdict
from explorer.record.run import Record


class Judge:
    def __init__(
        self,
        record: Record,
        edge: ExportedProgram,
        inputs: list[Any],
        given: tuple[float, float] | None,
    ) -> None:
        self._edge, self._tolerance = edge, tolerance.for_record(record, given)

    def cannot_compare(self, node: Node | None) -> str | None:
        for _, each in nodes.walk(self._edge.graph_module):
            if traits.draws_numbers(each):
                return f"{nodes.op_name(each.target)} draws random numbers"
        return None

    def rule(self, node: Node | None) -> str:
        return str(self._tolerance)

    def expect_all(self, wanted: list[Node]) -> None:
        pass

    def compare(self, node: Node | None, actual: Any, expected: Any) -> Verdict:
        return self._tolerance.judge(actual, expected)
