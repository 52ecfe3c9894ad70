"""Follows one graph through passes, matching nodes by identity instead of by name.

A pass that edits in place keeps its node objects. One that retraces makes new nodes with new
names but copies their metadata, where a stamp is left for that purpose. A node with neither is
new, and takes over the ops of the nodes that it replaced.
"""

import copy
import dataclasses
import enum
import hashlib
import itertools
from collections import defaultdict
from typing import Any

from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule, Node

from explorer.capture import replacements
from explorer.capture.replacements import STAMP, Seen
from explorer.fx import marks, nodes
from explorer.record.passes import Line, PassHistory, PassRun, Removal

_KIND_NAMES = {"placeholder": "input", "get_attr": "attribute", "output": "output"}
# Provenance and bookkeeping that retracing rewrites on every node.
_NOISE = {
    "val", "tensor_meta", "example_value", "stack_trace", "from_node", "nn_module_stack",
    "torch_fn", "source_fn_stack", "seq_nr", "desc", "original_aten", "debug_handle", "custom",
    "unbacked_bindings", "delegation_tag", "match", "xnn_partitioner_config", "eager_input_vals",
    "mutation_region_id", "explorer_ops", STAMP, replacements.REPLACED,
}  # fmt: skip
_SPEC_FIELDS = ("mem_id", "mem_obj_id", "mem_offset", "etvk_node_repr")
_serials = itertools.count()


def tracker_serial(module: GraphModule) -> int:
    """The serial number of the `GraphTracker` that follows this graph, or -1 if none does."""
    stamps = (node.meta.get(STAMP) for node in module.graph.nodes)
    return max((stamp[0] for stamp in stamps if stamp), default=-1)


class GraphTracker:
    """Builds one graph's pass history, as the difference that each pass made to it."""

    def __init__(self, stage: str, method: str, partition: str | None, module: GraphModule) -> None:
        self.serial = next(_serials)
        self.stage, self.method, self.partition = stage, method, partition
        self._seen: dict[str, Seen] = {}
        self._used_keys: set[str] = set()
        self._stamped: dict[str, str] = {}
        self._passes: list[PassRun] = []
        self._seen = self._read(module)
        self._start = tuple(seen.line for seen in self._seen.values())
        self._structure = _structure(list(self._seen.values())) if partition else ""

    def copy(self) -> "GraphTracker":
        """A tracker with the same history so far. It knows a copy of the graph by its stamps."""
        duplicate = copy.copy(self)
        duplicate._used_keys, duplicate._passes = set(self._used_keys), list(self._passes)
        return duplicate

    @property
    def passes_run(self) -> int:
        """How many passes have finished on the graph."""
        return sum(run.status == "ok" for run in self._passes)

    @property
    def lines(self) -> dict[str, Line]:
        """The graph as it was last seen, by key."""
        return _lines(self._seen)

    def history(self) -> PassHistory:
        """The graph at the start, and every pass run on it so far."""
        return PassHistory(
            self.stage,
            self.method,
            self.partition,
            self._start,
            tuple(self._passes),
            self._structure,
        )

    def catch_up(self, module: GraphModule) -> None:
        """Record any change to the graph since the last pass, as a run named "between passes"."""
        run = self._diff(PassRun("between passes", "between", 0.0), module)
        if run.added or run.removed or run.changed or run.order:
            self._passes.append(run)

    def add(self, run: PassRun, module: GraphModule | None) -> None:
        """Append a pass run with its changes. `module` is None if it failed or was skipped."""
        self._passes.append(run if module is None else self._diff(run, module))

    def take(self, runs: tuple[PassRun, ...]) -> None:
        """Append the runs of passes that were run on a graph just like this one."""
        self._passes += runs

    def _diff(self, run: PassRun, module: GraphModule) -> PassRun:
        before, after = self._seen, self._read(module)
        removed = self._hand_over(before, after)
        self._seen = after
        return with_changes(run, _lines(before), _lines(after), removed)

    def _read(self, module: GraphModule) -> dict[str, Seen]:
        current = [node for _, node in nodes.walk(module)]
        keys = self._match(current)
        state: dict[str, Seen] = {}
        for node in current:
            if node not in keys:
                keys[node] = replacements.new_key(node.name, self._used_keys)
        for node in current:
            key = keys[node]
            known = self._seen.get(key)
            line = Line(
                key,
                _target(node),
                nodes.arguments_text(node, lambda each: keys.get(each, each.name)),
                "" if node.op == "output" else nodes.value_text(node.meta.get("val")),
                _metadata(node),
                known.line.ids if known else self._marked_ids(node),
            )
            state[key] = Seen(node, line, tuple(keys.get(n, n.name) for n in node.all_input_nodes))
        for key, seen in state.items():
            seen.node.meta[STAMP] = (self.serial, key)
        # Nodes may share one metadata dictionary, and then they share a stamp.
        self._stamped = {key: seen.node.meta[STAMP][1] for key, seen in state.items()}
        return state

    def _match(self, current: list[Node]) -> dict[Node, str]:
        alive = {seen.node: key for key, seen in self._seen.items()}
        keys = {node: alive[node] for node in current if node in alive}
        taken = set(keys.values())
        waiting: dict[str, list[str]] = defaultdict(list)
        for key, seen in self._seen.items():
            if key not in taken:
                waiting[_fixed_role(seen.node) or self._stamped[key]].append(key)

        def candidates(node: Node) -> list[str]:
            serial, stamp = node.meta.get(STAMP, (None, ""))
            return waiting.get(_fixed_role(node) or (stamp if serial == self.serial else ""), [])

        for node in current:
            if node not in keys:
                pool, target = candidates(node), _target(node)
                if same := next((k for k in pool if self._seen[k].line.target == target), None):
                    pool.remove(same)
                    keys[node] = same
        # Where one op became several of other kinds, the last of them yields its result.
        for node in reversed(current):
            if node not in keys and nodes.is_op(node):
                pool = candidates(node)
                if pool and self._seen[pool[-1]].line.is_op:
                    keys[node] = pool.pop()
        return keys

    def _marked_ids(self, node: Node) -> tuple[int, ...]:
        if not nodes.is_op(node):
            return ()
        if self.stage != "decompose":
            return marks.op_ids(node)
        return () if (origin := marks.origin(node)) is None else (origin,)

    def _hand_over(self, before: dict[str, Seen], after: dict[str, Seen]) -> tuple[Removal, ...]:
        """Give each removed node's ops to the node that does its work."""
        removals = replacements.removals(before, after, self.serial)
        for removal in removals:
            if removal.heir and removal.absorbed and (ids := before[removal.key].line.ids):
                self._inherit(after[removal.heir], ids)
        self._share_with_helpers(before, after, {r.heir for r in removals if r.absorbed})
        return removals

    def _share_with_helpers(
        self, before: dict[str, Seen], after: dict[str, Seen], absorbing: set[str | None]
    ) -> None:
        """Give a new replacement's op ids to the new nodes that feed it and have none."""
        frontier = [key for key in absorbing if key and key not in before]
        while frontier:
            replacement = after[frontier.pop()]
            for key in replacement.reads:
                piece = after.get(key)
                unclaimed = piece and key not in before and piece.line.is_op and not piece.line.ids
                if piece and unclaimed and replacement.line.ids:
                    self._inherit(piece, replacement.line.ids)
                    frontier.append(key)

    def _inherit(self, replacement: Seen, ids: tuple[int, ...]) -> None:
        replacement.line = dataclasses.replace(
            replacement.line, ids=marks.unique((*replacement.line.ids, *ids))
        )
        if self.stage == "decompose":
            marks.set_origin(replacement.node, replacement.line.ids[0])
        else:
            marks.set_op_ids(replacement.node, replacement.line.ids)


