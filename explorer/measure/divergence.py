"""Finds the first op at which a lowered program departs from its edge graph run in eager."""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from explorer.capture import marks, nodes
from explorer.capture.exported import detached
from explorer.capture.exporting import cloned
from explorer.measure.bundle import Bundle
from explorer.measure.session import Session
from explorer.measure.tolerance import Tolerance
from explorer.measure.worker import ChildFailed
from explorer.record import units
from explorer.record.measurements import Divergence, Probe


class Search:
    def __init__(
        self, session: Session, method: str, values: list[Any], tolerance: Tolerance
    ) -> None:
        self.session, self.record, self.method = session, session.record, method
        self.values, self.tolerance = values, tolerance
        self.edge = session.lowering.edge[method]
        self.taps = [node for node in self.edge.graph.nodes if self._can_tap(node)]
        self.expected: dict[Node, Any] = {}
        self.probes: dict[Node, Probe] = {}

    def _can_tap(self, node: Node) -> bool:
        """Exposing a weight or a quantised value would break the pattern that a backend matches."""
        op_id = marks.op_id(nodes.producer(node))
        if (
            node.op != "call_function"
            or op_id is None
            or not isinstance(node.meta.get("val"), torch.Tensor)
        ):
            return False
        op = self.record.ops[op_id]
        feeds_quantise = any(".quantize_" in nodes.op_name(user.target) for user in node.users)
        return not (
            op.constant
            or ".quantize_" in op.op
            or "qparams" in op.op
            or (feeds_quantise and self._is_static(node))
        )

    def _is_static(self, node: Node) -> bool:
        return not any("qparams" in nodes.op_name(user.target) for user in node.users)

    def _op_id(self, node: Node) -> int:
        """A quantised op is seen through the dequantise that follows it."""
        maker = nodes.producer(node)
        while "quantize_" in nodes.op_name(maker.target) and nodes.is_op(
            source := nodes.producer(maker.all_input_nodes[0])
        ):
            maker = source
        return marks.op_ids(maker)[0]

    def first_failing(self) -> int | None:
        """For a program that does not run: the op at which a shortened one stops running."""

        def fails(node: Node) -> bool:
            program = self._lowered([node], keep_outputs=False)
            try:
                self.session.run(program, self.method, self.values)
            except ChildFailed:
                return True
            return False

        found = self._bisect(fails)
        return None if found is None else self._op_id(found)

    def first_wrong(self, expected: list[Any], wrong_undelegated: bool | None) -> Divergence:
        outputs, self.expected = _interpret(self.edge, self.values)
        if not self._all_agree(outputs, expected):
            return self._wrong_before_lowering(wrong_undelegated)
        how: Any = "probe"
        found, why = self._probe(expected)
        if why:
            self.probes.clear()
            how, found = "bisect", self._bisect(self._wrong_when_cut_at)
            why = f" {why}, so the graph was bisected instead."
        probes = tuple(self.probes[node] for node in self.taps if node in self.probes)
        if found is None:
            note = f"No single op could be shown to be wrong.{why}"
            return Divergence(self.method, wrong_undelegated, "none", None, note, probes)
        op = self.record.ops[self._op_id(found)]
        when = {True: ", with or without a delegate", False: ", and only when delegated", None: ""}
        note = (
            f"{units.short_op(op.op).lstrip('_')} at {op.site.describe()} is the first op that is "
            "wrong"
        )
        note += f"{when[wrong_undelegated]}.{why}"
        return Divergence(self.method, wrong_undelegated, how, op.id, note, probes)

    def _all_agree(self, actual: list[Any], expected: list[Any]) -> bool:
        return len(actual) == len(expected) and all(
            v.ok for v in map(self.tolerance.judge, actual, expected)
        )

    def _wrong_before_lowering(self, wrong_undelegated: bool | None) -> Divergence:
        _, before = _interpret(self.session.lowering.programs[self.method], self.values)
        calls = [
            node
            for _, node in nodes.walk(self.session.lowering.programs[self.method].graph_module)
            if nodes.is_op(node)
        ]
        ids = (call.id for call in self.record.aten if call.method == self.method)
        wanted = {aten_id: before.get(node) for aten_id, node in zip(ids, calls, strict=True)}
        results = {marks.origin(nodes.producer(node)): node for node in self.taps}
        for origin, node in results.items():
            value = wanted.get(origin) if origin is not None else None
            if isinstance(value, torch.Tensor) and not self._judge(
                node, self.expected[node], value
            ):
                op = self.record.ops[self._op_id(node)]
                note = (
                    f"{units.short_op(op.op)} at {op.site.describe()} is already wrong in the "
                    "edge graph: a decomposition or a transform pass changed it."
                )
                return Divergence(
                    self.method,
                    wrong_undelegated,
                    "probe",
                    op.id,
                    note,
                    tuple(self.probes.values()),
                )
        note = (
            "The exported graph itself differs from the model: export froze Python logic or state."
        )
        return Divergence(self.method, wrong_undelegated, "none", None, note)

    def _judge(self, node: Node, actual: Any, expected: Any) -> bool:
        verdict = self.tolerance.judge(actual, expected)
        self.probes[node] = Probe(
            self._op_id(node), verdict.ok, verdict.max_abs_error, verdict.relative_error
        )
        return verdict.ok

    def _probe(self, expected: list[Any]) -> tuple[Node | None, str]:
        """Expose every intermediate at once. Returns the first wrong one, or why that failed."""
        returned = set(self.edge.graph.output_node().all_input_nodes)
        extra = [node for node in self.taps if node not in returned]
        try:
            outputs = self.session.run(
                self._lowered(extra, keep_outputs=True), self.method, self.values
            )
        except Exception as error:
            return (
                None,
                "The graph did not lower or run with its intermediates exposed "
                f"({type(error).__name__})",
            )
        own, tapped = outputs[: len(expected)], outputs[len(expected) :]
        if self._all_agree(own, expected):
            return (
                None,
                "Exposing the intermediates changed the lowering so that the fault vanished",
            )
        seen = dict(zip([*_user_outputs(self.edge), *extra], [*own, *tapped], strict=True))
        verdicts = [
            (node, self._judge(node, seen[node], self.expected[node]))
            for node in self.taps
            if node in seen
        ]
        return next((node for node, ok in verdicts if not ok), None), ""

    def _wrong_when_cut_at(self, node: Node) -> bool:
        try:
            outputs = self.session.run(
                self._lowered([node], keep_outputs=False), self.method, self.values
            )
        except Exception:
            return False  # A cut that does not lower shows nothing about this op.
        return not self._judge(node, outputs[-1], self.expected[node])

    def _bisect(self, test: Callable[[Node], bool]) -> Node | None:
        """A node that is bad while all that it reads is good."""
        known: dict[Node, bool] = {}

        def bad(node: Node) -> bool:
            if node not in known:
                known[node] = test(node)
            return known[node]

        taps = set(self.taps)
        culprit = next(filter(bad, _nearest(self.edge.graph.output_node(), taps)), None)
        while culprit is not None:
            ancestors = _ancestors(culprit)
            chain = [*(node for node in self.taps if node in ancestors), culprit]
            culprit = chain[bisect.bisect_left(chain, True, hi=len(chain) - 1, key=bad)]
            if (earlier := next(filter(bad, _nearest(culprit, taps)), None)) is None:
                break
            culprit = earlier
        return culprit

    def _lowered(self, taps: list[Node], *, keep_outputs: bool) -> Bundle:
        program = detached(self.edge, graph=True)
        by_name = {node.name: node for node in program.graph.nodes}
        output, signature = program.graph.output_node(), program.graph_signature
        kept = [
            (value, spec)
            for value, spec in zip(
                pytree.tree_leaves(output.args), signature.output_specs, strict=True
            )
            if keep_outputs
        ]
        added = [
            (by_name[n.name], OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None))
            for n in taps
        ]
        output.args = (tuple(value for value, _ in (*kept, *added)),)
        signature.output_specs[:] = [spec for _, spec in (*kept, *added)]
        program.graph.eliminate_dead_code()
        program.graph_module.recompile()
        return self.session.relowered({self.method: program})


