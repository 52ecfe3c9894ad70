"""Each kernel launch that Inductor writes, with its code, buffers and origins."""

import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch._inductor import ir, scheduler, utils
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from explorer.backends.inductor import targets
from explorer.capture import callers
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.fx import marks, nodes, traits
from explorer.record.codegen import Buffer, InductorNode, Kernel, Weight
from explorer.record.run import Record

# A line of the wrapper reaches the call of its shim through a few of Inductor's helpers.
_FRAMES_TO_FALLBACK = 11
_LANGUAGES = {"cuda": "triton", "xpu": "triton", "mps": "metal"}
_ENTRY = re.compile(r"::run_impl\(|inductor_entry_impl\(")
_TRITON_SOURCE = re.compile(r"'''\n(.*)'''", re.DOTALL)


@dataclass
class _Launch:
    kernel: Kernel
    origins: list[Node]
    extern: Any = None


def graph_nodes(
    graph: Graph, ids: dict[Node, tuple[int, ...]] | None = None, *, on_cuda: bool = False
) -> tuple[InductorNode, ...]:
    return tuple(
        InductorNode(
            node.name,
            nodes.op_name(node.target),
            f"{node.name}: {nodes.value_text(node.meta.get('val'))} = {nodes.op_name(node.target)}"
            f"({nodes.arguments_text(node, lambda each: each.name)})",
            ids[node] if ids else marks.op_ids(node),
            on_cuda and _unsafe_for_cuda_graphs(node),
        )
        for node in graph.nodes
        if nodes.is_op(node)
    )


def _unsafe_for_cuda_graphs(node: Node) -> bool:
    """Inductor's check of graph nodes, and the two kinds that its scheduler rules out later."""
    control_flow = nodes.op_name(node.target) in ("higher_order.cond", "higher_order.while_loop")
    sized_by_data = bool(node.meta.get("unbacked_bindings"))
    return control_flow or sized_by_data or utils.is_cudagraph_unsafe_fx_node(node)


