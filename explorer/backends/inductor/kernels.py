"""Records each kernel launch that Inductor writes, with its code, buffers and edge ops."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch._inductor import ir, scheduler, utils
from torch._inductor.dependencies import MemoryDep, StarDep
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from explorer.backends.inductor import origins, targets
from explorer.capture import callers
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.fx import marks, nodes
from explorer.record.codegen import Buffer, InductorNode, Kernel, Weight
from explorer.record.run import Record

# A line of the wrapper reaches the call of its shim through a few of Inductor's helpers.
_FRAMES_TO_FALLBACK = 11
_LANGUAGES = {"cuda": "triton", "xpu": "triton", "mps": "metal"}
_ENTRY = re.compile(r"::run_impl\(|inductor_entry_impl\(")
_TRITON_SOURCE = re.compile(r"'''\n(.*)'''", re.DOTALL)


@dataclass
class _Launch:
    """A launch as it is first seen, before the wrapper's code is written.

    Attributes:
        origins: The graph nodes that it computes.
        extern: Inductor's IR node, for a fallback.
        is_call: Whether it calls a fallback or a Triton kernel that was written by hand.
    """

    kernel: Kernel
    origins: list[Node]
    extern: Any = None
    is_call: bool = False


def graph_nodes(
    graph: Graph, ids: dict[Node, tuple[int, ...]] | None = None, *, on_cuda: bool = False
) -> tuple[InductorNode, ...]:
    """The ops of one of Inductor's graphs, as plain data. `ids` gives each node's edge ops."""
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
    """Whether Inductor's check of graph nodes, or its scheduler, keeps it out of CUDA graphs."""
    control_flow = nodes.op_name(node.target) in ("higher_order.cond", "higher_order.while_loop")
    sized_by_data = bool(node.meta.get("unbacked_bindings"))
    return control_flow or sized_by_data or utils.is_cudagraph_unsafe_fx_node(node)


