"""A compiler's estimates of cycles and memory: in all, and by op, line and module."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

from explorer.analysis.causes import rough_work
from explorer.analysis.index import Index, once_for_each_run
from explorer.record.compiled import EstimatedLayer, SramShortage
from explorer.record.graph import Op
from explorer.util import units


@dataclass(frozen=True, kw_only=True)
class Total:
    """The estimates of all partitions together. They run one at a time, and so share the SRAM."""

    cycles: int
    ms: float
    sram_bytes: int
    flash_bytes: int


@dataclass(frozen=True, kw_only=True)
class Group:
    """Layers that share an op, a line or a module. `op` is the one with most of the cycles."""

    op: Op | None
    op_ids: tuple[int, ...]
    layers: int
    cycles: int
    sram_bytes: int
    flash_bytes: int


@once_for_each_run
def total(index: Index) -> Total | None:
    """The run's estimates, or None unless every partition of an estimating backend has one."""
    record = index.record
    estimated = {each.partition for each in record.estimates}
    backends = {each.backend for each in record.partitions if each.id in estimated}
    if not estimated or any(
        p.backend in backends and p.id not in estimated for p in record.partitions
    ):
        return None
    return Total(
        cycles=sum(each.cycles for each in record.estimates),
        ms=sum(1000 * each.cycles / each.clock_hz for each in record.estimates),
        sram_bytes=max(each.sram_bytes for each in record.estimates),
        flash_bytes=sum(each.flash_bytes for each in record.estimates),
    )


@once_for_each_run
def uncounted(index: Index) -> list[Op]:
    """The ops that no estimate covers, apart from those that only convert or count sizes."""
    estimated = {each.partition for each in index.record.estimates}
    return [
        op
        for op in index.record.ops
        if not (op.converts or op.out_shape is None)
        and not ((own := index.partition_of.get(op.id)) and own.id in estimated)
    ]


def uncounted_work(index: Index) -> float:
    """The rough work of the ops that no estimate covers."""
    return sum(map(rough_work, uncounted(index)))


def what_is_left_out(index: Index) -> str:
    """A clause on the ops whose cycles are not known, or an empty string if there are none."""
    left = uncounted(index)
    return f"without the {units.count(len(left), 'op')} off the NPU" if left else ""


def fatal_shortage(index: Index) -> SramShortage | None:
    """The first lack of SRAM for which the program cannot run, if there is one."""
    shortages = (each.shortage for each in index.record.estimates)
    return next((each for each in shortages if each and each.is_fatal), None)


def main_op(index: Index, op_ids: Iterable[int]) -> Op | None:
    """The op that a layer is charged to: of those fused in it, the one with the most work."""
    ops = (index.record.ops[op_id] for op_id in op_ids)
    return max(ops, key=lambda op: (not op.converts, op.flops, rough_work(op)), default=None)


def layers(index: Index) -> Iterator[EstimatedLayer]:
    """Every partition's layers, in order."""
    return (layer for estimate in index.record.estimates for layer in estimate.layers)


@once_for_each_run
def op_cycles(index: Index) -> dict[int, int]:
    """The cycles by op id. An op that was fused into another, or removed, has 0."""
    estimated = {each.partition for each in index.record.estimates}
    found = {i: 0 for p in index.record.partitions if p.id in estimated for i in p.op_ids}
    return found | {each.op.id: each.cycles for each in grouped(index, "op") if each.op}


GROUPINGS: dict[str, Callable[[Op], Hashable]] = {
    "op": lambda op: op.id,
    "line": lambda op: (op.site.file, op.site.line),
    "module": lambda op: op.site.module,
}


def grouped(index: Index, by: str) -> list[Group]:
    """The layers summed by `op`, `line` or `module`, with the most cycles first."""
    members: dict[Hashable, list[EstimatedLayer]] = defaultdict(list)
    for layer in layers(index):
        op = main_op(index, layer.op_ids)
        members[op and (GROUPINGS[by](op),)].append(layer)
    groups = (
        Group(
            op=main_op(index, max(own, key=lambda layer: layer.cycles).op_ids),
            op_ids=tuple(dict.fromkeys(op.id for e in own if (op := main_op(index, e.op_ids)))),
            layers=len(own),
            cycles=sum(layer.cycles for layer in own),
            sram_bytes=max(layer.sram_bytes for layer in own),
            flash_bytes=sum(layer.flash_bytes for layer in own),
        )
        for own in members.values()
    )
    return sorted(groups, key=lambda group: -group.cycles)
