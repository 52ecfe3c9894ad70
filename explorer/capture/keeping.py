"""Which ATen ops each partitioner asked to keep whole.

Watches a partitioner's `ops_to_not_decompose` and the filter that it returns. The answers are
kept, so that another partitioner can be asked the same questions without decomposing again.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture import marks, nodes
from explorer.capture.hooks import Hooks
from explorer.capture.refusals import Listener
from explorer.record.run import Record


@dataclass
class Request:
    turn: int
    program: ExportedProgram
    ops: frozenset[Any]
    verdicts: list[tuple[Node, Any, bool]] = field(default_factory=list)


class KeepRecorder:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.requests: list[Request] = []
        self._asked: dict[str, set[str]] = {}
        self._declined: dict[tuple[str, int], str] = {}

    def watch(self, hooks: Hooks, listener: Listener, turn: int) -> None:
        def ask(original: Callable[..., Any], program: ExportedProgram) -> Any:
            ops, keep = original(program)
            request = Request(turn, program, frozenset(ops))
            self.requests.append(request)
            self._asked.setdefault(listener.name, set()).update(map(nodes.op_name, ops))

            def filtered(node: Node) -> bool:
                verdict = bool(keep(node))
                if node.op == "call_function" and node.target in request.ops:
                    request.verdicts.append((node, node.target, verdict))
                    if not verdict and (origin := marks.origin(node)) is not None:
                        self._declined[listener.name, origin] = "; ".join(listener.words[node])
                return verdict

            return ops, keep and filtered

        listener.install(hooks)
        hooks.wrap(listener.partitioner, "ops_to_not_decompose", ask)

    def finish(self, preserved: list[Any]) -> None:
        """`preserved` are the ops that the compile config keeps."""
        askers = {**self._asked, "preserve_ops": set(map(nodes.op_name, preserved))}
        calls = []
        for call in self.record.aten:
            wanted = [name for name, ops in askers.items() if call.op in ops]
            kept_by = tuple(name for name in wanted if (name, call.id) not in self._declined)
            because = self._why_not_kept(call.id, wanted, call.op) if wanted else None
            calls.append(dataclasses.replace(call, kept_by=kept_by, not_kept_because=because))
        self.record.aten = tuple(calls)

    def _why_not_kept(self, aten_id: int, wanted: list[str], op: str) -> str | None:
        for name in wanted:
            if (words := self._declined.get((name, aten_id))) is not None:
                return f"{name} keeps this op, but declined this call" + (words and f": “{words}”")
        others = [name for name, ops in self._asked.items() if op not in ops]
        return f"{wanted[0]} asked to keep it, but {others[0]} did not" if others else None


def would_decompose_alike(requests: list[Request], partitioner: Any) -> bool:
    """Whether this partitioner gives the same answers that were given in `requests`."""
    transform = type(partitioner).transform_for_pre_decomposition
    if transform is not Partitioner.transform_for_pre_decomposition:
        return False
    for request in requests:
        ops, keep = partitioner.ops_to_not_decompose(request.program)
        if frozenset(ops) != request.ops:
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
