"""Each pass's time and the ops left after it, summed over the partitions."""

from collections import Counter
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.analysis.passes import replay
from explorer.plots import style
from explorer.plots.palette import Palette
from explorer.plots.style import Spec


@dataclass(kw_only=True)
class _Total:
    name: str
    backend: str | None
    ms: float = 0.0
    ops_after: int = 0


def passes_figure(index: Index, stage: str) -> Spec | None:
    totals = _totals(index, stage)
    if not totals:
        return None
    palette = Palette(index.record)
    rows = list(range(len(totals)))
    marker = {"color": [palette.colour(total.backend) for total in totals]}
    times = style.bars(
        y=rows,
        x=[total.ms for total in totals],
        marker=marker,
        hovertemplate="%{x:.1f} ms<extra></extra>",
    )
    counts = style.bars(
        y=rows,
        x=[total.ops_after for total in totals],
        marker=marker,
        xaxis="x2",
        textangle=0,
        text=[str(total.ops_after) for total in totals],
        hoverinfo="skip",
    )
    return style.figure(
        [times, counts],
        max(170, 90 + 22 * len(rows)),
        showlegend=False,
        yaxis=style.categories([total.name for total in totals]),
        xaxis=style.axis("time, ms", domain=[0, 0.56]),
        xaxis2=style.axis("ops after the pass", domain=[0.62, 1]),
    )


def _totals(index: Index, stage: str) -> list[_Total]:
    """One for each backend's pass. A pass that runs twice on a graph has two."""
    backends = {partition.id: partition.backend for partition in index.record.partitions}
    totals: dict[tuple[str | None, str, int], _Total] = {}
    for history in (each for each in index.record.histories if each.stage == stage):
        backend = backends.get(history.partition or "")
        times_run: Counter[str] = Counter()
        ops = sum(line.is_op for line in history.start)
        for run, _, after in replay(history):
            if run.changes_graph:
                ops = sum(line.is_op for line in after.values())
            if run.status in ("between", "skipped"):
                continue
            times_run[run.name] += 1
            key = (backend, run.name, times_run[run.name])
            total = totals.setdefault(key, _Total(name=run.name, backend=backend))
            total.ms += run.seconds * 1000
            total.ops_after += ops
    return list(totals.values())