def _user_outputs(program: ExportedProgram) -> list[Any]:
    pairs = zip(
        pytree.tree_leaves(program.graph.output_node().args),
        program.graph_signature.output_specs,
        strict=True,
    )
    return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def _interpret(program: ExportedProgram, values: list[Any]) -> tuple[list[Any], dict[Node, Any]]:
    """Run a graph in eager, on copies. Returns its outputs and every node's value."""
    stored, given = {**program.state_dict, **program.constants}, iter(values)
    arguments = [
        next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target]
        for spec in program.graph_signature.input_specs
    ]
    seen: dict[Node, Any] = {}

    class Recording(Interpreter):
        def run_node(self, n: Node) -> Any:
            result = super().run_node(n)
            seen[n] = cloned(result) if n.op == "call_function" else result
            return result

    with torch.no_grad():
        Recording(program.graph_module).run(*cloned(arguments), enable_io_processing=False)
    return [seen[each] if isinstance(each, Node) else each for each in _user_outputs(program)], seen


def _ancestors(node: Node) -> set[Node]:
    found: set[Node] = set()
    waiting = [node]
    while waiting:
        fresh = [source for source in waiting.pop().all_input_nodes if source not in found]
        found.update(fresh)
        waiting += fresh
    return found


def _nearest(node: Node, taps: set[Node]) -> list[Node]:
    """The tappable values that this node reads, directly or through ones that are not."""
    found: dict[Node, None] = {}
    waiting, seen = [node], {node}
    while waiting:
        for source in waiting.pop().all_input_nodes:
            if source in taps:
                found[source] = None
            elif source not in seen:
                seen.add(source)
                waiting.append(source)
    return list(found)
