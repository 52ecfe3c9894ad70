"""The `codegen` panel: AOTInductor's kernels and fallbacks, or another compiler's program."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis import passes
from explorer.analysis.index import Index
from explorer.analysis.tables.compiling import KernelRow, kernel_rows
from explorer.record.codegen import Blob, Buffer, InductorNode, Kernel, Step, Weight
from explorer.record.run import Record
from explorer.util import units
from explorer.views.blocks import (
    Column,
    NamedValue,
    code,
    folded,
    in_each_step,
    named_values,
    note,
    present,
    tab,
    table,
)
from explorer.views.schema import (
    Block,
    CodeBlock,
    FollowBlock,
    FollowItem,
    NoteBlock,
    PanesBlock,
    Tab,
    TableBlock,
)
from explorer.views.source import source_listing
from explorer.views.stages import estimates
from explorer.views.words import first_location, location, op_tally, yes_no

# Ties the table of kernels to the pane that shows the chosen one.
KERNEL_KEYS = "kernel"


@dataclass(frozen=True)
class _StepRow:
    partition: str
    step: Step


@dataclass(frozen=True)
class _BlobRow:
    partition: str
    blob: Blob


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `codegen` stage."""
    record = index.record
    return [
        *estimates.tabs(index),
        *_listings(index),
        *in_each_step(index, _launches),
        _unsafe_for_cuda_graphs(index),
        _steps(record),
        _options(record),
        tab("Blobs and weights", _blobs(record), _weights(record)),
    ]


def _launches(index: Index) -> list[Tab | None]:
    kernels = list(kernel_rows(index))
    fallbacks = [row for row in kernels if row.kind == "fallback"]
    found = [_kernels(index, kernels), _fallbacks(index, fallbacks)]
    # A missing fallback fails the stage, so the panel opens on it.
    return found if all(row.supported for row in fallbacks) else found[::-1]


def _listings(index: Index) -> Iterator[Tab | None]:
    """A tab for each backend's own language, with its program beside the model's source."""
    record = index.record
    for language in dict.fromkeys(each.language for each in record.listings):
        lines: list[tuple[str, tuple[int, ...]]] = []
        for listing in (each for each in record.listings if each.language == language):
            lines.append((f"# {listing.partition}", ()))
            lines += ((passes.text(line), line.ids) for line in listing.lines)
        text = _one_line_each([text for text, _ in lines])
        ops = {at: op_ids for at, (_, op_ids) in enumerate(lines) if op_ids}
        beside: list[Block | None] = [source_listing(index, "Model source"), _edge_graph(record)]
        yield tab(
            f"{language} program",
            code(text, "python", title=language, ops=ops),
            PanesBlock(blocks=present(beside)),
        )


def _kernel_panes(index: Index) -> PanesBlock:
    record = index.record
    panes: list[Block | None] = [
        _chosen_kernel(index),
        source_listing(index, "Model source"),
        _edge_graph(record),
        _post_grad_graph(record),
        _wrapper(record),
    ]
    return PanesBlock(blocks=present(panes))


def _chosen_kernel(index: Index) -> FollowBlock:
    items = []
    for codegen in index.record.codegen:
        node_texts = {node.name: node.text for node in codegen.post_grad}
        for at, kernel in enumerate(codegen.kernels):
            items.append(_kernel(kernel, index.kernel_ms.get((codegen.partition, at)), node_texts))
    slowest = max(range(len(items)), key=lambda at: items[at].ms or 0, default=0)
    return FollowBlock(
        keys=KERNEL_KEYS,
        items=items,
        first=slowest,
        first_label="The slowest kernel" if index.kernel_ms else "The first kernel",
        unrelated="No kernel computes the selected ops: they are views, or were folded away.",
    )


def _kernel(kernel: Kernel, ms: float | None, node_texts: dict[str, str]) -> FollowItem:
    language = "python" if kernel.language == "triton" else "cpp"
    fragment = "\n".join(node_texts[name] for name in kernel.nodes if name in node_texts)
    blocks: list[Block | None] = [
        code(kernel.code, language, title=kernel.name),
        folded("Inductor's metadata", code(kernel.metadata, language)),
        folded(
            "This kernel's graph fragment and buffers", code(fragment, "python"), _buffers(kernel)
        ),
    ]
    return FollowItem(ops=kernel.op_ids, ms=ms, blocks=present(blocks))


