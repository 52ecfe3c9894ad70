"""Finds the first op at which a lowered program departs from its edge graph run in eager."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.backends.runtime import CannotRun
from explorer.devices.device import RunFailed
from explorer.diagnose.case import Case, OutOfTime
from explorer.fx import cutting, marks, nodes
from explorer.fx.interpreting import node_values, outputs_among
from explorer.fx.programs import user_outputs
from explorer.lower.variants import DidNotLower, Variant
from explorer.measure.judge import Judge
from explorer.record.graph import Op, QuantisationRole, quantisation_role
from explorer.record.measurements import Divergence, Probe, SearchMethod
from explorer.util import units

_WHEN_WRONG = {True: ", with or without a delegate", False: ", and only when delegated", None: ""}

_OUT_OF_TIME = "The search for the first wrong op ran out of time: raise `search_seconds`."


class _CutUnusable(Exception):
    """The graph cut at this node does not lower or run, which shows nothing about the node."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name)
        self.node = node


class OpSearch:
    """Searches one method, on one input, for the first op that fails or is wrong.

    A *tap* is an intermediate value that can be made an output, and so be compared with eager's.

    Args:
        with_state: The method's edge program, with the state that some earlier calls left.
    """

    def __init__(
        self,
        case: Case,
        method: str,
        values: list[Any],
        with_state: ExportedProgram | None = None,
    ) -> None:
        self._case, self._record, self._method = case, case.record, method
        self._values = values
        self._edge = with_state or case.artefacts.observed_edge.programs[method]
        self._stores_state = with_state is not None
        self._taps: list[Node] = [node for node in self._edge.graph.nodes if self._can_tap(node)]
        self._in_eager: dict[Node, Any] = {}
        self._probes: dict[Node, Probe] = {}

    def first_failing(self) -> int | None:
        """The id of the op at which a program stops running, found by cutting its graph short."""

        def fails(node: Node) -> bool:
            try:
                self._cut_at(node)
            except RunFailed:
                return True
            return False

        try:
            found = self._bisect(fails)
        except OutOfTime:
            return None
        return None if found is None else self._op(found).id

    def first_wrong(
        self, judge: Judge, expected: list[Any], wrong_undelegated: bool | None
    ) -> Divergence:
        """Find the first wrong op of a program whose outputs are not the `expected` ones."""
        self._judge = judge
        self._taps = [node for node in self._taps if not self._judge.cannot_compare(node)]
        self._judge.also_judge(self._taps)
        self._in_eager = self._all_values(self._edge)
        if self._judge.agrees(outputs_among(self._edge, self._in_eager), expected):
            how, found, note = self._wrong_after_lowering(expected, wrong_undelegated)
        elif self._stores_state:
            how, found, note = "none", None, "The edge graph is already wrong."
        else:
            how, found, note = self._wrong_before_lowering(expected)
        probes = tuple(
            self._probes[node] for node in self._edge.graph.nodes if node in self._probes
        )
        op_id = None if found is None else self._op(found).id
        return Divergence(self._method, wrong_undelegated, how, op_id, note, probes)

    def _wrong_after_lowering(
        self, expected: list[Any], wrong_undelegated: bool | None
    ) -> tuple[SearchMethod, Node | None, str]:
        how: SearchMethod = "probe"
        found, obstacle = self._probe_all(expected)
        remark = ""
        if obstacle:
            try:
                how, found = "bisect", self._bisect(self._wrong_when_cut_at)
            except OutOfTime:
                return "none", None, _OUT_OF_TIME
            remark = f" {obstacle}, so the graph was bisected instead."
        if found is None:
            return "none", None, f"No single op could be shown to be wrong.{remark}"
        op = self._op(found)
        where = f"{units.short_op(op.op).lstrip('_')} at {op.site.describe()}"
        when = _WHEN_WRONG[wrong_undelegated]
        return how, found, f"{where} is the first op that is wrong{when}.{remark}"

    def _wrong_before_lowering(self, expected: list[Any]) -> tuple[SearchMethod, Node | None, str]:
        """Find the earliest graph that is wrong, given that the edge graph is wrong in eager."""
        exported = self._case.model.programs[self._method]
        rewritten = self._case.artefacts.programs[self._method]
        values = self._all_values(exported)
        if not self._judge.agrees(outputs_among(exported, values), expected):
            note = "The exported graph itself differs from the model: export froze Python logic"
            return "none", None, f"{note} or state."
        if rewritten is not exported:
            values = self._all_values(rewritten)
            if not self._judge.agrees(outputs_among(rewritten, values), expected):
                return "none", None, "The exported graph is right, and a fix's rewrite changed it."
        cause = "a decomposition or a transform pass changed it."
        if (found := self._first_unlike(rewritten, values)) is None:
            return "none", None, f"The exported graph is right and the edge graph is not: {cause}"
        op = self._op(found)
        where = f"{units.short_op(op.op)} at {op.site.describe()}"
        return "probe", found, f"{where} is already wrong in the edge graph: {cause}"

    def _first_unlike(self, aten: ExportedProgram, values: dict[Node, Any]) -> Node | None:
        """The first tap that ends an ATen call's decomposition and differs from its value."""
        calls = (node for _, node in nodes.walk(aten.graph_module) if nodes.is_op(node))
        ids = (call.id for call in self._record.aten if call.method == self._method)
        by_id: dict[int | None, Any] = dict(zip(ids, map(values.get, calls), strict=True))
        last_pieces = {marks.origin(nodes.producer(node)): node for node in self._taps}
        for origin, node in last_pieces.items():
            wanted = by_id.get(origin)
            if isinstance(wanted, torch.Tensor) and not self._probe(
                node, self._in_eager[node], wanted
            ):
                return node
        return None

    def _probe_all(self, expected: list[Any]) -> tuple[Node | None, str]:
        """Expose every tap at once. Returns the first wrong one, or why that did not work."""
        returned = user_outputs(self._edge)
        extra = [node for node in self._taps if node not in returned]
        try:
            outputs = self._run(cutting.returning(self._edge, extra, keep_outputs=True))
        except Exception as error:
            cause = error.__cause__ if isinstance(error, DidNotLower) else error
            obstacle = "The graph did not lower or run with its intermediates exposed"
            return None, f"{obstacle} ({type(cause).__name__})"
        if self._judge.agrees(outputs[: len(expected)], expected):
            return (
                None,
                "Exposing the intermediates changed the lowering so that the fault vanished",
            )
        seen = dict(zip([*returned, *extra], outputs, strict=True))
        wrong = [n for n in self._taps if not self._probe(n, seen[n], self._in_eager[n])]
        return next(iter(wrong), None), ""

    def _wrong_when_cut_at(self, node: Node) -> bool:
        try:
            outputs = self._cut_at(node)
        except RunFailed:
            raise _CutUnusable(node) from None
        return not self._probe(node, outputs[-1], self._in_eager[node])

    def _bisect(self, test: Callable[[Node], bool]) -> Node | None:
        """Find a tap that fails the test while all that it reads pass.

        Unusable cuts are skipped.
        """
        is_bad, taps = functools.cache(test), list(self._taps)
        while True:
            try:
                return _earliest_bad(self._edge.graph.output_node(), taps, is_bad)
            except _CutUnusable as unusable:
                taps.remove(unusable.node)

    def _can_tap(self, node: Node) -> bool:
        """Whether a node can be made an output without breaking a pattern that a backend matches.

        Weights and quantised values cannot.
        """
        op_id = marks.op_id(nodes.producer(node))
        is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
        if node.op != "call_function" or op_id is None or not is_tensor:
            return False
        op, readers = self._record.ops[op_id], {_role(user) for user in node.users}
        quantised_statically = "quantize" in readers and "qparams" not in readers
        return not (
            op.constant or op.quantisation in ("quantize", "qparams") or quantised_statically
        )

    def _op(self, node: Node) -> Op:
        """The op behind a tap. A quantised op is seen through the dequantise that follows it."""
        maker = nodes.producer(node)
        while _role(maker) in ("quantize", "dequantize"):
            source = nodes.producer(maker.all_input_nodes[0])
            if not nodes.is_op(source):
                break
            maker = source
        return self._record.ops[marks.op_ids(maker)[0]]

    def _all_values(self, program: ExportedProgram) -> dict[Node, Any]:
        calls = {node for node in program.graph.nodes if node.op == "call_function"}
        returned = program.graph.output_node().all_input_nodes
        return node_values(program, self._values, {*calls, *returned})

    def _probe(self, node: Node, actual: Any, expected: Any) -> bool:
        verdict = self._judge.compare(node, actual, expected)
        self._probes[node] = Probe(
            self._op(node).id, bool(verdict.ok), verdict.max_abs_error, verdict.relative_error
        )
        return bool(verdict.ok)

    def _cut_at(self, node: Node) -> list[Any]:
        """The outputs of the program that ends at this node. Raises `RunFailed`."""
        self._case.budget.check()
        try:
            cut = cutting.returning(self._edge, [node], keep_outputs=False)
        except Exception:
            raise _CutUnusable(node) from None
        try:
            return self._run(cut)
        except (DidNotLower, CannotRun):
            raise _CutUnusable(node) from None

    def _run(self, edge: ExportedProgram) -> list[Any]:
        variant = Variant({self._method: edge}, stores_state=self._stores_state)
        return self._case.run([(self._method, self._values)], variant)[0].outputs


def _role(node: Node) -> QuantisationRole | None:
    return quantisation_role(nodes.op_name(node.target))


def _earliest_bad(
    output: Node, taps: Sequence[Node], is_bad: Callable[[Node], bool]
) -> Node | None:
    among = set(taps)
    culprit = next(filter(is_bad, cutting.nearest_sources(output, among)), None)
    while culprit is not None:
        ancestors = cutting.ancestors(culprit)
        chain = [*(node for node in taps if node in ancestors), culprit]
        culprit = chain[bisect.bisect_left(chain, True, hi=len(chain) - 1, key=is_bad)]
        earlier = next(filter(is_bad, cutting.nearest_sources(culprit, among)), None)
        if earlier is None:
            break
        culprit = earlier
    return culprit