class KernelRecorder:
    """Collects the launches of one build."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._launches: list[_Launch] = []
        self._code: dict[str, str] = {}
        self._shims: dict[int, str] = {}
        self._missing: dict[int, str] = {}

    def install(self, hooks: Hooks, backend_class: Any) -> None:
        for target in (targets.CPP_LAUNCH, targets.TRITON_LAUNCH, targets.OTHER_LAUNCH):
            hooks.wrap(target, self._generated)
        hooks.wrap(targets.FALLBACK_LAUNCH, self._extern)
        hooks.wrap(targets.DEFINE_KERNEL, self._define)
        hooks.wrap(targets.CALL_SHIM, self._shim)
        hooks.wrap(targets.COLLECT_MISSING, self._collect, on=backend_class)

    def _define(self, call: UpstreamCall, name: str, body: str) -> Any:
        source = _TRITON_SOURCE.search(body)
        self._code[name] = (source[1] if source else body).strip()
        return call()

    def _generated(self, call: UpstreamCall, schedule: Any, name: str | None) -> Any:
        if name:
            self._add(name, [n for n in schedule if isinstance(n, scheduler.BaseSchedulerNode)])
        return call()

    def _extern(self, call: UpstreamCall, node: Any) -> Any:
        if name := node.node.cpp_kernel_name or node.node.python_kernel_name:
            self._add(name, [node], node.node)
        return call()

    def _shim(self, call: UpstreamCall, kernel: str, args: Any, device: str) -> Any:
        self._shims[id(_fallback_being_written())] = call.receiver.get_c_shim_func_name(
            kernel, device
        )
        return call()

    def _collect(self, call: UpstreamCall, collected: set[str]) -> Any:
        missing = self._missing

        class Relay(set[str]):
            def add(self, name: str) -> None:
                missing[id(_fallback_being_written())] = name
                collected.add(name)

        return call(missing_fallback_kernels=Relay())

    def _add(self, name: str, schedule: list[Any], extern: Any = None) -> None:
        members = [member for node in schedule for member in node.get_nodes()]
        origins = [n for n in utils.aggregate_origins(members) if nodes.is_op(n)]
        if extern is not None and (own := extern.origin_node or getattr(extern, "fx_node", None)):
            # A fallback's origins include whatever was inlined into its inputs.
            origins = [own] if isinstance(own, Node) and nodes.is_op(own) else origins
        device = members[0].get_device()
        buffers = tuple(_buffers(members))
        unsafe = None
        if "cuda" in V.graph.device_types:
            unsafe = extern is not None and any(map(_unsafe_for_cuda_graphs, origins))
        kernel = Kernel(
            name=name,
            kind="generated" if extern is None else "fallback",
            language=_LANGUAGES.get(device.type if device else "", "c++"),
            op_ids=(),
            nodes=(),
            code="",
            buffers=buffers,
            bytes_moved=sum(buffer.bytes for buffer in buffers),
            cudagraph_unsafe=unsafe,
        )
        self._launches.append(_Launch(kernel, origins, extern))

    def finish(self, graph: Any, wrapper_code: str) -> dict[str, Any]:
        """The fields of `Codegen` that are known once the code is written."""
        ids = _op_ids(graph.graph, self._launches)
        order = {node: at for at, node in enumerate(ids)}
        lines = wrapper_code.splitlines()
        at = next((n for n, line in enumerate(lines) if _ENTRY.search(line)), 0)
        # The kernel that prepares a fallback's input lists the fallback among its origins.
        fallbacks = {node for each in self._launches if each.extern for node in each.origins}
        kernels = []
        for launch in self._launches:
            kernel = self._named(launch)
            call = re.compile(
                rf"(?<!void )(?<!def )\b(call_)?{re.escape(kernel.event or kernel.name)}\("
            )
            found = next((n for n in range(at, len(lines)) if call.search(lines[n])), None)
            at = at if found is None else found + 1
            origins = sorted(launch.origins, key=lambda node: order.get(node, 0))
            working = [n for n in origins if _computes(n) and (launch.extern or n not in fallbacks)]
            kernels.append(
                dataclasses.replace(
                    kernel,
                    op_ids=self._fused_ops(origins, ids),
                    flops=sum(map(traits.estimate_flops, working)),
                    nodes=tuple(node.name for node in origins),
                    code=kernel.code or ("" if found is None else lines[found].strip()),
                    wrapper_line=None if found is None else found + 1,
                )
            )
        return {
            "kernels": tuple(kernels),
            "wrapper": wrapper_code,
            "post_grad": graph_nodes(graph.graph, ids, on_cuda="cuda" in graph.device_types),
            "weights": tuple(_weights(graph)),
        }

    def _fused_ops(self, origins: list[Node], ids: dict[Node, tuple[int, ...]]) -> tuple[int, ...]:
        """The heaviest first. Reading a view of an op's result is not doing that op's work."""
        heaviest_first = sorted(filter(_computes, origins), key=traits.estimate_flops, reverse=True)
        computed = [op for node in heaviest_first for op in ids[node]]
        touched = [op for node in origins for op in ids[node]]
        copies = [op for op in touched if self._record.ops[op].moves_data]
        return marks.unique((*computed, *copies) or touched)

    def _named(self, launch: _Launch) -> Kernel:
        kernel = launch.kernel
        if launch.extern is not None:
            shim, missing = self._shims.get(id(launch.extern)), self._missing.get(id(launch.extern))
            name = missing or shim or kernel.name
            return dataclasses.replace(kernel, name=name, supported=missing is None, event=shim)
        code = self._code.get(kernel.name, "")
        if kernel.language != "c++":
            return dataclasses.replace(kernel, code=code)
        return dataclasses.replace(
            kernel, code=code, event=kernel.name, vectorised="at::vec::" in code,
            threaded="#pragma omp parallel" in code,
        )  # fmt: skip


def _fallback_being_written() -> Any:
    """The wrapper is written after scheduling, by lines that each hold their IR node."""
    for frame in callers.upstream_frames(_FRAMES_TO_FALLBACK):
        holder = frame.f_locals.get("self")
        for candidate in (holder, getattr(holder, "node", None)):
            if isinstance(candidate, ir.ExternKernel):
                return candidate
    return None


def _computes(node: Node) -> bool:
    target = nodes.aten_target(node.target)
    return not getattr(target, "is_view", False) and not traits.moves_data(node)


def _op_ids(graph: Graph, launches: list[_Launch]) -> dict[Node, tuple[int, ...]]:
    """A node that one of Inductor's passes made has no mark, and serves the ops that it feeds."""
    graphs = dict.fromkeys([graph, *(node.graph for each in launches for node in each.origins)])
    return {
        node: marks.served_op_ids(node) for g in graphs for node in g.nodes if nodes.is_op(node)
    }


def _buffers(members: list[Any]) -> Iterator[Buffer]:
    written = dict.fromkeys(dep.name for node in members for dep in node.read_writes.writes)
    touched: dict[str, int] = {}
    for dep in (
        dep for node in members for dep in (*node.read_writes.reads, *node.read_writes.writes)
    ):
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
        if layout is None:
            continue
        source = V.graph.allocated_constant_name.get(name, name)
        yield Buffer(
            source, "write" if name in written else "read", nodes.dtype_name(layout.dtype),
            str(list(layout.size)), str(list(layout.stride)), int(size),
        )  # fmt: skip


def _weights(graph: Any) -> Iterator[Weight]:
    names = graph.module.meta.get("dynamo_flat_name_to_original_fqn", {})
    for name, value in graph.constants.items():
        source = graph.allocated_constant_name.get(name) or name
        yield Weight(
            name, names.get(source, source), nodes.value_text(value), nodes.byte_count(value)
        )