def _lines(graph: dict[str, Seen]) -> dict[str, Line]:
    return {key: seen.line for key, seen in graph.items()}


def with_changes(
    run: PassRun, before: dict[str, Line], after: dict[str, Line], removed: tuple[Removal, ...]
) -> PassRun:
    """A pass run with the difference between these two graphs."""
    survivors = [key for key in after if key in before]
    moved = survivors != [key for key in before if key in after]
    return dataclasses.replace(
        run,
        added=tuple(
            (at, line) for at, (key, line) in enumerate(after.items()) if key not in before
        ),
        removed=removed,
        changed=tuple(after[key] for key in survivors if before[key] != after[key]),
        order=tuple(after) if moved else None,
    )


def _target(node: Node) -> str:
    return _KIND_NAMES.get(node.op) or nodes.op_name(node.target)


def _fixed_role(node: Node) -> str | None:
    """A key for an output or `get_attr` node, whose stamp does not survive retracing."""
    if node.op == "output":
        return "%output"
    return f"%{node.op} {node.target}" if node.op == "get_attr" else None


def _structure(graph: list[Seen]) -> str:
    """A digest of the ops and their wiring, whatever the nodes are called."""
    positions = {seen.node: str(at) for at, seen in enumerate(graph)}
    wiring = [
        (seen.line.target, seen.line.value, nodes.arguments_text(seen.node, positions.__getitem__))
        for seen in graph
    ]
    return hashlib.sha256(ascii(wiring).encode()).hexdigest()[:16]


def _metadata(node: Node) -> tuple[tuple[str, str], ...]:
    if node.op == "output":
        return ()
    shown = sorted(key for key in node.meta if key not in _NOISE and isinstance(key, str))
    return tuple((key, _meta_value(node.meta[key])) for key in shown)


def _meta_value(value: Any) -> str:
    if isinstance(value, TensorSpec):
        fields = ((name, getattr(value, name, None)) for name in _SPEC_FIELDS)
        text = "".join(f" {name}={item}" for name, item in fields if item is not None)
        return f"{list(nodes.shape_of(value.shape))}{text}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_meta_value, value[:8]))}]"
    if value is None or isinstance(value, bool | int | float | str | enum.Enum):
        return str(value)[:80]
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({_meta_value(list(vars(value).values()))[1:-1]})"
    return type(value).__name__
