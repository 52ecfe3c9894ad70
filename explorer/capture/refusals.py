"""Listens to a partitioner while it works, then gives a reason for each op that it did not take.

Watches `WhyNoPartition.__call__`, `WhyNoPartitionReporter.report_reject`, the support check of
`CapabilityBasedPartitioner`, and `check_constraints` of a config-based partitioner's configs.
A backend's package subclasses `Listener` to make the reasons concrete.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from executorch.exir.backend.canonical_partitioners.config_partitioner import format_target_name
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture import targets, verdicts
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.fx import marks, nodes
from explorer.record.graph import Decline, Obstacle, Op, ReasonKind, Refusal, Suggestion
from explorer.record.run import Record
from explorer.util import units

_ABOUT_SIZES = re.compile(r"dynamic|symbolic|SymInt", re.IGNORECASE)
_FIXED_SIZES = Suggestion(
    "Export with those axes at a fixed size, and pad the input or export a method for each size."
)


class Listener:
    """Collects one partitioner's support checks and reasons, and explains its refusals.

    Attributes:
        words: The partitioner's own reasons, by node.
        accepted: The answer of its support check, by node.
        failed_check: The condition on which that check said no, by node.
    """

    # Tracing a check as it runs slows it, so a backend that can run one again turns this off.
    traces_checks = True

    def __init__(self, record: Record, name: str, partitioner: Any) -> None:
        self.record, self.name, self.partitioner = record, name, partitioner
        self.configs: dict[str, Any] = getattr(partitioner, "target_partitioner_configs", {})
        self.words: dict[Node, list[str]] = defaultdict(list)
        self.accepted: dict[Node, bool] = {}
        self.failed_check: dict[Node, verdicts.Why] = {}

    def hear(self, node: Node, reason: str) -> None:
        """Note a reason that the partitioner gave for declining a node."""
        text = " ".join(str(reason).split())
        if text and text not in self.words[node]:
            self.words[node].append(text)

    def install(self, hooks: Hooks) -> None:
        """Hook the partitioner's support checks and reasons until `hooks` closes."""
        hooks.wrap(targets.WHY_NO_PARTITION, self._overhear)
        hooks.wrap(targets.REPORT_REJECT, self._overhear)
        # A config-based partitioner uses this check only to group what its configs have chosen.
        if not self.configs:
            hooks.wrap(targets.NODE_SUPPORTED, self._check)
        for config in self.configs.values():
            hooks.wrap(targets.CHECK_CONSTRAINTS, self._check, on=config)

    def _overhear(self, call: UpstreamCall, node: Node, reason: str) -> Any:
        self.hear(node, reason)
        return call()

    def _check(self, call: UpstreamCall, node: Node) -> Any:
        if self.traces_checks and nodes.is_op(node):
            verdict, self.failed_check[node] = verdicts.traced(call)
        else:
            verdict = call()
        self.accepted[node] = bool(verdict)
        return verdict

    def suggest(self, refusal: Refusal, node: Node) -> Suggestion | None:
        """Advice or a fix for this refusal, if the backend has any."""
        return None

    def config_for(self, node: Node) -> Any:
        """A config-based partitioner's config for this node's op, or None."""
        return self.configs.get(format_target_name(getattr(node.target, "__name__", "")))

    def explain(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        """Why this op was not delegated. Called once the partitioner has returned."""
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
        kind = type(self.partitioner).__name__
        detail = f"{kind} did not tag it, and no support check or reason was observed"
        return Refusal(op.id, self.name, "unknown", detail=detail)

    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        """Why the support check rejected this op, or what the partitioner said of it."""
        if self.words.get(node):
            return self.refusal(op, node, "other", "")
        why = self.failed_check.get(node, verdicts.Why())
        if why.established:
            return dataclasses.replace(
                self.derived(op, "other", why.text), quotes_code=True, values=why.values
            )
        said = why.text or f"{self.name}'s support check returned False"
        return Refusal(op.id, self.name, "unknown", detail=f"{said}; the cause is not established")

    def decline(self, node: Node, keep: Callable[[Node], bool]) -> Decline:
        """Why `keep`, the filter from `ops_to_not_decompose`, said no to this call."""
        if words := "; ".join(self.words.get(node, ())):
            return Decline(self.name, words)
        why = self.failed_check.get(node) or verdicts.traced(lambda: keep(node))[1]
        # A user's own partitioner has source text that a shared run must not hold.
        if not type(self.partitioner).__module__.startswith("executorch."):
            return Decline(self.name, "", "", "")
        return Decline(self.name, "", why.text, why.values)

    def as_part_of_a_whole(self, op: Op, refusal: Refusal) -> Refusal:
        """An unsupported op's refusal, with the reason for the call that it comes from, if any."""
        call = None if op.origin is None else self.record.aten[op.origin]
        decline = (
            next((e for e in call.declines if e.partitioner == self.name), None) if call else None
        )
        if not (call and decline and refusal.obstacle == "no_support"):
            return refusal
        detail = f"{self.name} declined {units.short_op(call.op)} whole, so it was decomposed"
        detail += f"; {decline.detail}" if decline.detail else ""
        kind: ReasonKind = "reported" if decline.words else "derived"
        is_about_sizes = _ABOUT_SIZES.search(decline.words + decline.detail)
        return Refusal(
            op.id, self.name, kind, "whole", decline.words, detail,
            suggestion=_FIXED_SIZES if is_about_sizes else None, values=decline.values,
        )  # fmt: skip

    def why_dropped(self, node: Node, program: ExportedProgram) -> str:
        """Why an op that passed the support check is still in no partition."""
        return "it passed the support check, and was dropped with its group afterwards"

    def derived(self, op: Op, obstacle: Obstacle, detail: str, cause: int | None = None) -> Refusal:
        """A refusal whose reason the explorer worked out. `cause` is the id of an op to blame."""
        return Refusal(op.id, self.name, "derived", obstacle, "", detail, cause)

    def refusal(
        self, op: Op, node: Node, obstacle: Obstacle, detail: str, cause: int | None = None
    ) -> Refusal:
        """A refusal that quotes the partitioner if it gave a reason, and adds our own `detail`."""
        words = "; ".join(self.words.get(node, ()))
        kind: ReasonKind = "reported" if words else "derived"
        return Refusal(op.id, self.name, kind, obstacle, words, detail, cause)

    def for_argument(self, op: Op, node: Node, why: verdicts.Why, otherwise: str = "") -> Refusal:
        """A refusal over the op's arguments. `why` comes from running the failed check again."""
        refusal = self.refusal(op, node, "argument", why.text or otherwise)
        dynamic = [at for at, size in enumerate(op.out_shape or ()) if isinstance(size, str)]
        if dynamic and _ABOUT_SIZES.search(refusal.reason):
            axes = (
                f"{'axes' if len(dynamic) > 1 else 'axis'} {units.listing(list(map(str, dynamic)))}"
            )
            values = f"a dynamic size, which it has on {axes}"
            return dataclasses.replace(refusal, values=values, suggestion=_FIXED_SIZES)
        return dataclasses.replace(refusal, values=why.values)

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
        """The earliest node among this value's sources that already had its dtype."""
        dtype = nodes.first_output(node)[1]
        while same := [n for n in node.all_input_nodes if nodes.first_output(n)[1] == dtype]:
            node = same[0]
        return node

    def describe_dtype(self, node: Node, argument: Node) -> tuple[str, int | None]:
        """Words for an argument's dtype and where that comes from, and the id of that op."""
        role = nodes.argument_names(node).get(argument, "input")
        source, cause = self.source_of(self.dtype_origin(argument))
        return f"its {role} is {nodes.first_output(argument)[1]}, from {source}", cause
