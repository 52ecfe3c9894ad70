"""The panels of `emit`, `verify` and `benchmark`."""

from explorer.analysis import memory, timing
from explorer.analysis.decomposition import tally
from explorer.analysis.index import CPU, Index
from explorer.plots import lowering, measurements
from explorer.record import units
from explorer.views import blocks, passes
from explorer.views.blocks import Block, Row, note, plot, tab, table

Tabs = list[Block | None]


def _line(index: Index, op_ids: blocks.Ops) -> str | None:
    return blocks.place(index.first_site(op_ids)) if op_ids else None


def _on_one_line(index: Index, op_ids: blocks.Ops) -> bool:
    return len({blocks.place(index.record.ops[op_id].site) for op_id in op_ids}) == 1


def _memory(index: Index, peak: memory.Peak, named: bool) -> list[Block | None]:
    live = set(peak.live)
    rows: list[Row] = []
    for t in sorted(peak.tensors, key=lambda t: (t not in live, -t.bytes)):
        op_ids = () if t.op_id is None else (t.op_id,)
        rows.append(
            (
                (
                    t.name,
                    units.tensor(t.dtype, t.shape),
                    t.bytes,
                    t.example_bytes,
                    t.offset,
                    f"{t.first} to {t.last}",
                    "live" if t in live else None,
                    _line(index, op_ids),
                ),
                op_ids,
            )
        )
    symbols = {symbol for tensor in peak.tensors for symbol in tensor.symbols}
    bounds = [
        f"axis {a.index} of {i.name} at {a.bound}"
        for i in index.record.inputs
        for a in i.axes
        if a.symbol in symbols and i.method == peak.arena.method
    ]
    text = (
        f"{f'Arena {peak.arena.arena} of {peak.arena.method}' if named else 'The arena'} is "
        f"{peak.arena.bytes:,} B. At its peak, step {peak.step}, "
        f"{units.size(peak.bytes)} are live in {units.count(len(peak.live), 'tensor')}."
    ) + (f" It is planned for {units.listing(bounds)}." if bounds else "")
    columns = (
        "tensor:code, planned as:code, size:bytes, at the example:bytes, offset:int, steps, at "
        "the peak:status, line"
    )
    return [
        note(text),
        plot(lowering.arena(index, peak)) if rows else None,
        table(columns, rows, short=True),
    ]


def emit(index: Index) -> Tabs:
    if not (program := index.record.program):
        return [tab("Passes", passes.explorer(index, "emit"))]
    files = len({part.file for part in program.parts}) > 1
    parts = (
        (
            (
                p.file if files else None,
                p.section,
                units.listing(list(p.names), 3),
                p.bytes,
                p.bytes / (program.file_bytes or 1),
                program.duplicate_of(p),
                _line(index, p.op_ids) if _on_one_line(index, p.op_ids) else None,
            ),
            p.op_ids,
        )
        for p in sorted(program.parts, key=lambda part: -part.bytes)
    )
    peaks = memory.peaks(program)
    methods = len({row.method for row in program.instructions}) > 1
    instructions = (
        (
            (
                r.method if methods else None,
                r.index,
                r.name,
                r.partition,
                len(r.op_ids),
                _line(index, r.op_ids),
            ),
            r.op_ids,
        )
        for r in program.instructions
    )
    return [
        tab(
            "File",
            note(f"The parts add up to {program.file_bytes:,} B."),
            plot(lowering.file_size(index)),
            table(
                "file:status, section:status, holds, size:bytes, share:percent, duplicate of, line",
                parts,
                short=True,
            ),
        ),
        tab(
            "Memory",
            *(block for peak in peaks for block in _memory(index, peak, len(peaks) > 1)),
            table(
                "what, why", ((pair, ()) for pair in program.unplanned), "What the plan leaves out"
            ),
        ),
        tab(
            "Instructions",
            table("method:status, #:int, calls:code, partition, ops:int, line", instructions),
        ),
        tab("Passes", passes.explorer(index, "emit")),
    ]


