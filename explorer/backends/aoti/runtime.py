"""Takes the libraries and the graph out of an emitted program, to run them under libtorch."""

import operator
from collections.abc import Sequence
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

from explorer.backends.aoti import profile
from explorer.backends.aoti.runner import AotiRunner, Function, Library, Plan, PlanStep, Value
from explorer.backends.runtime import CannotRun
from explorer.capture.file_parts import entries_by_file
from explorer.fx import marks, nodes
from explorer.fx.programs import is_shared, stored_tensors, user_inputs, user_outputs
from explorer.record.measurements import Profile
from explorer.record.run import Record


class LibtorchRuntime:
    def __init__(self, backend_id: str) -> None:
        self._backend_id = backend_id
        self.title = "libtorch's AOTI runner"

    def write(self, manager: Any, folder: Path) -> AotiRunner:
        plans = {name: self._plan(manager, name, folder) for name in manager.methods}
        if any(step.op_id is not None for plan in plans.values() for step in plan.steps):
            self.title = "libtorch's AOTI runner, with ATen's kernels for the CPU ops"
        return AotiRunner(plans)

    def instrumenting(self) -> AbstractContextManager[object]:
        patch: AbstractContextManager[object] = config.patch({"cpp.enable_kernel_profile": True})
        return patch

    def profile(self, record: Record, method: str, trace: Any, picked: Sequence[int]) -> Profile:
        return profile.join(record, method, trace, picked)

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
            return _cpu_step(node)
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


def _cpu_step(node: Node) -> PlanStep:
    """An op outside the delegates runs on ATen's kernel of the same name."""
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