def _buffers(kernel: Kernel) -> TableBlock | None:
    columns: list[Column[Buffer]] = [
        Column("buffer", "code", lambda buffer: buffer.name),
        Column("role", "text", lambda buffer: buffer.role),
        Column("type", "code", lambda buffer: f"{buffer.dtype}{buffer.shape}"),
        Column("strides", "code", lambda buffer: buffer.strides),
        Column("bytes", "bytes", lambda buffer: buffer.bytes),
    ]
    return table(kernel.buffers, columns)


def _one_line_each(texts: list[str]) -> str:
    return "\n".join(text.replace("\n", " ") for text in texts)


def _edge_graph(record: Record) -> CodeBlock | None:
    calls = [
        f"{op.name}: {units.tensor(op.out_dtype, op.out_shape)} = {op.op}({op.call})"
        for op in record.ops
    ]
    ops = {op.id: (op.id,) for op in record.ops}
    return code(_one_line_each(calls), "python", title="Edge graph", ops=ops)


def _post_grad_graph(record: Record) -> CodeBlock | None:
    nodes = [node for codegen in record.codegen for node in codegen.post_grad]
    text = _one_line_each([node.text for node in nodes])
    ops = {at: node.op_ids for at, node in enumerate(nodes)}
    return code(text, "python", title="Post-grad graph", ops=ops)


def _wrapper(record: Record) -> CodeBlock | None:
    """Every partition's wrapper in turn, with each launch linked to its kernel's ops."""
    launches: dict[int, list[int]] = defaultdict(list)
    lines_before = 0
    for codegen in record.codegen:
        for kernel in codegen.kernels:
            if kernel.wrapper_line:
                launches[lines_before + kernel.wrapper_line - 1] += kernel.op_ids
        lines_before += codegen.wrapper.count("\n") + 1
    text = "\n".join(codegen.wrapper for codegen in record.codegen)
    return code(text, "cpp", title="Wrapper", ops=dict(launches))


def preview_note(index: Index) -> NoteBlock | None:
    """A warning if the code was generated for a GPU that this machine does not have."""
    gpu = next((each.preview for each in index.record.codegen if each.preview), None)
    if gpu is None:
        return None
    return note(
        f"Preview for an {gpu}: this code was generated for a stand-in device, and was not "
        "compiled, autotuned or timed. A kernel that autotuning chooses may differ on a real GPU.",
        "warning",
    )


def _has_several_partitions(record: Record) -> bool:
    return len(record.codegen) > 1


def _kernel_location(row: KernelRow) -> str | None:
    """The source line with most of the kernel's work."""
    if not row.lines:
        return location(row.site) if row.site else None
    return row.lines[0]


def _other_lines(row: KernelRow) -> str:
    """The kernel's other source lines. The main line's file is not named again."""
    file = row.lines[0].rpartition(":")[0] if row.lines else ""
    return ", ".join(each.removeprefix(f"{file}:") for each in row.lines[1:])


def _kernels(index: Index, rows: list[KernelRow]) -> Tab | None:
    if not rows:
        return None
    several = _has_several_partitions(index.record)
    columns: list[Column[KernelRow]] = [
        Column("#", "int", lambda row: row.position),
        Column("partition", "text", lambda row: row.partition, shown=several),
        Column("kernel", "code", lambda row: row.name),
        Column("time", "ms", lambda row: row.time_ms),
        Column("line", "path", _kernel_location, key=True),
        Column("ops", "text", lambda row: op_tally(index, row.op_ids)),
        Column("kind", "status", lambda row: row.kind),
        Column("bound by", "status", lambda row: row.bound),
        Column("bytes (est.)", "bytes", lambda row: row.bytes_moved),
        Column("FLOPs (est.)", "number", lambda row: row.flops),
        Column("code traits", "text", _code_traits),
        Column("other lines", "text", _other_lines),
    ]
    kernels = table(rows, columns, ops=lambda row: row.op_ids, keys=KERNEL_KEYS, short=True)
    return tab("Kernels", kernels, _kernel_panes(index))


