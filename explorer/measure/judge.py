"""Decides whether a program's values for one input match eager's.

Every comparison of outputs goes through `Judge`. Each value's tolerance depends only on the ops
that lead to it in the edge graph.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.capture.hooks import observing
from explorer.fx import buffers, marks, nodes
from explorer.fx.nodes import as_real
from explorer.fx.programs import Programs, user_outputs
from explorer.measure.sensitivity import Sensitivity
from explorer.measure.tolerance import Movement, Tolerance, Verdict, least_precise, why_vacuous
from explorer.record.graph import quantisation_role
from explorer.record.run import Record
from explorer.util import units

# One perturbed run can leave an element almost unmoved, so a value gets several.
_MOST_RUNS = 12
# On a generated input, an error up to this many times eager's own movement is not judged.
_OWN_MOVEMENTS = 2


@dataclass(frozen=True)
class Ancestry:
    """The arithmetic that leads to a value, which sets its tolerance.

    Attributes:
        dtypes: Every dtype that is computed in on the way.
        quantised: A quantise op is on the way.
        random_op: An op on the way that draws random numbers, if there is one.
    """

    dtypes: frozenset[str | None] = frozenset()
    quantised: bool = False
    random_op: str | None = None

    def joined(self, other: "Ancestry") -> "Ancestry":
        """The ancestry of a value that depends on both."""
        return Ancestry(
            self.dtypes | other.dtypes,
            self.quantised or other.quantised,
            self.random_op or other.random_op,
        )


class Judge:
    """Compares a program's values with eager's, for one method and one input.

    Its methods take a value's edge node; or the value itself, where the graph returns a constant.

    Args:
        edge: The method's edge program, or None where there is no graph, as for a bare `.pte`.
        given: The user's `(rtol, atol)`, if any.
        least: An ancestry that is added to every value's.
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
        precisions = {op_id: p.precision for p in record.partitions for op_id in p.op_ids}
        # A bound method would put the sensitivity's tensors in a cycle, to be freed much later.
        self._computes_in = functools.partial(_computes_in, precisions)
        self._ancestries: dict[Node, Ancestry] = {}
        for node in edge.graph.nodes if edge else ():
            ancestry = self._own_ancestry(node)
            for source in node.all_input_nodes:
                ancestry = ancestry.joined(self._ancestries[source])
            self._ancestries[node] = ancestry
        self._wanted = set(_compared_nodes(edge) if edge else ())
        self._sensitivity: Sensitivity | None = None
        self._can_perturb = edge is not None

    def outputs(self, actual: list[Any], expected: list[Any]) -> list[Verdict]:
        """A verdict on each output; or one failing verdict, if the counts of outputs differ."""
        returned = user_outputs(self._edge) if self._edge else [None] * len(expected)
        if not len(actual) == len(expected) == len(returned):
            detail = f"{units.count(len(actual), 'output')} where eager gives {len(expected)}"
            return [Verdict(False, detail=detail)]
        return list(map(self.compare, returned, actual, expected))

    def agrees(self, actual: list[Any], expected: list[Any]) -> bool:
        """Whether no output is wrong."""
        return all(each.ok is not False for each in self.outputs(actual, expected))

    def also_judge(self, more: list[Node]) -> None:
        """Track these intermediate nodes too, so that `compare` can take them."""
        self._wanted.update(more)
        self._sensitivity = None

    def cannot_compare(self, node: Any) -> str | None:
        """Why this node's value cannot be compared, or None if it can."""
        op = self._ancestry(node).random_op
        return op and f"{op} draws random numbers"

    def tolerance(self, node: Any) -> Tolerance:
        """The tolerance for this node's value."""
        ancestry = self._ancestry(node)
        return Tolerance(least_precise(ancestry.dtypes), ancestry.quantised, self._given)

    def compare(self, node: Any, actual: Any, expected: Any) -> Verdict:
        """The verdict on one node's value."""
        if why := self.cannot_compare(node):
            return Verdict(None, detail=why)
        verdict = self._measured(node, actual, expected)
        # A constant output can have no other value, so matching it is never vacuous.
        is_empty = verdict.ok and not self._is_constant(node) and why_vacuous(expected)
        return dataclasses.replace(
            verdict, tolerance=str(self.tolerance(node)), vacuous=is_empty or verdict.vacuous
        )

    def is_within_eagers_own_movement(self, output: int, actual: Any, expected: Any) -> bool:
        """Whether perturbations move this output in eager about as far as the program is off."""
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
        if not verdict.ok and not self._can_perturb:
            return tolerance.judge(actual, expected)
        return verdict

    def _moved(self, node: Any) -> Movement | None:
        return self._sensitivity.of(node) if self._sensitivity and isinstance(node, Node) else None

    def _is_constant(self, node: Any) -> bool:
        op_id = marks.op_id(nodes.producer(node)) if isinstance(node, Node) else None
        return op_id is not None and self._record.ops[op_id].constant

    def _draw(self) -> bool:
        """Make one more perturbed run, if that is possible and could change a verdict."""
        runs = self._sensitivity.runs if self._sensitivity else 0
        if not self._can_perturb or runs >= self._most_runs():
            return False
        assert self._edge is not None
        self._can_perturb = False
        with observing(self._record, "verify", "A tolerance for each element"):
            self._sensitivity = self._sensitivity or self._new_sensitivity(self._edge)
            self._sensitivity.draw()
            self._can_perturb = True
        return self._can_perturb

    def _most_runs(self) -> int:
        return _MOST_RUNS

    def _new_sensitivity(self, edge: ExportedProgram) -> Sensitivity:
        return Sensitivity(edge, self._inputs, self._wanted, self._computes_in)

    def _ancestry(self, node: Any) -> Ancestry:
        return self._ancestries[node] if isinstance(node, Node) else self._least

    def _own_ancestry(self, node: Node) -> Ancestry:
        """What one node adds to an ancestry. A control-flow op adds every op in its branches."""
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


def _compared_nodes(edge: ExportedProgram) -> Iterator[Node]:
    """The nodes that a graph returns, but for its buffers' new values, which no program shows."""
    returned = pytree.tree_leaves(edge.graph.output_node().args)
    for node, spec in zip(returned, edge.graph_signature.output_specs, strict=True):
        if isinstance(node, Node) and spec.kind != OutputKind.BUFFER_MUTATION:
            yield node


def _computes_in(precisions: dict[int, str | None], node: Node) -> str | None:
    op_id = marks.op_id(node)
    return None if op_id is None else precisions.get(op_id)


def _is_close_call(verdict: Verdict) -> bool:
    """Whether a wider tolerance could pass this failed verdict.

    None passes a NaN or a wrong shape.
    """
    return not verdict.ok and verdict.max_abs_error is not None and not verdict.nan_mismatches


def across_methods(
    record: Record, edge: Programs, given: tuple[float, float] | None
) -> tuple[Tolerance, str | None]:
    """The loosest tolerance of any method, and any random op that feeds a mutable buffer."""
    whole, state = Ancestry(), Ancestry()
    for program in edge.values():
        ancestries = Judge(record, program, [], given)._ancestries
        whole = whole.joined(ancestries[program.graph.output_node()])
        for node in buffers.new_values(program).values():
            state = state.joined(ancestries[node])
    return Tolerance(least_precise(whole.dtypes), whole.quantised, given), state.random_op
