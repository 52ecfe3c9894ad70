"""Records which ATen ops each partitioner asked to keep whole, that is, not to decompose.

Watches a partitioner's `ops_to_not_decompose` and the filter that it returns. The answers are
kept, so that another partitioner can be asked the same questions without decomposing again.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.refusals import Listener
from explorer.fx import marks, nodes
from explorer.record.graph import Decline
from explorer.record.run import Record


@dataclass
class Request:
    """What one call of a partitioner's `ops_to_not_decompose` returned.

    Attributes:
        turn: The partitioner's place in its list.
        verdicts: Each node that the returned filter was asked about, with its op and the answer.
    """

    turn: int
    program: ExportedProgram
    ops: frozenset[Any]
    has_filter: bool
    verdicts: list[tuple[Node, Any, bool]] = field(default_factory=list)


class KeepRecorder:
    """Notes who kept each ATen call whole. `preserved` are the ops that the config keeps."""

    def __init__(self, record: Record, preserved: list[Any]) -> None:
        self.record, self._preserved = record, preserved
        self.requests: list[Request] = []
        self._asked: dict[str, set[str]] = {}
        self._declined: dict[tuple[str, int], Decline] = {}

    def watch(self, hooks: Hooks, listener: Listener, turn: int) -> None:
        """Hook one partitioner's `ops_to_not_decompose`. `turn` is its place in its list."""

        def ask(call: UpstreamCall, program: ExportedProgram) -> Any:
            ops, keep = call()
            request = Request(turn, program, frozenset(ops), keep is not None)
            self.requests.append(request)
            self._asked.setdefault(listener.name, set()).update(map(nodes.op_name, ops))

            def filtered(node: Node) -> bool:
                verdict = bool(keep(node))
                if node.op == "call_function" and node.target in request.ops:
                    request.verdicts.append((node, node.target, verdict))
                    if not verdict and (origin := marks.origin(node)) is not None:
                        self._declined[listener.name, origin] = listener.decline(node, keep)
                return verdict

            return ops, keep and filtered

        listener.install(hooks)
        hooks.wrap(targets.OPS_TO_KEEP, ask, on=listener.partitioner)

    def record_answers(self) -> None:
        """Note on each ATen call in the record who kept it whole, or why it was not kept."""
        askers = {**self._asked, "preserve_ops": set(map(nodes.op_name, self._preserved))}
        calls = []
        for call in self.record.aten:
            wanted = [name for name, ops in askers.items() if call.op in ops]
            kept_by = tuple(name for name in wanted if (name, call.id) not in self._declined)
            because = self._why_not_kept(call.id, wanted, call.op) if wanted else None
            declines = filter(None, (self._declined.get((name, call.id)) for name in wanted))
            answers = {"kept_by": kept_by, "not_kept_because": because, "declines": (*declines,)}
            calls.append(dataclasses.replace(call, **answers))  # type: ignore[arg-type]
        self.record.aten = tuple(calls)

    def _why_not_kept(self, aten_id: int, wanted: list[str], op: str) -> str | None:
        for name in wanted:
            if decline := self._declined.get((name, aten_id)):
                declined = f"{name} keeps this op from being decomposed, but declined this call"
                return f"{declined}: “{decline.words}”" if decline.words else declined
        others = [name for name, ops in self._asked.items() if op not in ops]
        return f"{wanted[0]} asked to keep it, but {others[0]} did not" if others else None


def would_decompose_alike(requests: Iterable[Request], partitioner: Any) -> bool:
    """Whether this partitioner keeps the same ops whole as the one that made `requests`."""
    transform = type(partitioner).transform_for_pre_decomposition
    if transform is not Partitioner.transform_for_pre_decomposition:
        return False
    for request in requests:
        ops, keep = partitioner.ops_to_not_decompose(request.program)
        if frozenset(ops) != request.ops or (keep is not None) != request.has_filter:
            return False
        for node, target, verdict in request.verdicts:
            # Upstream has since swapped the kept ops for stand-ins.
            stand_in, node.target = node.target, target
            try:
                if bool(keep(node)) != verdict:
                    return False
            finally:
                node.target = stand_in
    return True
