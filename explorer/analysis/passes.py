"""Replays a pass history: the graph around each pass, its diff, and what it did to each op."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from explorer.analysis.index import Index
from explorer.record.experiments import ReplayedPass
from explorer.record.passes import Line, PassHistory, PassRun
from explorer.util import units

Graph = dict[str, Line]
_CONTEXT_LINES = 2


class Row(Struct, frozen=True):
    """A line of a diff. Both sides are None where unchanged lines are left out."""

    before: Line | None
    after: Line | None
    left_out: int = 0


class Fate(Struct, frozen=True):
    """What one pass did to one op."""

    stage: str
    words: str
    metadata_only: bool


class _Effect(Struct, frozen=True):
    op_ids: tuple[int, ...]
    words: str
    metadata_only: bool = False


def replay(history: PassHistory) -> Iterator[tuple[PassRun, Graph, Graph]]:
    """Each pass with the graph before and after it."""
    graph = {line.key: line for line in history.start}
    for run in history.passes:
        after = _apply(run, graph) if run.changes_graph else graph
        yield run, graph, after
        graph = after


def in_eager(index: Index, history: PassHistory) -> list[ReplayedPass | None]:
    """The result of running the graph in eager after each of a history's passes, if any."""
    found, turns = [], Counter[str]()
    for run in history.passes:
        found.append(
            index.replayed_passes.get((history.partition or "", run.name, turns[run.name]))
        )
        turns[run.name] += 1
    return found


def _apply(run: PassRun, graph: Graph) -> Graph:
    removed = {removal.key for removal in run.removed}
    changed = {line.key: line for line in run.changed}
    if not (removed or run.added or run.order):
        return graph | changed
    survivors = (changed.get(key, line) for key, line in graph.items() if key not in removed)
    lines: list[Line] = []
    for position, added in run.added:
        while len(lines) < position and (line := next(survivors, None)):
            lines.append(line)
        lines.append(added)
    after = {line.key: line for line in (*lines, *survivors)}
    return {key: after[key] for key in run.order} if run.order else after


def text(line: Line) -> str:
    """A node as one line of a listing, with its metadata after a `#`."""
    value = f": {line.value}" if line.value else ""
    call = f"{line.target}({line.args})" if line.args else line.target
    meta = "; ".join(map("=".join, line.meta))
    return f"{line.key}{value} = {call}" + (f"  # {meta}" if meta else "")


def diff(before: Graph, after: Graph) -> list[Row]:
    """The changed lines between two graphs, with some context.

    Lines are matched by key, so a node that was only renamed is no change.
    """
    gone: dict[str | None, list[Line]] = defaultdict(list)
    anchor = None
    for key, line in before.items():
        if key in after:
            anchor = key
        else:
            gone[anchor].append(line)
    pairs: list[tuple[Line | None, Line | None]] = [(line, None) for line in gone[None]]
    for key, line in after.items():
        pairs.append((before.get(key), line))
        if key in gone:
            pairs += ((old, None) for old in gone[key])
    changed = [at for at, (old, new) in enumerate(pairs) if old is not new and old != new]
    if not changed:
        return [Row(*pair) for pair in pairs]
    shown: list[Row] = []
    reached = 0
    for at in changed:
        start, end = max(reached, at - _CONTEXT_LINES), at + _CONTEXT_LINES + 1
        if start > reached:
            shown.append(Row(None, None, start - reached))
        shown += itertools.starmap(Row, pairs[start:end])
        reached = end
    if reached < len(pairs):
        shown.append(Row(None, None, len(pairs) - reached))
    return shown


def ops_of(index: Index, history: PassHistory, ids: Sequence[int]) -> Sequence[int]:
    """The op ids for a line's `ids`, which are of ATen calls before the edge graph exists."""
    if history.stage != "decompose":
        return ids
    return [op.id for call in ids for op in index.pieces_of[call]]


def fates(index: Index) -> dict[int, list[Fate]]:
    """What each pass did to each op, by op id, from the edge graph on."""
    found: dict[int, list[Fate]] = defaultdict(list)
    for history in (each for each in index.record.histories if each.stage != "decompose"):
        for run, before, after in replay(history):
            if before is after:
                continue
            first_effects: dict[int, _Effect] = {}
            for effect in _effects(run, before, after):
                for op_id in effect.op_ids:
                    first_effects.setdefault(op_id, effect)
            by = run.name if run.status == "between" else f"by {run.name}"
            for op_id, effect in first_effects.items():
                fate = Fate(history.stage, f"{effect.words} {by}", effect.metadata_only)
                found[op_id].append(fate)
    return found


def _effects(run: PassRun, before: Graph, after: Graph) -> Iterator[_Effect]:
    left = {op_id for line in after.values() for op_id in line.ids} if run.removed else set()
    for removal in run.removed:
        line = before[removal.key]
        if line.ids and not removal.absorbed and left.issuperset(line.ids):
            yield _Effect(line.ids, f"relieved of a {units.short_op(line.target)}")
            continue
        replacement = after.get(removal.heir or "") if removal.absorbed else None
        yield _Effect(line.ids, _removal_words(line, replacement, before))
    for line in (each for each in run.changed if each.ids):
        old = before.get(line.key, line)
        if old.target != line.target:
            yield _Effect(line.ids, f"became {line.target}")
        elif len(line.ids) > len(old.ids):
            yield _Effect(old.ids, "fused with other ops")
        elif old.value != line.value:
            yield _Effect(line.ids, f"retyped as {line.value}")
        elif old.meta != line.meta:
            names = ", ".join(name for name, text in line.meta if (name, text) not in old.meta)
            words = f"annotated ({names})" if names else "annotated"
            yield _Effect(line.ids, words, metadata_only=True)
    for _, line in run.added:
        yield _Effect(line.ids, f"given a new {units.short_op(line.target)}")


def _removal_words(line: Line, replacement: Line | None, before: Graph) -> str:
    if replacement is None:
        return "removed"
    is_new = replacement.key not in before
    if is_new and len(replacement.ids) <= len(line.ids):
        return f"replaced with {units.short_op(replacement.target)}"
    if is_new and replacement.target == line.target:
        return "rebuilt, with its neighbours fused in,"
    return f"fused into {units.short_op(replacement.target)} ({replacement.key})"


def alike(histories: Iterable[PassHistory]) -> list[list[PassHistory]]:
    """The histories grouped by equal graphs that the same passes changed in the same way."""
    groups: dict[object, list[PassHistory]] = defaultdict(list)
    for history in histories:
        effects = tuple((r.name, r.status, len(r.added), len(r.removed)) for r in history.passes)
        groups[history.structure, effects].append(history)
    return list(groups.values())
