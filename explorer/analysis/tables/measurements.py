"""The tables of what running the program showed: errors and times."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from explorer.analysis import timing
from explorer.analysis.index import CPU, Index
from explorer.analysis.tables.rows import Private, row_from, run_table
from explorer.util.ratios import Ratio

_NO_ROOM = "there was too little time or memory for this size"


class NumericsRow(Struct, frozen=True, kw_only=True):
    """The comparison of one output with eager's, for one input and contender.

    Input 0 is the example, and the check inputs follow. A generated input has rows here only where
    it fails, and a row with a `step` has input -1. `ok` is null where no comparison is possible.
    `vacuous` says why a pass proves nothing, such as `all zero`.
    """

    method: str
    input: int
    contender: str
    output: int
    max_abs_error: float | None
    ok: bool | None
    sqnr_db: float | None
    nan_mismatches: int
    tolerance: str
    detail: str
    step: int | None
    mutated_input: str | None
    simulated: bool
    generated: bool
    vacuous: str
    ran: Private[bool]


@run_table("numerics", NumericsRow)
def numerics_rows(index: Index) -> Iterator[NumericsRow]:
    """The rows of `run.numerics`. A generated input has rows only where it fails."""
    simulated = index.record.simulated_checks
    for check in (*index.record.checks, *index.step_checks, *simulated):
        # Generated inputs that pass are in `generated_inputs`: their errors are on another scale.
        if check.generated and check.ok is not False:
            continue
        yield row_from(
            NumericsRow, check, mutated_input=check.mutated, simulated=check in simulated
        )


@dataclass(frozen=True, kw_only=True)
class GeneratedRow:
    """An input that verify made up.

    If the input was not compared, `ok` is null and `detail` says why. `Run.generated_input` makes
    the input again from its number.
    """

    method: str
    input: int
    purpose: str
    values: str
    ok: bool | None
    sqnr_db: float | None
    detail: str


@run_table("generated_inputs", GeneratedRow)
def generated_rows(index: Index) -> Iterator[GeneratedRow]:
    """The rows of `run.generated_inputs`, each with the worst of its checks."""
    checks = (*index.own_checks, *index.record.simulated_checks)
    for each in index.record.generated:
        own = [
            check for check in checks if (check.method, check.input) == (each.method, each.number)
        ]
        worst = min(own, key=lambda check: (False, None, True).index(check.ok), default=None)
        yield GeneratedRow(
            method=each.method,
            input=each.number,
            purpose=each.purpose,
            values="; ".join(map(str, each.values)),
            ok=worst.ok if worst else None,
            sqnr_db=min((c.sqnr_db for c in own if c.sqnr_db is not None), default=None),
            detail=worst.detail if worst else each.refusal or _NO_ROOM,
        )


class BenchmarkRow(Struct, frozen=True, kw_only=True):
    """One contender's latency on one method or label.

    `speedup` is over eager, and `speedup_low` to `speedup_high` is its 95% interval. `noisy` means
    that the samples are widely spread, and `busy` that other programs were using the machine.

    `device` is null for the Python runtime. On a device there is no row for eager and no `speedup`,
    `threads` is 0 where the runner chose, and `peak_bytes` is the runner's peak resident memory, if
    it reports that. See docs/devices.md.
    """

    method: str
    contender: str
    median_ms: float
    p10_ms: float
    p90_ms: float
    samples: int
    threads: int
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None
    noisy: bool
    load_ms: float | None
    first_call_ms: float | None
    note: str
    sample_times: list[float]
    busy: bool
    gpu_ms: float | None
    label: str | None
    tokens_per_second: float | None
    device: str | None
    peak_bytes: int | None
    against_eager: Private[Ratio | None]


@run_table("benchmarks", BenchmarkRow)
def benchmark_rows(index: Index) -> Iterator[BenchmarkRow]:
    """The rows of `run.benchmarks`."""
    eager = index.record.timings_of("eager")
    for each in index.record.timings:
        speedup = None
        if each.subject in eager and each.contender != "eager":
            speedup = eager[each.subject].over(each)
        yield row_from(
            BenchmarkRow,
            each,
            median_ms=timing.median(each),
            p10_ms=timing.percentile(each, 0.1),
            p90_ms=timing.percentile(each, 0.9),
            samples=len(each.samples_ms),
            speedup=speedup.value if speedup else None,
            speedup_low=speedup.low if speedup else None,
            speedup_high=speedup.high if speedup else None,
            noisy=timing.is_noisy(each),
            sample_times=list(each.samples_ms),
            tokens_per_second=timing.tokens_per_second(each),
            device=index.record.device_name,
            against_eager=speedup,
        )


class EventRow(Struct, frozen=True, kw_only=True):
    """A timed instruction or kernel.

    `time_ms` is the median over the profiled calls.
    """

    method: str
    name: str
    kind: str
    partition: str | None
    op_ids: list[int]
    start_ms: float
    time_ms: float
    source: str
    label: str | None
    writes_back: str | None
    file: str | None
    line: int | None
    place: Private[str]
    # Of the time of one call.
    share: Private[float]
    # A row of `kernels`.
    launch: Private[int | None]


@run_table("events", EventRow)
def event_rows(index: Index) -> Iterator[EventRow]:
    """The rows of `run.events`."""
    backends = {partition.id: partition.backend for partition in index.record.partitions}
    for profile in index.profiles:
        for event in profile.events:
            site = index.site_of(profile.method, event)
            yield EventRow(
                method=profile.method,
                name=event.name,
                kind=event.kind,
                partition=event.partition,
                op_ids=list(event.op_ids),
                start_ms=event.start_ms,
                time_ms=event.ms,
                source=profile.source,
                label=profile.label,
                writes_back=event.writes_back,
                file=site.file,
                line=site.line,
                place=backends.get(event.partition or "", CPU),
                share=event.ms / (profile.total_ms or 1),
                launch=index.launch_of(event),
            )
