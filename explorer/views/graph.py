"""The edge graph's block: each way to fold it, and how it opens."""

from explorer.analysis import outline
from explorer.analysis.index import Index
from explorer.views.schema import Folding, GraphBlock, GraphGroup


def graph(index: Index) -> GraphBlock:
    roots = {"module": outline.by_module(index), "partition": outline.by_partition(index)}
    return GraphBlock(foldings=[_folding(index, name, root) for name, root in roots.items()])


def _folding(index: Index, name: str, root: outline.Group) -> Folding:
    places = {group: at for at, group in enumerate(root.descendants())}
    parents: dict[outline.Group | int, int] = {}
    for group in (root, *places):
        parents.update(dict.fromkeys(group.parts, places.get(group, -1)))
    return Folding(
        name=name,
        groups=[GraphGroup(label=g.label, note=g.note, parent=parents[g]) for g in places],
        parents=[parents[op.id] for op in index.record.ops],
        opened=[places[group] for group in outline.opened_at_first(root, index.record.ops)],
    )
