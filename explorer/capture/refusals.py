"""Listens to a partitioner while it works, then gives a reason for each op that it left.

Watches `WhyNoPartition.__call__`, `WhyNoPartitionReporter.report_reject`, the support check of
`CapabilityBasedPartitioner`, and `check_constraints` of a config-based partitioner's configs.
A backend's module subclasses `Listener` to make the reasons concrete.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from executorch.exir.backend import utils as backend_utils
from executorch.exir.backend.canonical_partitioners.config_partitioner import format_target_name
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner

from explorer.capture import marks, nodes, verdicts
from explorer.capture.hooks import Hooks
from explorer.record import units
from explorer.record.graph import Obstacle, Op, Refusal
from explorer.record.run import Record


class Listener:
    # Tracing a check as it runs slows it, so a backend that can run one again turns this off.
    traces_checks = True
    # Set when only the partitioner's options have changed since it last ran.
    retagging = False

    def __init__(self, record: Record, name: str, partitioner: Any) -> None:
        self.record, self.name, self.partitioner = record, name, partitioner
        self.configs: dict[str, Any] = getattr(partitioner, "target_partitioner_configs", {})
        self.words: dict[Node, list[str]] = defaultdict(list)
        self.accepted: dict[Node, bool] = {}
        self.failed_check: dict[Node, str] = {}

    def hear(self, node: Node, reason: str) -> None:
        text = " ".join(str(reason).split())
        if text and text not in self.words[node]:
            self.words[node].append(text)

    def install(self, hooks: Hooks) -> None:
        def supported(original: Callable[..., Any], owner: Any, node: Node) -> Any:
            return self._check(node, functools.partial(original, owner, node))

        def constraints(original: Callable[..., Any], node: Node, program: Any) -> Any:
            return self._check(node, functools.partial(original, node, program))

        hooks.wrap(backend_utils.WhyNoPartition, "__call__", self.overhear)
        hooks.wrap(backend_utils.WhyNoPartitionReporter, "report_reject", self.overhear)
        # A config-based partitioner uses this check only to group what its configs have chosen.
        if not self.configs:
            hooks.wrap(CapabilityBasedPartitioner, "_is_node_supported", supported)
        for config in self.configs.values():
            hooks.wrap(config, "check_constraints", constraints)

    def overhear(self, original: Callable[..., Any], owner: Any, node: Node, reason: str) -> Any:
        self.hear(node, reason)
        return original(owner, node, reason)

    def _check(self, node: Node, check: Callable[[], Any]) -> Any:
        if self.traces_checks and nodes.is_op(node):
            verdict, self.failed_check[node] = verdicts.traced(check)
        else:
            verdict = check()
        self.accepted[node] = bool(verdict)
        return verdict

    def config_for(self, node: Node) -> Any:
        return self.configs.get(format_target_name(getattr(node.target, "__name__", "")))

    def explain(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        """Why this untagged op stayed. Called once the partitioner has returned."""
        if self.accepted.get(node):
            return self.derived(op, "group", self.why_dropped(node, program))
        if node in self.accepted or self.words.get(node):
            return self.explain_declined(op, node, program)
        if op.parent is not None and not any(n.graph is node.graph for n in self.accepted):
            parent = self.record.ops[op.parent]
            detail = f"it is in a branch of {units.short_op(parent.op)}, and {self.name} "
            return self.derived(op, "group", detail + "does not look inside branches", parent.id)
        if self.configs and not self.config_for(node):
            return self.derived(op, "no_support", f"{self.name} has no config for {op.op}")
        detail = f"{type(self.partitioner).__name__} left it untagged, with no check or reason seen"
        return Refusal(op.id, self.name, "unknown", detail=detail)

    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        if self.words.get(node):
            return self.refusal(op, node, "other", "")
        detail = self.failed_check.get(node) or f"{self.name}'s support check returned False"
        return self.derived(op, "other", detail)

    def why_dropped(self, node: Node, program: ExportedProgram) -> str:
        return "it passed the support check, and was dropped with its group afterwards"

    def derived(self, op: Op, obstacle: Obstacle, detail: str, cause: int | None = None) -> Refusal:
        return Refusal(op.id, self.name, "derived", obstacle, "", detail, cause)

    def refusal(
        self, op: Op, node: Node, obstacle: Obstacle, detail: str, cause: int | None = None
    ) -> Refusal:
        """In the partitioner's words where it had any, with what was established besides."""
        words = "; ".join(self.words.get(node, ()))
        kind: Any = "reported" if words else "derived"
        return Refusal(op.id, self.name, kind, obstacle, words, detail, cause)

    def source_of(self, node: Node) -> tuple[str, int | None]:
        """Where a value comes from, in the user's terms, and the op that makes it."""
        maker = nodes.producer(node)
        if not nodes.is_op(maker):
            return f"`{maker.name}`", None
        if nodes.is_delegate(maker) or (op_id := marks.op_id(maker)) is None:
            return "an earlier delegate", None
        op = self.record.ops[op_id]
        name = units.short_op(op.op)
        origin = "" if op.origin is None else units.short_op(self.record.aten[op.origin].op)
        made_from = f" (from {origin})" if origin and origin != name.removesuffix("_copy") else ""
        return f"{name}{made_from} at {op.site.describe()}", op_id

    def dtype_origin(self, node: Node) -> Node:
        """The furthest node upstream along which this value already had its dtype."""
        dtype = nodes.first_output(node)[1]
        while same := [n for n in node.all_input_nodes if nodes.first_output(n)[1] == dtype]:
            node = same[0]
        return node

    def describe_dtype(self, node: Node, argument: Node) -> tuple[str, int | None]:
        role = nodes.argument_names(node).get(argument, "input")
        source, cause = self.source_of(self.dtype_origin(argument))
        return f"its {role} is {nodes.first_output(argument)[1]}, from {source}", cause
