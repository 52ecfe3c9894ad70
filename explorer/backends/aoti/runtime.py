"""The `aoti` backend's runtime: prepares an emitted program for libtorch, and reads its profile."""

import operator
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from executorch.exir import memory
from executorch.exir.passes.executorch_prim_ops_registry import (
    _PYTHON_SYM_OPS_TO_EXECUTORCH_SYM_OPS,
)
from torch._inductor import config
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.backends.aoti.runner import (
    CALL_EVENT,
    DELEGATE_EVENT,
    OP_EVENT,
    AotiRunner,
    Function,
    Library,
    Plan,
    PlanStep,
    Span,
    Value,
)
from explorer.backends.runtime import CannotRun
from explorer.capture.file_parts import entries_by_file
from explorer.fx import marks, nodes
from explorer.fx.programs import is_shared, stored_tensors, user_inputs, user_outputs
from explorer.record.measurements import Event, Profile
from explorer.record.run import Record

_PREFIX = re.compile(r"^graph_\d+_")
# An event's place: which delegate call, and which launch in it (None for the call itself). For an
# op that is not delegated: None, and the op's id.
_Place = tuple[int | None, int | None]


class LibtorchRuntime:
    """The `OwnRuntime` that runs each delegate's library under libtorch's AOTI runner."""

    def __init__(self, backend_id: str) -> None:
        self._backend_id = backend_id
        self.title = "libtorch's AOTI runner"

    def write(self, manager: Any, folder: Path) -> AotiRunner:
        """Extract each delegate's library and weights to the folder, and plan each method."""
        plans = {name: self._plan(manager, name, folder) for name in manager.methods}
        if any(step.op_id is not None for plan in plans.values() for step in plan.steps):
            self.title = "libtorch's AOTI runner, with ATen's kernels for the ops not delegated"
        return AotiRunner(plans)

    def instrumenting(self) -> AbstractContextManager[object]:
        """A context in which Inductor writes a profiler event around each kernel."""
        patch: AbstractContextManager[object] = config.patch({"cpp.enable_kernel_profile": True})
        return patch

    def profile(self, record: Record, method: str, trace: Any, picked: Sequence[int]) -> Profile:
        """The time of each delegate call, kernel and non-delegated op in the picked calls."""
        return _profile(record, method, trace, picked)

    def _plan(self, manager: Any, method: str, folder: Path) -> Plan:
        program = manager.exported_program(method)
        held = {**program.state_dict, **program.constants}
        calls = (node for node in program.graph.nodes if node.op == "call_function")
        return Plan(
            inputs=tuple(node.name for node in user_inputs(program)),
            constants={n.name: held[name].detach() for n, (name, _) in stored_tensors(program)},
            steps=tuple(self._step(manager, node, folder) for node in calls),
            outputs=tuple(_values(user_outputs(program))),
            shared={n.name: name for n, (name, _) in stored_tensors(program) if is_shared(n)},
        )

    def _step(self, manager: Any, node: Node, folder: Path) -> PlanStep:
        if not nodes.is_delegate(node):
            return _undelegated_step(node)
        lowered = nodes.lowered_module(node)
        if lowered.backend_id != self._backend_id:
            raise CannotRun("no runtime can run the aoti CPU delegate beside another delegate")
        code, weights = lowered.processed_bytes.decode().split("\n")
        store = manager._named_data
        library = Library(
            _extracted(store, code, folder / f"{code}.so"),
            _extracted(store, weights, folder / f"{weights}.bin"),
        )
        return PlanStep(node.name, library, _values(node.args[1:]))


def _values(arguments: Any) -> Any:
    return pytree.tree_map_only(Node, lambda node: Value(node.name), arguments)


def _extracted(store: Any, key: str, path: Path) -> str:
    entry = next(keys[key] for keys in entries_by_file(store).values() if key in keys)
    data = store.buffers[entry.buffer_index]
    path.write_bytes(data)
    return str(path) if data else ""