def verify(index: Index) -> Tabs:
    record, found = index.record, index.record.divergence
    results = {True: "matches", False: "wrong", None: "not compared"}
    checks = (
        (
            (
                c.method,
                f"check input {c.input}" if c.input else "example",
                c.contender,
                c.output,
                results[c.ok] if c.ran else "failed",
                c.max_abs_error,
                c.sqnr_db,
                c.nan_mismatches or None,
                c.tolerance,
                c.detail,
            ),
            (),
        )
        for c in record.checks
    )
    columns = (
        "method, input, program:backend, output:int, result:status, largest error:number, SQNR "
        "(dB):number, NaN mismatches:int, tolerance, note"
    )
    probes = (
        (
            (
                p.op_id,
                blocks.op_label(record.ops[p.op_id].op),
                _line(index, [p.op_id]),
                index.place(p.op_id),
                results[p.ok],
                p.max_abs_error,
            ),
            (p.op_id,),
        )
        for p in (found.probes if found else ())
    )
    how = {
        "probe": "Each op's result was exposed and compared with eager.",
        "bisect": "The graph was cut short at these ops.",
    }
    return [
        tab("Outputs", table(columns, checks)),
        tab(
            "Error along the graph",
            note(how.get(found.how) if found else None),
            plot(measurements.errors(index)),
            table(
                "#:int, op:code, line, runs on:backend, result:status, largest error:number",
                probes,
                short=True,
            ),
        ),
    ]


def benchmark(index: Index) -> Tabs:
    record = index.record
    eager = {t.method: t for t in record.timings if t.contender == "eager"}
    methods = len({t.method for t in record.timings}) > 1
    rows: list[Row] = []
    for t in record.timings:
        gain = (
            timing.ratio(eager[t.method], t)
            if t.method in eager and t.contender != "eager"
            else None
        )
        spread = (
            f"{units.duration(timing.percentile(t, 0.1))} to "
            f"{units.duration(timing.percentile(t, 0.9))}"
        )
        remark = "; ".join(filter(None, ("noisy" * timing.is_noisy(t), t.note)))
        rows.append(
            (
                (
                    t.method if methods else None,
                    t.contender,
                    timing.median(t),
                    spread,
                    gain and str(gain),
                    len(t.samples_ms),
                    t.load_ms,
                    t.first_call_ms,
                    remark,
                ),
                (),
            )
        )
    threads = units.count(record.timings[0].threads, "thread") if record.timings else ""
    host = (
        f"Host timings on {record.machine.get('cpu') or 'this machine'} with {threads}, without "
        "instrumentation. A phone will differ."
    )
    backends = {partition.id: partition.backend for partition in record.partitions}
    events = (
        (
            (
                e.name,
                e.kind,
                backends.get(e.partition or "", CPU),
                e.ms,
                e.ms / (p.total_ms or 1),
                tally(record.ops[i].op for i in e.op_ids),
                _line(index, e.op_ids),
            ),
            e.op_ids,
        )
        for p in index.profiles
        for e in sorted(p.events, key=lambda event: -event.ms)
    )
    sources = " ".join(
        f"{'Host' if p.on_host else 'Device'} timings of {p.method} from {p.source}: median of "
        f"{units.count(p.calls, 'call')}, {units.duration(p.total_ms)} each."
        for p in index.profiles
    )
    shared = " A kernel's time is shared equally among the ops fused into it."
    columns = (
        "method, contender:backend, median:ms, 10th to 90th percentile, against eager, "
        "samples:int, load:ms, first call:ms, note"
    )
    return [
        tab("End to end", note(host), table(columns, rows), plot(measurements.latency(index))),
        *(
            tab(f"By {by}", note(sources + shared), plot(measurements.time_by(index, by)))
            for by in ("op", "module", "backend")
        ),
        tab(
            "Timeline",
            note(sources),
            plot(measurements.timeline(index)),
            table(
                "event:code, kind:status, runs on:backend, time:ms, share:percent, ops, line",
                events,
                short=True,
            ),
        ),
        tab(
            "Roofline",
            note("A kernel whose data stays in cache can sit above the sloping part."),
            plot(measurements.roofline(index)),
        ),
    ]
