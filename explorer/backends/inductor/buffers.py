"""The buffers that one launch reads and writes, with the bytes that it touches in each."""

import math
from collections.abc import Iterator
from typing import Any

from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep, StarDep
from torch._inductor.virtualized import V
from torch.utils import _pytree as pytree

from explorer.fx import nodes
from explorer.record.codegen import Buffer


def buffers_of(members: list[Any]) -> Iterator[Buffer]:
    """`members` are the launch's scheduler nodes."""
    writes = [dep for node in members for dep in _writes(node)]
    written = {dep.name for dep in writes}
    touched: dict[str, int] = {}
    for dep in (*(dep for node in members for dep in node.read_writes.reads), *writes):
        size = dep.numbytes_hint()
        if isinstance(dep, MemoryDep) and dep.is_indirect():
            # A gather reads one element for each step of its loop, however large its table.
            steps = V.graph.sizevars.optimization_hint(math.prod(dep.size), fallback=0)
            size = min(size, steps * V.graph.get_dtype(dep.name).itemsize)
        touched[dep.name] = max(touched.get(dep.name, 0), size)
    for name, size in touched.items():
        buffer = V.graph.try_get_buffer(name)
        if buffer is None or name in V.graph.removed_buffers:
            continue
        layout = buffer.maybe_get_layout()
        if layout is None or isinstance(layout, ir.MultiOutputLayout):
            continue
        source = V.graph.allocated_constant_name.get(name, name)
        yield Buffer(
            source, "write" if name in written else "read", nodes.dtype_name(layout.dtype),
            str(list(layout.size)), str(list(layout.stride)), int(size),
        )  # fmt: skip


def _writes(node: Any) -> Iterator[Any]:
    yield from node.read_writes.writes
    # A fallback with several results writes a holder, and each result is a node of its own.
    for result in pytree.tree_leaves(getattr(node.node, "outputs", ())):
        if isinstance(result, ir.MultiOutput):
            yield StarDep(result.get_name())
    # A kernel that was written by hand is passed the buffers that it fills.
    yield from (StarDep(each.get_name()) for each in getattr(node.node, "mutable_args", ()))
