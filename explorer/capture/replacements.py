"""Finds the node that does the work of each node that a pass removed.

Where a pass replaces several nodes in a row, the graphs before and after cannot tell which new
node stands for which old one. So `Node.replace_all_uses_with` is watched, and leaves a note in the
replacement's metadata, which retracing copies. Other removed nodes go with their users.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.record.passes import Line, Removal

# Holds the serial number of the tracker that follows a node, and the node's key.
STAMP = "explorer_node"
# Holds the stamps of the nodes that this one replaced, each with the moment at which it did.
REPLACED = "explorer_replaced"
_moments = itertools.count()


@dataclass
class Seen:
    """A node as it stood before or after a pass. `reads` has the keys of its inputs."""

    node: Node
    line: Line
    reads: tuple[str, ...]


Graph = Mapping[str, Seen]


def new_key(name: str, used: set[str]) -> str:
    """A key for a new node of this name, which is added to the `used` ones."""
    names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
    used.add(key := next(each for each in names if each not in used))
    return key


def watch_replacements(hooks: Hooks) -> None:
    """Make `Node.replace_all_uses_with` note on the new node which nodes it replaced."""

    def replace(call: UpstreamCall, new: Any) -> Any:
        old = call.receiver
        stamps = [*old.meta.get(REPLACED, ()), *([old.meta[STAMP]] if STAMP in old.meta else [])]
        if not stamps or not isinstance(new, Node):
            return call()
        # With `propagate_meta`, upstream demands that the new node has no metadata.
        earlier = new.meta.pop(REPLACED, {})
        result = call()
        new.meta[REPLACED] = earlier | dict.fromkeys(stamps, next(_moments))
        return result

    hooks.wrap(targets.REPLACE_USES, replace)


def removals(before: Graph, after: Graph, serial: int) -> tuple[Removal, ...]:
    """What became of each node that is gone. `serial` is that of the graph's tracker."""
    seen_replaced = _noted_replacements(after, serial)
    gone = [key for key in before if key not in after]
    if not gone:
        return ()
    users: dict[str, list[str]] = defaultdict(list)
    for key, seen in before.items():
        for source in seen.reads:
            users[source].append(key)
    replacements: dict[str, str | None] = {}
    for key in reversed(gone):
        options = (
            _replacement_through(key, user, before, after)
            if user in after
            else replacements.get(user)
            for user in users[key]
        )
        replacement, noted = next(filter(None, options), None), seen_replaced.get(key)
        replacements[key] = noted[-1] if noted and replacement not in noted else replacement
    return tuple(_removal(key, before, after, replacements) for key in gone)


def _noted_replacements(after: Graph, serial: int) -> dict[str, list[str]]:
    """For each replaced key, its latest replacement: several nodes, if retracing split that."""
    noted: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key, seen in after.items():
        for (owner, replaced), moment in seen.node.meta.get(REPLACED, {}).items():
            if owner == serial:
                noted[replaced][moment].append(key)
    for seen in after.values():
        seen.node.meta.pop(REPLACED, None)
    return {key: moments[max(moments)] for key, moments in noted.items()}


def _replacement_through(key: str, user: str, before: Graph, after: Graph) -> str | None:
    """What a surviving user reads in place of `key`; or the user, if it took over that work."""
    old, new = before[user], after[user]
    new_reads = [read for read in new.reads if read not in old.reads]
    if bypassed := [read for read in new_reads if read in before[key].reads]:
        return bypassed[0] if old.line.target == new.line.target else user
    if len(old.reads) == len(new.reads):
        return new.reads[old.reads.index(key)]
    return next(iter(new_reads), None)


def _removal(key: str, before: Graph, after: Graph, replacements: dict[str, str | None]) -> Removal:
    replacement = replacements[key]
    while (
        replacement is not None
        and replacement in after
        and after[replacement].line.target == "getitem"
        and after[replacement].reads
    ):
        replacement = after[replacement].reads[0]
    absorbed = (
        replacement is not None
        and replacement in after
        and _absorbs(before.get(replacement), after[replacement], replacements)
    )
    return Removal(key, replacement, absorbed)


def _absorbs(before: Seen | None, after: Seen, removed: dict[str, str | None]) -> bool:
    """Whether the pass gave this node new work, as opposed to only rewiring its inputs."""
    if not after.line.is_op:
        return False
    if before is None:
        return True
    if (before.line.target, before.line.meta) != (after.line.target, after.line.meta):
        return True
    rewired = {old: new for old in before.reads if (new := removed.get(old))}
    reads = tuple(rewired.get(read, read) for read in before.reads)
    return reads != after.reads or (not rewired and before.line.args != after.line.args)
