"""The tables of passes, generated kernels and cached kernels."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from explorer.analysis import estimates, passes
from explorer.analysis.index import Index
from explorer.analysis.passes import in_eager
from explorer.analysis.tables.rows import Private, row_from, run_table
from explorer.analysis.timing import bound
from explorer.record.codegen import Kernel
from explorer.record.eager import Entry
from explorer.record.graph import Site


class EntryRow(Struct, frozen=True, kw_only=True):
    """A kernel in Inductor's eager cache."""

    op: str
    device: str
    status: str
    detail: str
    arguments: tuple[str, ...]
    library: str | None
    library_bytes: int | None
    source: str


def entry_rows(entries: Iterable[Entry]) -> Iterator[EntryRow]:
    """The rows of the eager cache's table."""
    for entry in entries:
        yield row_from(EntryRow, entry)


class PassRow(Struct, frozen=True, kw_only=True):
    """One run of a pass.

    `partition` is null for a pass of the `decompose` or `emit` stage. `added`, `removed` and
    `changed` count nodes. Where the graph was run in eager after the pass, `ok`, `relative_error`
    and `detail` compare its results with those before the first pass.
    """

    partition: str | None
    name: str
    status: str
    seconds: float
    added: int
    removed: int
    changed: int
    stage: str
    method: str
    ok: bool | None
    relative_error: float | None
    detail: str


@run_table("passes", PassRow)
def pass_rows(index: Index) -> Iterator[PassRow]:
    """The rows of `run.passes`, without the changes made between passes."""
    for history in index.record.histories:
        for run, replayed in zip(history.passes, in_eager(index, history), strict=True):
            if run.status == "between":
                continue
            yield row_from(
                PassRow,
                run,
                partition=history.partition,
                added=len(run.added),
                removed=len(run.removed),
                changed=len(run.changed),
                stage=history.stage,
                method=history.method,
                ok=replayed.ok if replayed else None,
                relative_error=replayed.relative_error if replayed else None,
                detail=replayed.detail if replayed else "",
            )


class KernelRow(Struct, frozen=True, kw_only=True):
    """One launch of an AOTI kernel.

    `file` and `line` are those of the op that does most of the kernel's work. `lines` has that
    line and then those of its other ops, as `model.py:42`. `bytes_moved` and `flops` are estimates.
    `bound` says what limits the kernel's speed: `arithmetic`, `memory` or `neither`.
    """

    name: str
    kind: str
    language: str
    op_ids: list[int]
    file: str | None
    line: int | None
    code: str
    supported: bool
    time_ms: float | None
    partition: str
    bytes_moved: int | None
    flops: int | None
    vectorised: bool | None
    threaded: bool | None
    cudagraph_unsafe: bool | None
    lines: list[str]
    metadata: str
    bound: str | None
    # Its index among its partition's kernels.
    position: Private[int]
    site: Private[Site | None]


@run_table("kernels", KernelRow)
def kernel_rows(index: Index) -> Iterator[KernelRow]:
    """The rows of `run.kernels`, in launch order within each partition."""
    for codegen in index.record.codegen:
        for position, kernel in enumerate(codegen.kernels):
            site, ms = _site(index, kernel), index.kernel_ms.get((codegen.partition, position))
            yield row_from(
                KernelRow,
                kernel,
                op_ids=list(kernel.op_ids),
                file=site.file if site else None,
                line=site.line if site else None,
                supported=kernel.supported is not False,
                time_ms=ms,
                partition=codegen.partition,
                lines=_lines(index, kernel),
                bound=found.limit if (found := bound(kernel, ms, index.record.peaks)) else None,
                position=position,
                site=site,
            )


def _lines(index: Index, kernel: Kernel) -> list[str]:
    sites = (index.record.ops[op_id].site for op_id in kernel.op_ids)
    return list(dict.fromkeys(site.describe() for site in sites if site.file))


def _site(index: Index, kernel: Kernel) -> Site | None:
    """The site of the kernel's first op that has a source line, or else of its first op."""
    sites = [index.record.ops[op_id].site for op_id in kernel.op_ids]
    if not sites:
        return None
    return next((site for site in sites if site.file), sites[0])


class ListingRow(Struct, frozen=True, kw_only=True):
    """A node of a partition in its backend's own language, such as MIL or TOSA."""

    partition: str
    language: str
    op: str
    text: str
    op_ids: list[int]
    file: str | None
    line: int | None


@run_table("listings", ListingRow)
def listing_rows(index: Index) -> Iterator[ListingRow]:
    """The rows of `run.listings`."""
    for listing in index.record.listings:
        for line in listing.lines:
            op = estimates.main_op(index, line.ids)
            yield ListingRow(
                partition=listing.partition,
                language=listing.language,
                op=line.target,
                text=passes.text(line),
                op_ids=list(line.ids),
                file=op.site.file if op else None,
                line=op.site.line if op else None,
            )


class EstimateRow(Struct, frozen=True, kw_only=True):
    """An operation that an NPU runs, as its compiler estimates it.

    `op` is the operation's main edge op. `sram_bytes` is the SRAM in use while it runs, and
    `flash_bytes` the stored size of its weights. `spilled_bytes` is its output, where that goes to
    slower memory for lack of SRAM. See docs/ethos-u.md.
    """

    partition: str
    layer: str
    op: str | None
    module: str | None
    file: str | None
    line: int | None
    cycles: int
    sram_bytes: int
    flash_bytes: int
    spilled_bytes: int
    macs: int
    op_ids: list[int]


@run_table("estimates", EstimateRow)
def estimate_rows(index: Index) -> Iterator[EstimateRow]:
    """The rows of `run.estimates`, in the order that they run."""
    for estimate in index.record.estimates:
        for layer in estimate.layers:
            op = estimates.main_op(index, layer.op_ids)
            yield row_from(
                EstimateRow,
                layer,
                partition=estimate.partition,
                layer=layer.kind,
                op=op.op if op else None,
                module=op.site.module if op else None,
                file=op.site.file if op else None,
                line=op.site.line if op else None,
                op_ids=list(layer.op_ids),
            )
