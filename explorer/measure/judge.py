"""Decides whether the values that a program gave for one input are the right ones.

Every comparison of outputs goes through `Judge`. Each value is judged by what lies before it in
the edge graph, and by nothing else in the model.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture.hooks import observing
from explorer.fx import buffers, marks, nodes
from explorer.fx.nodes import as_real
from explorer.fx.programs import Programs, user_outputs
from explorer.measure.sensitivity import Sensitivity
from explorer.measure.tolerance import Movement, Tolerance, Verdict, emptiness, least_precise
from explorer.record.graph import quantisation_role
from explorer.record.run import Record
from explorer.util import units

# A draw can by chance leave an element almost unmoved, so it gets more before it is called wrong.
_MOST_DRAWS = 6
_OWN_MOVEMENTS = 2


@dataclass(frozen=True)
class Ancestry:
    """What a value has been through. `random_op` names an op before it that draws numbers."""

    dtypes: frozenset[str | None] = frozenset()
    quantised: bool = False
    random_op: str | None = None

    def joined(self, other: "Ancestry") -> "Ancestry":
        return Ancestry(
            self.dtypes | other.dtypes,
            self.quantised or other.quantised,
            self.random_op or other.random_op,
        )


class Judge:
    """Compares values for one method and one input.

    A value is named by its node, or by itself where the graph returns a constant.

    Args:
        edge: None where there is no graph, as for a bare `.pte`.
        given: The user's `(rtol, atol)`.
        least: What every value is taken to have been through.
    """

    def __init__(
        self,
        record: Record,
        edge: ExportedProgram | None,
        inputs: list[Any],
        given: tuple[float, float] | None,
        least: Ancestry | None = None,
    ) -> None:
        self._record, self._edge, self._inputs, self._given = record, edge, inputs, given
        self._least = least or Ancestry()
        self._precisions = {op_id: p.precision for p in record.partitions for op_id in p.op_ids}
        self._ancestries: dict[Node, Ancestry] = {}
        for node in edge.graph.nodes if edge else ():
            ancestry = self._own_ancestry(node)
            for source in node.all_input_nodes:
                ancestry = ancestry.joined(self._ancestries[source])
            self._ancestries[node] = ancestry
        self._wanted = set(edge.graph.output_node().all_input_nodes if edge else ())
        self._sensitivity: Sensitivity | None = None
        self._can_nudge = edge is not None

    def outputs(self, actual: list[Any], expected: list[Any]) -> list[Verdict]:
        """A verdict on each output; or a single one, where their numbers differ."""
        returned = user_outputs(self._edge) if self._edge else [None] * len(expected)
        if not len(actual) == len(expected) == len(returned):
            detail = f"{units.count(len(actual), 'output')} where eager gives {len(expected)}"
            return [Verdict(False, detail=detail)]
        return list(map(self.compare, returned, actual, expected))

    def agrees(self, actual: list[Any], expected: list[Any]) -> bool:
        """Whether no output is wrong."""
        return all(each.ok is not False for each in self.outputs(actual, expected))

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
        if why := self.cannot_compare(node):
            return Verdict(None, detail=why)
        verdict = self._measured(node, actual, expected)
        # An output that depends on no input has no other value to show.
        is_empty = verdict.ok and not self._is_constant(node) and emptiness(expected)
        return dataclasses.replace(
            verdict, tolerance=str(self.tolerance(node)), vacuous=is_empty or verdict.vacuous
        )

    def is_within_eagers_own_movement(self, output: int, actual: Any, expected: Any) -> bool:
        """Whether nudges move an output that was judged wrong about as far as it is off."""
        moved = self._edge and self._moved(user_outputs(self._edge)[output])
        if not (moved and torch.is_tensor(actual) and actual.shape == expected.shape):
            return False
        got, wanted = as_real(actual), as_real(expected)
        if not wanted.is_floating_point() or moved.distance.shape != wanted.shape:
            return False
        errors = (got.double() - wanted.double()).nan_to_num(math.inf).abs()[got != wanted]
        distance = moved.distance.double()[got != wanted]
        return bool((errors <= _OWN_MOVEMENTS * distance.clamp(min=distance.median())).all())

    def _measured(self, node: Any, actual: Any, expected: Any) -> Verdict:
        tolerance = self.tolerance(node)
        if not (isinstance(node, Node) and isinstance(expected, torch.Tensor)):
            return tolerance.judge(actual, expected)
        # Most values pass on their own size, or on the draws already made for another.
        verdict = tolerance.judge(actual, expected, self._moved(node) or Movement(torch.zeros(())))
        if self._given and (expected.is_floating_point() or expected.is_complex()):
            return verdict
        while _is_close_call(verdict) and self._draw():
            verdict = tolerance.judge(actual, expected, self._moved(node))
        if not verdict.ok and not self._can_nudge:
            return tolerance.judge(actual, expected)
        return verdict

    def _moved(self, node: Any) -> Movement | None:
        return self._sensitivity.of(node) if self._sensitivity and isinstance(node, Node) else None

    def _is_constant(self, node: Any) -> bool:
        op_id = marks.op_id(nodes.producer(node)) if isinstance(node, Node) else None
        return op_id is not None and self._record.ops[op_id].constant

    def _draw(self) -> bool:
        """Make one more pair of nudged runs, if that is possible and could change a verdict."""
        if not self._can_nudge or (self._sensitivity and self._sensitivity.draws >= _MOST_DRAWS):
            return False
        assert self._edge is not None
        self._can_nudge = False
        with observing(self._record, "verify", "A tolerance for each element"):
            self._sensitivity = self._sensitivity or self._new_sensitivity(self._edge)
            self._sensitivity.draw()
            self._can_nudge = True
        return self._can_nudge

    def _new_sensitivity(self, edge: ExportedProgram) -> Sensitivity:
        return Sensitivity(edge, self._inputs, self._wanted, self._computes_in)

    def _computes_in(self, node: Node) -> str | None:
        op_id = marks.op_id(node)
        return None if op_id is None else self._precisions.get(op_id)

    def _ancestry(self, node: Any) -> Ancestry:
        return self._ancestries[node] if isinstance(node, Node) else self._least

    def _own_ancestry(self, node: Node) -> Ancestry:
        """A control-flow op's includes that of every op in its branches."""
        bodies = (each for _, body in nodes.branches(node) for _, each in nodes.walk(body))
        ancestry = self._least
        for each in (node, *bodies):
            name = nodes.op_name(each.target)
            dtypes = {nodes.dtype_name(t.dtype) for t in nodes.tensors(each.meta.get("val"))}
            own = Ancestry(
                dtypes=frozenset({*dtypes, self._computes_in(each)}),
                quantised=quantisation_role(name) == "quantize",
                random_op=name if nodes.draws_numbers(each) else None,
            )
            ancestry = ancestry.joined(own)
        return ancestry


def _is_close_call(verdict: Verdict) -> bool:
    """Whether a wider tolerance could change the verdict. It excuses no NaN and no shape."""
    return not verdict.ok and verdict.max_abs_error is not None and not verdict.nan_mismatches


def across_methods(
    record: Record, edge: Programs, given: tuple[float, float] | None
) -> tuple[Tolerance, str | None]:
    """The tolerance for what any method may have computed, and a random op behind any state."""
    whole, state = Ancestry(), Ancestry()
    for program in edge.values():
        ancestries = Judge(record, program, [], given)._ancestries
        whole = whole.joined(ancestries[program.graph.output_node()])
        for node in buffers.new_values(program).values():
            state = state.joined(ancestries[node])
    return Tolerance(least_precise(whole.dtypes), whole.quantised, given), state.random_op