def _code_traits(row: KernelRow) -> str | None:
    traits = {
        "SIMD": row.vectorised,
        "threads": row.threaded,
        "unsafe for CUDA graphs": row.cudagraph_unsafe,
    }
    if any(traits.values()):
        return ", ".join(word for word, holds in traits.items() if holds)
    return "scalar" if row.vectorised is False else None


def _fallbacks(index: Index, rows: list[KernelRow]) -> Tab | None:
    columns: list[Column[KernelRow]] = [
        Column("kernel", "code", lambda row: row.name),
        Column(
            "status", "status", lambda row: "supported" if row.supported else "missing", key=True
        ),
        Column("op", "text", lambda row: op_tally(index, row.op_ids)),
        Column("line", "path", _kernel_location),
        Column("unsafe for CUDA graphs", "text", lambda row: yes_no(row.cudagraph_unsafe)),
    ]
    missing_first = sorted(rows, key=lambda row: row.supported)
    called = table(
        missing_first, columns, ops=lambda row: row.op_ids, title="Fallbacks that the model calls"
    )
    return tab("Fallbacks", called, _supported_fallbacks(index.record))


def _supported_fallbacks(record: Record) -> TableBlock | None:
    names = sorted({name for each in record.codegen for name in each.supported_fallbacks})
    columns: list[Column[str]] = [Column("kernel", "code", lambda name: name)]
    return table(names, columns, title="The backend's supported fallbacks", short=True)


def _unsafe_for_cuda_graphs(index: Index) -> Tab | None:
    nodes = (node for each in index.record.codegen for node in each.post_grad)
    unsafe = [node for node in nodes if node.cudagraph_unsafe]
    columns: list[Column[InductorNode]] = [
        Column("in Inductor's graph", "code", lambda node: node.op),
        Column("op", "text", lambda node: op_tally(index, node.op_ids)),
        Column("line", "path", lambda node: first_location(index, node.op_ids)),
    ]
    return tab("Unsafe for CUDA graphs", table(unsafe, columns, ops=lambda node: node.op_ids))


def _steps(record: Record) -> Tab | None:
    rows = [_StepRow(each.partition, step) for each in record.codegen for step in each.steps]
    several = _has_several_partitions(record)
    columns: list[Column[_StepRow]] = [
        Column("partition", "text", lambda row: row.partition, shown=several),
        Column("step", "text", lambda row: row.step.name),
        Column("time", "ms", lambda row: row.step.seconds * 1000),
    ]
    return tab("Compile steps", table(rows, columns))


def _options(record: Record) -> Tab | None:
    changed = dict.fromkeys(pair for each in record.codegen for pair in each.preview_changes)
    passed = dict.fromkeys(pair for each in record.codegen for pair in each.options)
    option: Column[NamedValue] = Column("option", "code", lambda row: row.name)
    change: Column[NamedValue] = Column("change", "code", lambda row: row.value)
    value: Column[NamedValue] = Column("value", "code", lambda row: row.value)
    return tab(
        "Options",
        table(named_values(changed), [option, change], title="Changed for the preview"),
        table(named_values(passed), [option, value], title="Passed to Inductor"),
    )


def _blobs(record: Record) -> TableBlock | None:
    rows = [_BlobRow(each.partition, blob) for each in record.codegen for blob in each.blobs]
    several = _has_several_partitions(record)
    columns: list[Column[_BlobRow]] = [
        Column("partition", "text", lambda row: row.partition, shown=several),
        Column("blob", "text", lambda row: row.blob.kind),
        Column("size", "bytes", lambda row: row.blob.bytes),
        Column("stored in", "text", lambda row: row.blob.file),
        Column("key", "code", lambda row: row.blob.key),
    ]
    return table(rows, columns)


def _weights(record: Record) -> TableBlock | None:
    readers = {constant.name: constant.op_ids for constant in record.constants}
    columns: list[Column[Weight]] = [
        Column("name in the model", "path", lambda weight: weight.source),
        Column("name in the library", "code", lambda weight: weight.name),
        Column("type", "code", lambda weight: weight.value),
        Column("size", "bytes", lambda weight: weight.bytes),
    ]
    return table(
        [weight for each in record.codegen for weight in each.weights],
        columns,
        ops=lambda weight: readers.get(weight.source, ()),
        title="How weights are mapped",
    )