class KernelRecorder:
    """Collects the kernel launches of one partition's build."""

    def __init__(self, record: Record, partition: str) -> None:
        self._record = record
        own = (each.op_ids for each in record.partitions if each.id == partition)
        self._ops = [record.ops[op_id] for op_id in next(own, ())]
        self._launches: list[_Launch] = []
        self._code: dict[str, str] = {}
        self._shims: dict[int, str] = {}
        self._missing: dict[int, str] = {}
        self._last_written = ""

    def install(self, hooks: Hooks, backend_class: Any) -> None:
        """Hook the functions through which Inductor defines and launches kernels."""
        for target in (targets.CPP_LAUNCH, targets.TRITON_LAUNCH, targets.OTHER_LAUNCH):
            hooks.wrap(target, self._generated)
        hooks.wrap(targets.FALLBACK_LAUNCH, self._extern)
        hooks.wrap(targets.DEFINE_KERNEL, self._define)
        hooks.wrap(targets.DEFINE_TRITON_KERNEL, self._define_written)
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
        extern = node.get_nodes()[0].node
        if isinstance(extern, ir.UserDefinedTritonKernel):
            # It is compiled into the library as a generated one is, and named only now.
            result = call()
            self._add(self._last_written, [node])
            return result
        if name := extern.cpp_kernel_name or extern.python_kernel_name:
            self._add(name, [node], extern)
        return call()

    def _define_written(self, call: UpstreamCall) -> Any:
        """Note the name of a Triton kernel that was written by hand, such as attention's."""
        defined = call()
        self._last_written = defined[0]
        return defined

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
        if V.graph.is_const_graph:  # It runs once, when the library is loaded.
            return
        members = [member for node in schedule for member in node.get_nodes()]
        first = members[0].node
        is_call = isinstance(first, ir.ExternKernel)
        computed = origins.of_call(first, members) if is_call else origins.of_generated(members)
        device = members[0].get_device()
        buffers = tuple(_buffers_of(members))
        unsafe = None
        if "cuda" in V.graph.device_types:
            unsafe = extern is not None and any(map(_unsafe_for_cuda_graphs, computed))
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
            metadata="\n".join(utils.get_kernel_metadata(extern or members, V.graph.wrapper_code)),
        )
        self._launches.append(_Launch(kernel, computed, extern, is_call))

    def finish(self, graph: Any, wrapper_code: str) -> dict[str, Any]:
        """The fields of `Codegen` that are known once the code is written."""
        inner = (node.graph for each in self._launches for node in each.origins)
        ids = origins.op_ids(dict.fromkeys([graph.graph, *inner]), self._ops)
        order = {node: at for at, node in enumerate(ids)}
        lines = wrapper_code.splitlines()
        at = next((n for n, line in enumerate(lines) if _ENTRY.search(line)), 0)
        # The kernel that prepares a call's input lists the call among its origins.
        calls = {each.origins[0] for each in self._launches if each.is_call and each.origins}
        kernels = []
        for launch in self._launches:
            kernel = self._named(launch)
            call = _call_of(kernel.event or kernel.name)
            found = next((n for n in range(at, len(lines)) if call.search(lines[n])), None)
            at = at if found is None else found + 1
            made_from = map(_past_restride, launch.origins) if launch.is_call else launch.origins
            in_order = sorted(dict.fromkeys(made_from), key=lambda node: order.get(node, 0))
            own = [node for node in in_order if launch.is_call or node not in calls]
            work = self._work_by_op(own, ids)
            op_ids = self._fused_ops(work, own, ids)
            kernels.append(
                dataclasses.replace(
                    kernel,
                    op_ids=op_ids or marks.unique(op for node in in_order for op in ids[node]),
                    flops=sum(work.values()),
                    nodes=tuple(node.name for node in in_order),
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

    def _work_by_op(self, own: list[Node], ids: origins.Ids) -> dict[int, int]:
        """The FLOPs that these nodes spend on each op, in the graph's order."""
        work: dict[int, int] = defaultdict(int)
        for node in filter(origins.computes, own):
            # A library's fused op, or a kernel that was written by hand, says nothing of its work.
            is_opaque = origins.is_fusion(node) or "triton" in nodes.op_name(node.target)
            share = nodes.estimate_flops(node) // max(1, len(ids[node]))
            for op_id in ids[node]:
                work[op_id] += self._record.ops[op_id].flops if is_opaque else share
        return work

    def _fused_ops(
        self, work: dict[int, int], own: list[Node], ids: origins.Ids
    ) -> tuple[int, ...]:
        """A kernel's ops: those that compute, by falling FLOPs, and then those that copy.

        Of two with equal FLOPs the later comes first, since its result is the one written.
        Reading a view of an op's result is not doing that op's work.
        """
        computed = sorted(work, key=work.__getitem__)[::-1]
        copying_first = sorted(own, key=lambda node: not nodes.moves_data(node))
        touched = (op_id for node in copying_first for op_id in ids[node])
        return marks.unique((*computed, *(i for i in touched if self._record.ops[i].moves_data)))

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


def _call_of(name: str) -> re.Pattern[str]:
    """A pattern for a kernel's launch in the wrapper. Metal's passes a handle to a shim."""
    name = re.escape(name)
    return re.compile(rf"(?<!void )(?<!def )\b(call_)?{name}\(|\(get_{name}_handle\(")


def _fallback_being_written() -> Any:
    """The IR node of the fallback whose wrapper line is being written, found on the stack."""
    for frame in callers.upstream_frames(_FRAMES_TO_FALLBACK):
        holder = frame.f_locals.get("self")
        for candidate in (holder, getattr(holder, "node", None)):
            if isinstance(candidate, ir.ExternKernel):
                return candidate
    return None


def _weights(graph: Any) -> Iterator[Weight]:
    names = graph.module.meta.get("dynamo_flat_name_to_original_fqn", {})
    for name, value in graph.constants.items():
        source = graph.allocated_constant_name.get(name) or name
        yield Weight(
            name, names.get(source, source), nodes.value_text(value), nodes.byte_count(value)
        )


def _past_restride(node: Node) -> Node:
    """A library call's own node, where its origin is a later node that only sets strides."""
    return node.all_input_nodes[0] if "force_stride_order" in nodes.op_name(node.target) else node


def _buffers_of(members: list[Any]) -> Iterator[Buffer]:
    """The buffers that a launch's scheduler nodes read and write, with the bytes touched."""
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
