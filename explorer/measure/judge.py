"""Decides whether the values that a program gave for one input are the right ones.

Each value is judged by what lies before it in the edge graph, and by nothing else in the model.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture.hooks import observing
from explorer.fx import buffers, marks, nodes, traits
from explorer.fx.programs import Programs
from explorer.measure.sensitivity import Sensitivity
from explorer.measure.tolerance import Tolerance, Verdict, least_precise
from explorer.record.graph import quantisation_role
from explorer.record.run import Record

# A draw can by chance leave an element almost unmoved, so it gets more before it is called wrong.
_MOST_DRAWS = 6


@dataclass(frozen=True)
class _Ancestry:
    """What a value has been through. `random_op` names an op before it that draws numbers."""

    dtypes: frozenset[str | None] = frozenset()
    quantised: bool = False
    random_op: str | None = None

    def joined(self, other: "_Ancestry") -> "_Ancestry":
        return _Ancestry(
            self.dtypes | other.dtypes,
            self.quantised or other.quantised,
            self.random_op or other.random_op,
        )


class Judge:
    """For one method's edge graph and one input. `given` is the user's `(rtol, atol)`.

    A value is named by its node, or by itself where the graph returns a constant.
    """

    def __init__(
        self,
        record: Record,
        edge: ExportedProgram,
        inputs: list[Any],
        given: tuple[float, float] | None,
    ) -> None:
        self._record, self._edge, self._inputs, self._given = record, edge, inputs, given
        self._precisions = {op_id: p.precision for p in record.partitions for op_id in p.op_ids}
        self._ancestries: dict[Node, _Ancestry] = {}
        for node in edge.graph.nodes:
            ancestry = self._own_ancestry(node)
            for source in node.all_input_nodes:
                ancestry = ancestry.joined(self._ancestries[source])
            self._ancestries[node] = ancestry
        self._wanted = set(edge.graph.output_node().all_input_nodes)
        self._sensitivity: Sensitivity | None = None
        self._can_nudge = given is None

    def also_judge(self, more: list[Node]) -> None:
        """Prepare for these values as well as the outputs."""
        self._wanted.update(more)
        self._sensitivity = None

    def cannot_compare(self, node: Any) -> str | None:
        op = self._ancestry(node).random_op
        return op and f"{op} draws random numbers"

    def tolerance(self, node: Any) -> Tolerance:
        ancestry = self._ancestry(node)
        return Tolerance(least_precise(ancestry.dtypes), ancestry.quantised, self._given)

    def compare(self, node: Any, actual: Any, expected: Any) -> Verdict:
        tolerance = self.tolerance(node)
        if not (isinstance(node, Node) and isinstance(expected, torch.Tensor)):
            return tolerance.judge(actual, expected)
        # Most values pass on their own size, or on the draws already made for another.
        moved = self._sensitivity.moved.get(node) if self._sensitivity else None
        verdict = tolerance.judge(actual, expected, torch.zeros(()) if moved is None else moved)
        while not verdict.ok and _is_close_call(verdict, expected) and self._draw():
            assert self._sensitivity is not None
            verdict = tolerance.judge(actual, expected, self._sensitivity.moved.get(node))
        if not verdict.ok and not self._can_nudge:
            return tolerance.judge(actual, expected)
        return verdict

    def _draw(self) -> bool:
        """Make one more pair of nudged runs, if that is possible and could change a verdict."""
        if not self._can_nudge or (self._sensitivity and self._sensitivity.draws >= _MOST_DRAWS):
            return False
        self._can_nudge = False
        with observing(self._record, "verify", "A tolerance for each element"):
            self._sensitivity = self._sensitivity or Sensitivity(
                self._edge, self._inputs, self._wanted, self._computes_in
            )
            self._sensitivity.draw()
            self._can_nudge = True
        return self._can_nudge

    def _computes_in(self, node: Node) -> str | None:
        op_id = marks.op_id(node)
        return None if op_id is None else self._precisions.get(op_id)

    def _ancestry(self, node: Any) -> _Ancestry:
        return self._ancestries[node] if isinstance(node, Node) else _Ancestry()

    def _own_ancestry(self, node: Node) -> _Ancestry:
        """A control-flow op's includes that of every op in its branches."""
        bodies = (each for _, body in nodes.branches(node) for _, each in nodes.walk(body))
        ancestry = _Ancestry()
        for each in (node, *bodies):
            name = nodes.op_name(each.target)
            dtypes = {nodes.dtype_name(t.dtype) for t in nodes.tensors(each.meta.get("val"))}
            own = _Ancestry(
                dtypes=frozenset({*dtypes, self._computes_in(each)}),
                quantised=quantisation_role(name) == "quantize",
                random_op=name if traits.draws_numbers(each) else None,
            )
            ancestry = ancestry.joined(own)
        return ancestry


def _is_close_call(verdict: Verdict, expected: torch.Tensor) -> bool:
    """Whether a wider tolerance could change the verdict. It excuses no NaN, shape or integer."""
    inexact = expected.is_floating_point() or expected.is_complex()
    return inexact and verdict.max_abs_error is not None and not verdict.nan_mismatches


def across_methods(
    record: Record, edge: Programs, given: tuple[float, float] | None
) -> tuple[Tolerance, str | None]:
    """The tolerance for what any method may have computed, and a random op behind any state."""
    whole, state = _Ancestry(), _Ancestry()
    for program in edge.values():
        ancestries = Judge(record, program, [], given)._ancestries
        whole = whole.joined(ancestries[program.graph.output_node()])
        for node in buffers.new_values(program).values():
            state = state.joined(ancestries[node])
    return Tolerance(least_precise(whole.dtypes), whole.quantised, given), state.random_op