def _undelegated_step(node: Node) -> PlanStep:
    """The step for an op that is not delegated, which runs on ATen's kernel of the same name."""
    target, args = nodes.aten_target(node.target), _values(node.args)
    if target is memory.alloc:
        # ATen gives an empty `out` tensor the size that it needs.
        specs = pytree.tree_leaves(node.meta["spec"])
        return PlanStep(node.name, Function("torch", "empty"), (0,), {"dtype": specs[0].dtype})
    if target is memory.view:
        return PlanStep(node.name, Function("torch", "reshape"), args)
    if target is operator.getitem:
        return PlanStep(node.name, Function("operator", "getitem"), args)
    for python, prim in _PYTHON_SYM_OPS_TO_EXECUTORCH_SYM_OPS.items():
        if target is nodes.aten_target(prim):
            return PlanStep(node.name, Function(python.__module__, python.__name__), args)
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        name = nodes.op_name(target)
        raise CannotRun(f"no runtime can run the aoti CPU delegate beside {name}")
    writes_back = target is torch.ops.aten.copy_.default
    op_id = None if writes_back else marks.op_id(node)
    return PlanStep(
        node.name, Function("torch", f"ops.{target}"), args, _values(node.kwargs), op_id
    )


def _profile(record: Record, method: str, spans: list[Span], picked: Sequence[int]) -> Profile:
    """Time each kernel. Events are matched to launches in order, since fallbacks share names."""
    rows = record.program.instructions if record.program else ()
    partitions = [row for row in rows if row.method == method and row.partition]
    launches = {codegen.partition: codegen.kernels for codegen in record.codegen}
    totals: list[float] = []
    per_call: list[dict[_Place, list[float]]] = []
    delegate, at, began, busy_until = -1, 0, 0.0, 0.0
    for name, start, ms in _of_calls(spans, picked):
        place: _Place | None = None
        if name == CALL_EVENT:
            totals.append(ms)
            per_call.append({})
            delegate, began = -1, start
        elif name == DELEGATE_EVENT:
            delegate, at = delegate + 1, 0
            place = (delegate, None)
        elif name.startswith(OP_EVENT):
            place = (None, int(name.removeprefix(OP_EVENT)))
        elif start >= busy_until and delegate >= 0:
            kernels, event = launches[partitions[delegate].partition or ""], _PREFIX.sub("", name)
            # A loop's body launches its kernels again, so the search wraps around.
            order = (*range(at, len(kernels)), *range(at))
            if (found := next((n for n in order if kernels[n].event == event), None)) is not None:
                place, at, busy_until = (delegate, found), found + 1, start + ms - 1e-6
        if place:
            per_call[-1].setdefault(place, [0.0, start - began])[0] += ms
    samples = defaultdict(list)
    for call in per_call:
        for place, timing in call.items():
            samples[place].append(timing)
    events: list[Event] = []
    parent = None
    for (number, launch), timings in samples.items():
        ms, start = (statistics.median(column) for column in zip(*timings, strict=True))
        if number is None:
            op = record.ops[launch or 0]
            events.append(Event(op.op, "op", ms, start, (op.id,)))
            continue
        row = partitions[number]
        if launch is None:
            parent = len(events)
            events.append(
                Event(row.partition or "", "delegate", ms, start, row.op_ids, row.partition)
            )
        else:
            kernel = launches[row.partition or ""][launch]
            events.append(
                Event(
                    kernel.name, "kernel", ms, start, kernel.op_ids, row.partition, parent, launch
                )
            )
    source = "torch.profiler, on a second build with cpp.enable_kernel_profile"
    return Profile(method, source, True, len(totals), statistics.median(totals), tuple(events))


def _of_calls(spans: list[Span], picked: Sequence[int]) -> Iterator[Span]:
    number = -1
    for span in spans:
        number += span[0] == CALL_EVENT
        if number in picked:
            yield span


# A reproducer holds this word for word, in place of the explorer's own backend.
def with_aoti(options: dict[str, Any]) -> Callable[[Any, Any], Any]:
    """A function that compiles and runs with AOTInductor, as ExecuTorch's AOTI backends do."""

    def run(program: Any, inputs: Any) -> Any:
        package = torch._inductor.aoti_compile_and_package(program, inductor_configs=options)
        return torch._inductor.aoti_load_package(package)(*inputs)

    return run
