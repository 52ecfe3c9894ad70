"""Nests the ops into groups, so that a graph of any size opens as a few boxes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from explorer.analysis.causes import rough_work
from explorer.analysis.index import Index, once_for_each_run
from explorer.record.graph import Op
from explorer.util import units

MOST_BOXES = 30
# A longer chain of boxes cannot be read without scrolling.
_MOST_RANKS = 14
_FEWEST_IN_A_RUN = 3
_MOST_TRIES = 80
_LONGEST_PAIR = 28
_Path = tuple[str, ...]


@dataclass(eq=False)
class Group:
    """Some ops that can be drawn as one box. Its `parts` are groups, or ops by their ids.

    Attributes:
        stays_folded: Whether it opens only on request, as a repeat of an earlier block does.
        is_mixed: Whether it is named after some of its ops, for want of a name of its own.
    """

    label: str
    parts: list["Group | int"] = field(default_factory=list)
    note: str = ""
    stays_folded: bool = False
    is_module: bool = False
    is_mixed: bool = False

    @cached_property
    def op_ids(self) -> list[int]:
        """The ids of all the ops inside, at any depth, in order."""
        return sorted(itertools.chain.from_iterable(map(_op_ids, self.parts)))

    def descendants(self) -> Iterator["Group"]:
        """The groups inside, at any depth, each before its own parts."""
        for part in self.parts:
            if isinstance(part, Group):
                yield part
                yield from part.descendants()


def _op_ids(part: Group | int) -> list[int]:
    return part.op_ids if isinstance(part, Group) else [part]


def by_module(index: Index) -> Group:
    """The ops grouped by the modules that they came from."""
    several_methods = len({op.method for op in index.record.ops}) > 1

    @cache
    def path(method: str, module: str) -> _Path:
        modules = tuple(module.split(".")) if module else ()
        return (f"{method}()", *modules) if several_methods else modules

    outliner = _Outliner(index.record.ops, index)
    pieces = outliner.pieces(lambda op: None)
    leads = map(outliner.lead, pieces)
    paths = {
        piece: path(op.method, op.site.module) for piece, op in zip(pieces, leads, strict=True)
    }
    return Group("", outliner.nested(pieces, paths, ()))


def by_partition(index: Index) -> Group:
    """The ops grouped by partition, with a group for each run of non-delegated ops."""
    places: dict[int, str] = {}
    runs = itertools.groupby(index.record.ops, lambda op: op.id in index.partition_of)
    for number, (is_delegated, ops) in enumerate(runs):
        for op in ops:
            between = f"not delegated {number // 2 + 1}"
            places[op.id] = index.partition_of[op.id].id if is_delegated else between
    outliner = _Outliner(index.record.ops, index)
    members: dict[str, list[Group | int]] = defaultdict(list)
    for piece in outliner.pieces(lambda op: places[op.id]):
        members[places[_op_ids(piece)[0]]].append(piece)
    groups: list[Group | int] = [
        Group(name, outliner.few(parts), stays_folded=True) for name, parts in members.items()
    ]
    return Group("", outliner.few(groups))


def opened_at_first(root: Group, ops: Sequence[Op]) -> list[Group]:
    """The groups to show open at first: the largest, as long as the picture stays readable."""

    @cache
    def read_by(box: Group | int) -> set[int]:
        """The ops outside the box whose results it reads."""
        own = _op_ids(box)
        return {source for op_id in own for source in ops[op_id].inputs}.difference(own)

    @cache
    def held_by(box: Group | int) -> set[int]:
        return set(_op_ids(box))

    def feeds(maker: Group | int, reader: Group | int) -> bool:
        return not read_by(reader).isdisjoint(held_by(maker))

    boxes, opened = list(root.parts), []
    tried: set[Group] = set()
    for _ in range(_MOST_TRIES):
        folded = (box for box in boxes if isinstance(box, Group) and not box.stays_folded)
        candidates = [group for group in folded if group not in tried]
        if not candidates:
            break
        tried.add(largest := max(candidates, key=lambda group: len(group.op_ids)))
        wider = [*(box for box in boxes if box is not largest), *largest.parts]
        if len(wider) <= MOST_BOXES and (len(boxes) == 1 or _ranks(wider, feeds) <= _MOST_RANKS):
            boxes = wider
            opened.append(largest)
    return opened


def _ranks(boxes: list[Group | int], feeds: Callable[[Group | int, Group | int], bool]) -> int:
    """The length of the longest chain of boxes."""
    in_order = sorted(boxes, key=lambda box: _op_ids(box)[-1])
    ranks: dict[Group | int, int] = {}
    for box in in_order:
        earlier = (rank for other, rank in ranks.items() if feeds(other, box))
        ranks[box] = 1 + max(earlier, default=0)
    return max(ranks.values(), default=0)


class _Outliner:
    def __init__(self, ops: Sequence[Op], index: Index) -> None:
        self._ops, self._index = ops, index
        self._hosts = quantise_hosts(index)

    def pieces(self, apart: Callable[[Op], object]) -> list[Group | int]:
        """One piece for each ATen call and its quantise ops, split wherever `apart` differs."""
        calls: dict[object, list[int]] = defaultdict(list)
        for op in self._ops:
            host, side = op, apart(op)
            if op.id in self._hosts and apart(self._ops[self._hosts[op.id]]) == side:
                host = self._ops[self._hosts[op.id]]
            calls[("op", host.id) if host.origin is None else host.origin, side].append(op.id)
        pieces = [ids[0] if len(ids) == 1 else self._call(ids) for ids in calls.values()]
        return sorted(pieces, key=lambda piece: self.lead(piece).id)

    def _call(self, op_ids: list[int]) -> Group:
        own = [self._ops[op_id] for op_id in op_ids if op_id not in self._hosts]
        first = own[0] if own else self._ops[op_ids[0]]
        name = units.short_op(self._index.origin_op(first) or first.op)
        where = _tail(first.site.module.split("."))
        return Group(name, self.few(list(op_ids)), where, stays_folded=True)

    def lead(self, part: Group | int) -> Op:
        """The part's first op, passing over quantise ops that are drawn with another op."""
        op_ids = _op_ids(part)
        if not self._hosts:
            return self._ops[op_ids[0]]
        return self._ops[next((each for each in op_ids if each not in self._hosts), op_ids[0])]

    def nested(
        self, pieces: list[Group | int], paths: dict[Group | int, _Path], prefix: _Path
    ) -> list[Group | int]:
        """The parts of the module at `prefix`, which holds these pieces."""
        members: dict[object, list[Group | int]] = defaultdict(list)
        depth = len(prefix)
        for piece in pieces:
            path = paths[piece]
            members[path[depth] if len(path) > depth else piece].append(piece)
        parts: list[Group | int] = []
        for name, inside in members.items():
            if not isinstance(name, str):
                parts += inside
                continue
            parts.append(_module((*prefix, name), self.nested(inside, paths, (*prefix, name))))
        return self.few(self._with_runs(self._with_repeats(parts), prefix))

    def _with_repeats(self, parts: list[Group | int]) -> list[Group | int]:
        """The parts, with repeats of a numbered module folded into one group after the first."""
        found: list[Group | int] = []
        for _, run in itertools.groupby(parts, self._build):
            first, *rest = run
            found.append(first)
            if isinstance(first, Group) and rest:
                repeats = [each for each in rest if isinstance(each, Group)]
                last = repeats[-1].label.rpartition(".")[2]
                several = Group(f"{repeats[0].label}–{last}", self.few(rest))
                group = repeats[0] if len(rest) == 1 else several
                how_many = f"{len(rest)} " if len(rest) > 1 else ""
                group.note = f"{how_many}built like {'.'.join(first.label.split('.')[-2:])}"
                group.stays_folded = True
                found.append(group)
        return found

    def _build(self, part: Group | int) -> object:
        """What two numbered modules have in common if they are repeats."""
        if not (isinstance(part, Group) and part.is_module and part.label[-1].isdigit()):
            return part
        ops = (self._ops[op_id] for op_id in part.op_ids if op_id not in self._hosts)
        return tuple((op.op, op.site.module_type) for op in ops if not op.constant) or part

    def _with_runs(self, parts: list[Group | int], prefix: _Path) -> list[Group | int]:
        """The parts, with each run of ops between submodules gathered into one group."""

        def is_loose(part: Group | int) -> bool:
            return not (isinstance(part, Group) and (part.is_module or part.label[-1].isdigit()))

        if all(map(is_loose, parts)):
            return parts
        found: list[Group | int] = []
        for loose, run in itertools.groupby(parts, is_loose):
            members = list(run)
            if loose and len(members) >= _FEWEST_IN_A_RUN:
                found.append(group := self._named(self.few(members)))
                group.note = _tail(prefix)
            else:
                found += members
        return found

    def few(self, parts: list[Group | int]) -> list[Group | int]:
        """The parts, gathered in order into as many groups as can be read at once."""
        if len(parts) <= _MOST_RANKS:
            return parts
        size = -(-len(parts) // (_MOST_RANKS // 2))
        chunks = (parts[at : at + size] for at in range(0, len(parts), size))
        return [self._named(self.few(chunk)) if len(chunk) > 1 else chunk[0] for chunk in chunks]

    def _named(self, parts: list[Group | int]) -> Group:
        """A group named after its first and last parts, or else after its heaviest kinds of op."""
        group, (first, *_, last) = Group("", parts), parts
        ends = [e for e in (first, last) if isinstance(e, Group) and not (e.note or e.is_mixed)]
        if len(ends) == 2:
            names = ends[0].label.partition(" … ")[0], ends[1].label.rpartition(" … ")[2]
            group.label = " … ".join(names)
            return group
        ops = sorted((self._ops[op_id] for op_id in group.op_ids), key=rough_work, reverse=True)
        kinds = list(
            dict.fromkeys(units.short_op(self._index.origin_op(op) or op.op) for op in ops)
        )
        named = kinds[: 2 if len("".join(kinds[:2])) < _LONGEST_PAIR else 1]
        group.label, group.is_mixed = ", ".join(named + ["…"] * (named != kinds)), True
        return group


def _tail(path: Sequence[str]) -> str:
    """A module's short name. It keeps any numbered block, since such blocks repeat their names."""
    numbered = next((at for at, name in enumerate(path) if name.isdigit()), len(path))
    return ".".join(path[max(0, numbered - 1) :])


def _module(path: _Path, parts: list[Group | int]) -> Group | int:
    """A module's group, or its only part. A numbered module with one submodule keeps its name."""
    if len(parts) == 1:
        [only] = parts
        if not (isinstance(only, Group) and only.is_module and path[-1].isdigit()):
            return only
        parts = only.parts
    return Group(_tail(path), parts, is_module=True)


@once_for_each_run
def quantise_hosts(index: Index) -> dict[int, int]:
    """The op that each quantise op is drawn with: the producer of its value, or its reader."""
    ops = index.record.ops
    converting = [op for op in ops if op.converts]
    is_converting = {op.id for op in converting}
    hosts: dict[int, int] = {}
    for op in converting:
        makers = (hosts.get(each) if each in is_converting else each for each in op.inputs)
        if (maker := next((each for each in makers if each is not None), None)) is not None:
            hosts[op.id] = maker
    readers = defaultdict(list)
    for op in ops:
        for source in op.inputs:
            readers[source].append(op.id)
    for op in reversed(converting):
        served = {hosts.get(each, each) for each in readers[op.id]}
        if op.id not in hosts and len(served) == 1:
            hosts[op.id] = served.pop()
    return hosts
