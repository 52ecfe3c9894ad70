"""A run's tables as plain rows. Their columns are part of the public interface."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from explorer.analysis import timing
from explorer.analysis.causes import causes
from explorer.analysis.decomposition import decompositions
from explorer.analysis.findings import findings
from explorer.analysis.index import Index

if TYPE_CHECKING:
    import pandas as pd

Rows = Iterator[tuple[Any, ...]]
_WHOLE_OR_NULL = {"line", "op_id", "cause_op_id", "origin", "bytes_moved", "flops", "example_bytes"}
_FRACTIONAL = ("_ms", "_db", "_error", "_share", "seconds", "speedup", "_low", "_high")


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: Callable[[Index], Rows]


TABLES: dict[str, Table] = {}


def _table(columns: str) -> Callable[[Callable[[Index], Rows]], Callable[[Index], Rows]]:
    def register(rows: Callable[[Index], Rows]) -> Callable[[Index], Rows]:
        TABLES[rows.__name__.removeprefix("_")] = Table(tuple(columns.split()), rows)
        return rows

    return register


def frame(columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame(list(rows), columns=list(columns))
    kinds = {name: "Int64" for name in table.columns if name in _WHOLE_OR_NULL}
    kinds |= {name: "float64" for name in table.columns if name.endswith(_FRACTIONAL)}
    return table.astype(kinds)


@_table("stage status seconds detail")
def _stages(index: Index) -> Rows:
    return ((s.stage, s.status, s.seconds, s.description) for s in index.record.stages.values())


@_table("method name shape dtype axis symbol example bound")
def _inputs(index: Index) -> Rows:
    for each in index.record.inputs:
        axes: list[tuple[Any, ...]] = [
            (a.index, a.symbol, a.example, a.bound) for a in each.axes
        ] or [(None,) * 4]
        yield from ((each.method, each.name, each.shape, each.dtype, *axis) for axis in axes)


@_table(
    "id method op origin_op module file line out_shape out_dtype backend partition reason "
    "reason_kind time_ms time_kind name origin branch"
)
def _ops(index: Index) -> Rows:
    for op in index.record.ops:
        held = index.partition_of.get(op.id)
        yield (
            op.id,
            op.method,
            op.op,
            index.origin_op(op),
            op.site.module,
            op.site.file,
            op.site.line,
            op.out_shape,
            op.out_dtype,
            held and held.backend,
            held and held.id,
            index.reason(op.id),
            index.reason_kind(op.id),
            index.op_ms.get(op.id),
            index.time_kind(op.id),
            op.name,
            op.origin,
            op.branch,
        )


@_table("op_id partitioner reason reason_kind cause_op_id")
def _refusals(index: Index) -> Rows:
    return (
        (r.op_id, r.partitioner, r.reason, r.kind, r.cause_op_id) for r in index.record.refusals
    )


@_table("kind message op_ids file line time_ms")
def _causes(index: Index) -> Rows:
    for cause in causes(index):
        op_ids = [op.id for op in cause.ops]
        yield (
            cause.kind,
            cause.message,
            op_ids,
            cause.lead.site.file,
            cause.lead.site.line,
            index.ms(op_ids),
        )


@_table("partition method backend ops input_bytes output_bytes time_ms constant_bytes op_ids")
def _partitions(index: Index) -> Rows:
    for p in index.record.partitions:
        time_ms = index.partition_ms.get(p.id)
        yield (
            p.id,
            p.method,
            p.backend,
            len(p.op_ids),
            p.input_bytes,
            p.output_bytes,
            time_ms,
            p.constant_bytes,
            list(p.op_ids),
        )


@_table("method name kind bytes partition op_ids")
def _constants(index: Index) -> Rows:
    return (
        (c.method, c.name, c.kind, c.bytes, c.partition, list(c.op_ids))
        for c in index.record.constants
    )


@_table(
    "origin_op decision decided_by into file line origin method module op_ids note backend_into "
    "inductor_into"
)
def _decompositions(index: Index) -> Rows:
    for each in decompositions(index):
        call, pieces = each.call, each.pieces
        yield (
            call.op, each.decision, each.decided_by, [op.op for op in pieces], call.site.file,
            call.site.line, call.id, call.method, call.site.module, [op.id for op in pieces],
            each.note, each.by_backend, each.by_inductor,
        )  # fmt: skip


@_table("partition name status seconds added removed changed stage method")
def _passes(index: Index) -> Rows:
    for history in index.record.histories:
        for run in history.passes:
            if run.status != "between":
                counts = len(run.added), len(run.removed), len(run.changed)
                yield (
                    history.partition,
                    run.name,
                    run.status,
                    run.seconds,
                    *counts,
                    history.stage,
                    history.method,
                )


@_table(
    "name kind language op_ids file line code supported time_ms partition bytes_moved flops "
    "vectorised threaded cudagraph_unsafe"
)
def _kernels(index: Index) -> Rows:
    for codegen in index.record.codegen:
        for at, k in enumerate(codegen.kernels):
            sites = [index.record.ops[op_id].site for op_id in k.op_ids]
            file, line = next(((site.file, site.line) for site in sites if site.file), (None, None))
            yield (
                k.name,
                k.kind,
                k.language,
                list(k.op_ids),
                file,
                line,
                k.code,
                k.supported is not False,
                index.kernel_ms.get((codegen.partition, at)),
                codegen.partition,
                k.bytes_moved,
                k.flops,
                k.vectorised,
                k.threaded,
                k.cudagraph_unsafe,
            )


@_table("op_id method arena offset bytes first last name shape dtype example_bytes")
def _memory(index: Index) -> Rows:
    for t in index.record.program.tensors if index.record.program else ():
        yield (
            t.op_id,
            t.method,
            t.arena,
            t.offset,
            t.bytes,
            t.first,
            t.last,
            t.name,
            t.shape,
            t.dtype,
            t.example_bytes,
        )


@_table("file section names bytes op_ids duplicate_of")
def _file_parts(index: Index) -> Rows:
    if program := index.record.program:
        for p in program.parts:
            yield p.file, p.section, list(p.names), p.bytes, list(p.op_ids), program.duplicate_of(p)


@_table("method input contender output max_abs_error ok sqnr_db nan_mismatches tolerance detail")
def _numerics(index: Index) -> Rows:
    for c in index.record.checks:
        yield (
            c.method,
            c.input,
            c.contender,
            c.output,
            c.max_abs_error,
            c.ok,
            c.sqnr_db,
            c.nan_mismatches,
            c.tolerance,
            c.detail,
        )


@_table(
    "method contender median_ms p10_ms p90_ms samples threads speedup speedup_low speedup_high "
    "noisy load_ms first_call_ms note sample_times"
)
def _benchmarks(index: Index) -> Rows:
    eager = {t.method: t for t in index.record.timings if t.contender == "eager"}
    for t in index.record.timings:
        gain = (
            timing.ratio(eager[t.method], t)
            if t.method in eager and t.contender != "eager"
            else None
        )
        yield (
            t.method,
            t.contender,
            timing.median(t),
            timing.percentile(t, 0.1),
            timing.percentile(t, 0.9),
            len(t.samples_ms),
            t.threads,
            *((gain.value, gain.low, gain.high) if gain else (None,) * 3),
            timing.is_noisy(t),
            t.load_ms,
            t.first_call_ms,
            t.note,
            list(t.samples_ms),
        )


@_table("method name kind partition op_ids start_ms time_ms source")
def _events(index: Index) -> Rows:
    for p in index.profiles:
        yield from (
            (p.method, e.name, e.kind, e.partition, list(e.op_ids), e.start_ms, e.ms, p.source)
            for e in p.events
        )


@_table("kind severity message op_ids file line cost_ms fix advice cost_kind cost_share fix_code")
def _findings(index: Index) -> Rows:
    for f in findings(index):
        cost = f.cost
        basis = cost and ("estimated" if cost.ms is None else "measured")
        code = index.record.scripts.get(f.fix) if f.fix else None
        yield (
            f.kind,
            f.severity,
            f.message,
            list(f.op_ids),
            f.file,
            f.line,
            cost and cost.ms,
            f.fix,
            f.advice,
            basis,
            cost and cost.share,
            code,
        )
