"""The `benchmark` panel: time end to end, and by op, module and kernel."""

from explorer.analysis.index import Index
from explorer.analysis.tables.measurements import BenchmarkRow, EventRow, benchmark_rows, event_rows
from explorer.analysis.tables.state import TokenTimeRow, token_time_rows
from explorer.plots.figures.profile import roofline_figure, timeline_figure
from explorer.plots.figures.times import (
    GROUPINGS,
    latency_figure,
    time_by_figure,
    token_times_figure,
)
from explorer.plots.style import place_label
from explorer.record.measurements import Figure, Profile
from explorer.util import units
from explorer.views.blocks import Column, in_each_step, note, plot, tab, table
from explorer.views.schema import Tab, TableBlock
from explorer.views.stages.codegen import KERNEL_KEYS
from explorer.views.stages.emit import breakdown_tab
from explorer.views.words import file_and_line, first_location, op_tally

_RUNTIME_KERNELS = (
    "Non-delegated ops ran on this runtime's kernels. ExecuTorch's pip wheel has the optimized "
    "kernels; a default CMake build has only the slower portable ones."
)
_BY_SOURCE = ("module", "line")


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `benchmark` stage."""
    return [_end_to_end(index), _by_position(index), *in_each_step(index, _profile_tabs)]


def _profile_tabs(index: Index) -> list[Tab | None]:
    """The tabs that divide one profiled call among its ops."""
    return [
        breakdown_tab(index, "time"),
        *(
            _time_by(index, by)
            for by in GROUPINGS
            if not (index.record.is_bare and by in _BY_SOURCE)
        ),
        _timeline(index),
        _roofline(index),
    ]


def _end_to_end(index: Index) -> Tab | None:
    rows = list(benchmark_rows(index))
    if not rows:
        return None
    several_methods = len({row.method for row in rows}) > 1
    columns: list[Column[BenchmarkRow]] = [
        Column("method", "text", lambda row: row.method, shown=several_methods),
        Column("step", "text", lambda row: row.label),
        Column("contender", "backend", lambda row: row.contender),
        Column("median", "ms", lambda row: row.median_ms),
        Column("tokens/s", "number", lambda row: row.tokens_per_second, key=True),
        Column("against eager", "text", _against_eager, key=True, exact=_speedup),
        Column("note", "text", _remarks),
        Column("load", "ms", lambda row: row.load_ms),
        Column("peak memory", "bytes", lambda row: row.peak_bytes),
        Column("first call", "ms", lambda row: row.first_call_ms),
        Column("10th percentile", "ms", lambda row: row.p10_ms),
        Column("90th percentile", "ms", lambda row: row.p90_ms),
        Column("samples", "int", lambda row: row.samples),
        Column("GPU activity", "ms", lambda row: row.gpu_ms),
    ]
    text = _conditions(index, rows)
    return tab("End to end", note(text), table(rows, columns), plot(latency_figure(index)))


def _by_position(index: Index) -> Tab | None:
    if not (rows := list(token_time_rows(index))):
        return None
    columns: list[Column[TokenTimeRow]] = [
        Column("position", "int", lambda row: row.position),
        Column("median", "ms", lambda row: row.median_ms),
        Column("tokens/s", "number", lambda row: row.tokens_per_second, key=True),
    ]
    text = (
        "The time of one decode step at each position in the cache. Attention that reads only the "
        "filled part starts quick and slows; attention that reads all of it is as slow throughout."
    )
    figure = plot(token_times_figure(index))
    return tab("By position", note(text), figure, table(rows, columns, short=True))


def _conditions(index: Index, rows: list[BenchmarkRow]) -> str:
    """Where and how the end-to-end times were taken."""
    record, count = index.record, rows[0].threads
    threads = units.count(count, "thread") if count else "as many threads as the runner chose"
    if record.device:
        text = f"Timings on {record.device} with {threads}. Eager is not timed on a device."
    else:
        cpu = record.machine.get("cpu") or "this machine"
        text = f"Host timings on {cpu} with {threads}, with profiling off. A phone will differ."
    if any(row.peak_bytes for row in rows):
        text += " Peak memory is that of the runner's whole process."
    return f"{text} {_RUNTIME_KERNELS}" if index.cpu_ops else text


def _speedup(row: BenchmarkRow) -> float | None:
    return row.against_eager.value if row.against_eager else None


def _against_eager(row: BenchmarkRow) -> str | None:
    return str(row.against_eager) if row.against_eager else None


def _remarks(row: BenchmarkRow) -> str:
    remarks = []
    if row.busy:
        remarks.append("the machine was busy")
    if row.noisy:
        remarks.append("noisy")
    if row.note:
        remarks.append(row.note)
    return "; ".join(remarks)


def _time_by(index: Index, by: str) -> Tab | None:
    text = f"{_sources(index)} A kernel's time is shared equally among the ops fused into it."
    return tab(f"By {by}", note(text), plot(time_by_figure(index, by)))


def _timeline(index: Index) -> Tab | None:
    methods = [profile.method for profile in index.profiles]
    rows = sorted(event_rows(index), key=lambda row: (methods.index(row.method), -row.time_ms))
    columns: list[Column[EventRow]] = [
        Column("event", "code", _event_name),
        Column("time", "ms", lambda row: row.time_ms),
        Column("share", "percent", lambda row: row.share),
        Column(
            "line",
            "path",
            lambda row: first_location(index, row.op_ids) or file_and_line(row.file, row.line),
        ),
        Column("kind", "status", lambda row: row.kind),
        Column("backend", "backend", lambda row: place_label(row.place)),
        Column("ops", "text", lambda row: op_tally(index, row.op_ids)),
    ]
    return tab(
        "Timeline",
        note(_sources(index)),
        plot(timeline_figure(index)),
        table(
            rows,
            columns,
            ops=lambda row: row.op_ids,
            keys=KERNEL_KEYS,
            item=lambda row: row.launch,
            short=True,
        ),
        _delegate_figures(index),
    )


def _event_name(row: EventRow) -> str:
    return f"{row.name} to {row.writes_back}" if row.writes_back else row.name


def _delegate_figures(index: Index) -> TableBlock | None:
    columns: list[Column[Figure]] = [
        Column("partition", "text", lambda row: row.partition),
        Column("event", "code", lambda row: row.name),
        Column("kind", "status", lambda row: row.kind),
        Column("value", "number", lambda row: row.value),
        Column("unit", "text", lambda row: row.unit),
    ]
    figures = (figure for profile in index.profiles for figure in profile.figures)
    return table(
        figures, columns, title="Other events that delegates logged, not counted above", short=True
    )


def _roofline(index: Index) -> Tab | None:
    return tab(
        "Roofline",
        note("A kernel whose data stays in cache can sit above the memory-bandwidth line."),
        plot(roofline_figure(index)),
    )


def _sources(index: Index) -> str:
    """Where the per-op times come from."""
    return " ".join(_source(index, profile) for profile in index.profiles)


def _source(index: Index, profile: Profile) -> str:
    where = "Host" if profile.on_host and not index.record.device else "Device"
    calls = f"{units.count(profile.calls, 'call')}, {units.duration(profile.total_ms)} each"
    origin = f"{where} timings of {profile.name} from {profile.source}: median of {calls}."
    return f"{origin} {profile.note}".rstrip()
