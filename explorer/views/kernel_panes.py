"""The linked listings that follow a kernel from the model's source to the wrapper's call."""

from collections import defaultdict

from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.codegen import Buffer, Kernel
from explorer.record.run import Record
from explorer.views.blocks import code, folded, present
from explorer.views.schema import Block, CodeBlock, FollowBlock, FollowItem, PanesBlock, TableBlock
from explorer.views.source import source_listing
from explorer.views.table import Column, table

# Ties the table of kernels to the pane that shows the chosen one.
KERNEL_KEYS = "kernel"


def kernel_panes(index: Index) -> PanesBlock:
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
        unrelated="The selection has no kernel of its own: it is a view, or was folded away.",
    )


def _kernel(kernel: Kernel, ms: float | None, node_texts: dict[str, str]) -> FollowItem:
    language = "python" if kernel.language == "triton" else "cpp"
    fragment = "\n".join(node_texts[name] for name in kernel.nodes if name in node_texts)
    blocks: list[Block | None] = [
        code(kernel.code, language, title=kernel.name),
        folded("Inductor's metadata", code(kernel.metadata, language)),
        folded("Its graph fragment and buffers", code(fragment, "python"), _buffers(kernel)),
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
