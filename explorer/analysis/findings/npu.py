"""Findings from a compiler's estimates: where the cycles go, and what does not fit in SRAM."""

from collections.abc import Iterator

from explorer.analysis import estimates
from explorer.analysis.findings.finding import Advice, Cost, Finding, advice_for, at_op
from explorer.analysis.index import Index
from explorer.record.compiled import EstimatedLayer, SramShortage
from explorer.record.graph import Op
from explorer.util import units

_MOST_OPS, _COSTLY_SHARE = 3, 0.1
# Below this share of the NPU's best rate in the model, a layer is said to use it poorly.
_POOR_USE = 0.25


def _cost(index: Index, cycles: int) -> Cost:
    whole = sum(each.cycles for each in index.record.estimates)
    return Cost(min(1.0, cycles / max(1, whole)), cycles=cycles)


def costly_layers(index: Index) -> Iterator[Finding]:
    """The op that takes the most cycles, and any others that take a large share."""
    groups = [(each.op, each) for each in estimates.grouped(index, "op") if each.op and each.cycles]
    for at, (op, group) in enumerate(groups[:_MOST_OPS]):
        cost = _cost(index, group.cycles)
        if at == 0 or cost.share >= _COSTLY_SHARE:
            layers = [
                e for e in estimates.layers(index) if estimates.main_op(index, e.op_ids) is op
            ]
            message = f"{_named(op)} takes {'many' if at else 'the most'} of the NPU's cycles."
            advice = _advice(index, layers)
            yield at_op(op, "costly_npu_layer", "info", message, advice, group.op_ids, cost)


def _named(op: Op) -> str:
    return f"{op.describe()} in {op.site.module}" if op.site.module else op.describe()


def _advice(index: Index, layers: list[EstimatedLayer]) -> Advice:
    cycles = sum(each.cycles for each in layers)
    if (moving := sum(each.cycles for each in layers if each.moves_data)) > cycles / 2:
        return Advice(
            f"{units.percent(moving / cycles)} of that only rearranges data, as between the NPU's "
            "channels-last order and the model's."
        )
    best = max((e.macs / e.cycles for e in estimates.layers(index) if e.cycles), default=0)
    rate = sum(each.macs for each in layers) / max(1, cycles - moving)
    if 0 < rate < _POOR_USE * best:
        return Advice(
            f"It does {units.number(rate)} multiply-adds a cycle, where the model's best layer "
            f"does {units.number(best)}, so a larger NPU may gain little. Give it a smaller input."
        )
    return Advice("Give it a smaller input or fewer channels, or use a larger NPU.")


def sram_shortages(index: Index) -> Iterator[Finding]:
    """The partition that needs the most SRAM beyond what there is, at the layer that needs it."""
    short = [(each.shortage, each) for each in index.record.estimates if each.shortage]
    if not short:
        return
    shortage, estimate = max(short, key=lambda pair: pair[0].needed_bytes)
    lost = sum(each.lost_cycles or 0 for each, _ in short)

    def excess(layer: EstimatedLayer) -> int:
        return layer.spilled_bytes if lost else layer.sram_bytes - shortage.limit_bytes

    in_order = sorted((e for _, own in short for e in own.layers), key=excess, reverse=True)
    over = [each for each in in_order if excess(each) > 0] or in_order[:1]
    ops = list({op.id: op for e in over if (op := estimates.main_op(index, e.op_ids))}.values())
    yield Finding(
        kind="sram_spill" if lost else "sram_overflow",
        severity="error" if shortage.is_fatal else "warning",
        message=_shortage_in_words(shortage, estimate.partition, ops, over[0]),
        advice=advice_for(index, shortage.suggestion),
        op_ids=tuple(op.id for op in ops),
        file=ops[0].site.file if ops else None,
        line=ops[0].site.line if ops else None,
        cost=_cost(index, lost) if lost else None,
        ranks_first=not lost,
    )


def _shortage_in_words(
    shortage: SramShortage, partition: str, ops: list[Op], worst: EstimatedLayer
) -> str:
    subject = _named(ops[0]) if ops else partition
    needed, limit = units.size(shortage.needed_bytes), units.size(shortage.limit_bytes)
    if shortage.lost_cycles:
        more = f", as do those of {units.count(len(ops) - 1, 'more op')}" if ops[1:] else ""
        return (
            f"The output of {subject}, {units.size(worst.spilled_bytes)}, does not stay in the "
            f"{limit} of SRAM. It goes to slower memory{more}."
        )
    more = f" {units.count(len(ops) - 1, 'more op')} cannot fit either." if ops[1:] else ""
    whose = f"{limit}, {shortage.assumed}" if shortage.assumed else f"the {limit} that it is given"
    return f"{subject} needs an estimated {needed} of SRAM, which is more than {whose}.{more}"
