"""The time of the slowest ATen ops in two runs, side by side."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from explorer.analysis.pairing import Pairing
from explorer.analysis.tables.comparison import OpChangeRow
from explorer.plots import style
from explorer.plots.palette import NEUTRAL, Palette
from explorer.plots.style import Spec
from explorer.record import units

_MOST_BARS = 12


@dataclass
class _Total:
    op: str
    a_ms: float = 0.0
    b_ms: float = 0.0
    b_op_ids: list[int] = field(default_factory=list)


def time_changes_figure(pairing: Pairing, rows: Iterable[OpChangeRow]) -> Spec | None:
    if not (pairing.a.op_ms and pairing.b.op_ms):
        return None
    totals = sorted(_totals(rows), key=lambda total: -max(total.a_ms, total.b_ms))[:_MOST_BARS]

    def trace(name: str, colour: str, times: list[float]) -> Spec:
        return style.bars(
            name=name,
            y=list(range(len(totals))),
            x=times,
            hovertemplate="%{x:.3g} ms",
            customdata=[style.ids(total.b_op_ids) for total in totals],
            marker={"color": colour},
        )

    b = pairing.b.record
    traces = [
        trace("a", NEUTRAL, [total.a_ms for total in totals]),
        trace("b", Palette(b).colour(b.contender), [total.b_ms for total in totals]),
    ]
    return style.figure(
        traces,
        90 + 32 * len(totals),
        xaxis=style.axis("ms in one profiled call"),
        yaxis=style.categories([total.op for total in totals]),
    )


def _totals(rows: Iterable[OpChangeRow]) -> list[_Total]:
    totals: dict[str, _Total] = {}
    for row in rows:
        op = units.short_op(row.origin_op)
        total = totals.setdefault(op, _Total(op))
        total.a_ms += row.a_time_ms or 0
        total.b_ms += row.b_time_ms or 0
        total.b_op_ids += row.b_op_ids
    return list(totals.values())
