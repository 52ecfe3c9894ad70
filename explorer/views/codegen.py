"""The `codegen` panel."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.codegen import Codegen, Kernel
from explorer.views import blocks, source
from explorer.views.blocks import Block, Row, code, note, tab, table, where, yes_no

_LANGUAGES = {"triton": "python"}
_PREVIEW = (
    "Preview for an {}: generated with a stand-in device. It is not compiled, not autotuned and "
    "not "
    "timed, and where autotuning would choose, the real kernel may differ."
)


def preview_note(index: Index) -> Block | None:
    gpu = next((each.preview for each in index.record.codegen if each.preview), None)
    return note(gpu and _PREVIEW.format(gpu), "warning")


def _line(index: Index, kernel: Kernel) -> str | None:
    sites = [index.record.ops[op_id].site for op_id in kernel.op_ids]
    return next(filter(None, map(where, sites)), blocks.place(sites[0]) if sites else None)


def _kernel_item(codegen: Codegen, kernel: Kernel, texts: dict[str, str]) -> Block:
    buffers = (
        ((b.name, b.role, f"{b.dtype}{b.shape}", b.strides, b.bytes), ()) for b in kernel.buffers
    )
    fragment = "\n".join(texts[name] for name in kernel.nodes if name in texts)
    shown = [
        code(kernel.code, _LANGUAGES.get(kernel.language, "cpp"), kernel.name),
        blocks.folded(
            "Its graph fragment and buffers",
            code(fragment, "python"),
            table("buffer:code, role, type:code, strides:code, bytes:bytes", buffers),
        ),
    ]
    return {"ops": kernel.op_ids, "blocks": blocks.present(shown)}


def _panes(index: Index) -> Block:
    record = index.record
    edge = "\n".join(
        f"{op.name}: {units.tensor(op.out_dtype, op.out_shape)} = {op.op}({op.call})".replace(
            "\n", " "
        )
        for op in record.ops
    )
    nodes = [node for codegen in record.codegen for node in codegen.post_grad]
    launches: dict[int, list[int]] = defaultdict(list)
    items, offset = [], 0
    for codegen in record.codegen:
        texts = {node.name: node.text for node in codegen.post_grad}
        items += [_kernel_item(codegen, kernel, texts) for kernel in codegen.kernels]
        for kernel in (each for each in codegen.kernels if each.wrapper_line):
            launches[offset + (kernel.wrapper_line or 0) - 1] += kernel.op_ids
        offset += codegen.wrapper.count("\n") + 1
    panes = [
        source.listing(index, "Model source"),
        {"type": "follow", "keys": "kernel", "items": items},
        code(edge, "python", "Edge graph", {op.id: (op.id,) for op in record.ops}),
        code(
            "\n".join(n.text.replace("\n", " ") for n in nodes),
            "python",
            "Post-grad graph",
            {at: n.op_ids for at, n in enumerate(nodes)},
        ),
        code(
            "\n".join(codegen.wrapper for codegen in record.codegen),
            "cpp",
            "Wrapper",
            dict(launches),
        ),
    ]
    return {"type": "panes", "blocks": blocks.present(panes)}


def _unsafe(index: Index) -> Iterator[Row]:
    for node in (node for each in index.record.codegen for node in each.post_grad):
        if node.cudagraph_unsafe:
            ops = [index.record.ops[op_id] for op_id in node.op_ids]
            yield (
                (node.op, tally(op.op for op in ops), blocks.place(ops[0].site) if ops else None),
                node.op_ids,
            )


def codegen(index: Index) -> list[Block | None]:
    record = index.record
    several = len(record.codegen) > 1
    kernels: list[Row] = []
    fallbacks: list[Row] = []
    for each in record.codegen:
        for at, k in enumerate(each.kernels):
            ops = tally(record.ops[op_id].op for op_id in k.op_ids)
            traits = [
                word
                for word, holds in (
                    ("SIMD", k.vectorised),
                    ("threads", k.threaded),
                    ("unsafe for CUDA graphs", k.cudagraph_unsafe),
                )
                if holds
            ]
            how = ", ".join(traits) or ("scalar" if k.vectorised is False else None)
            kernels.append(
                (
                    (
                        at,
                        each.partition if several else None,
                        k.name,
                        k.kind,
                        ops,
                        _line(index, k),
                        k.bytes_moved,
                        k.flops,
                        how,
                        index.kernel_ms.get((each.partition, at)),
                    ),
                    k.op_ids,
                )
            )
            if k.kind == "fallback":
                fallbacks.append(
                    (
                        (
                            k.name,
                            "supported" if k.supported else "missing",
                            ops,
                            _line(index, k),
                            yes_no(k.cudagraph_unsafe),
                        ),
                        k.op_ids,
                    )
                )
    fallbacks.sort(key=lambda row: row[0][1])
    supported = sorted({name for each in record.codegen for name in each.supported_fallbacks})
    listed = table(
        "kernel:code",
        (((name,), ()) for name in supported),
        "The backend's supported fallbacks",
        short=True,
    )
    steps = (
        ((e.partition if several else None, s.name, s.seconds * 1000), ())
        for e in record.codegen
        for s in e.steps
    )
    options = dict.fromkeys(pair for each in record.codegen for pair in each.options)
    changes = dict.fromkeys(pair for each in record.codegen for pair in each.preview_changes)
    blobs = (
        ((e.partition if several else None, b.kind, b.bytes, b.file, b.key), ())
        for e in record.codegen
        for b in e.blobs
    )
    readers = {constant.name: constant.op_ids for constant in record.constants}
    weights = (
        ((w.source, w.name, w.value, w.bytes), readers.get(w.source, ()))
        for e in record.codegen
        for w in e.weights
    )
    columns = (
        "#:int, partition, kernel:code, kind:status, ops, line, bytes (est.):bytes, FLOPs "
        "(est.):number, code, time:ms"
    )
    fallback_tab = tab(
        "Fallbacks",
        table(
            "kernel:code, status:status, op, line, unsafe for CUDA graphs",
            fallbacks,
            "Fallbacks that the model calls",
        ),
        listed,
    )
    missing = any(row[1] == "missing" for row, _ in fallbacks)
    return [
        fallback_tab if missing else None,
        tab("Kernels", table(columns, kernels, keys="kernel", short=True), _panes(index))
        if kernels
        else None,
        None if missing else fallback_tab,
        tab("Unsafe for CUDA graphs", table("in Inductor's graph:code, op, line", _unsafe(index))),
        tab("Steps", table("partition, step, time:ms", steps)),
        tab(
            "Options",
            table(
                "option:code, change:code",
                ((pair, ()) for pair in changes),
                "Changed for the preview",
            ),
            table(
                "option:code, value:code", ((pair, ()) for pair in options), "Passed to Inductor"
            ),
        ),
        tab(
            "Blobs and weights",
            table("partition, blob, size:bytes, stored in, key:code", blobs),
            table(
                "in the model, in the library:code, type:code, size:bytes",
                weights,
                "How weights are mapped",
            ),
        ),
    ]
