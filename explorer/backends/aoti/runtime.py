"""Takes the libraries and the plan out of an emitted program, to run them under libtorch."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from executorch.exir import schema
from torch._inductor import config

from explorer.backends.aoti import profile
from explorer.backends.aoti.runner import AotiRunner, Plan, PlanStep
from explorer.backends.runtime import CannotRun
from explorer.fx import nodes
from explorer.record.measurements import Profile
from explorer.record.run import Record


class LibtorchRuntime:
    title = "libtorch's AOTI runner"

    def __init__(self, backend_id: str) -> None:
        self._backend_id = backend_id

    def write(self, manager: Any, folder: Path) -> AotiRunner:
        plans = [p for p in manager.executorch_program.execution_plan if p.name in manager.methods]
        return AotiRunner({plan.name: self._plan(manager, plan, folder) for plan in plans})

    def instrumenting(self) -> AbstractContextManager[object]:
        patch: AbstractContextManager[object] = config.patch({"cpp.enable_kernel_profile": True})
        return patch

    def profile(self, record: Record, method: str, trace: Any) -> Profile:
        return profile.join(record, method, trace)

    def _plan(self, manager: Any, plan: Any, folder: Path) -> Plan:
        calls = (instruction.instr_args for instruction in plan.chains[0].instructions)
        scalars = {
            index: next(iter(vars(value.val).values()), None)
            for index, value in enumerate(plan.values)
            if isinstance(value.val, schema.Int | schema.Double | schema.Bool | schema.Null)
        }
        steps = tuple(self._step(manager, plan, call, folder) for call in calls)
        return Plan(tuple(plan.inputs), tuple(plan.outputs), scalars, steps)

    def _step(self, manager: Any, plan: Any, call: Any, folder: Path) -> PlanStep:
        is_kernel = isinstance(call, schema.KernelCall)
        if is_kernel and plan.operators[call.op_index].name == "aten::copy_":
            return PlanStep(inputs=tuple(call.args[:2]), outputs=tuple(call.args[-1:]))
        is_delegate = isinstance(call, schema.DelegateCall)
        if is_delegate and plan.delegates[call.delegate_index].id == self._backend_id:
            return _delegate_step(manager, plan, call, folder)
        raise CannotRun(
            "no runtime can run the aoti CPU delegate beside another delegate or ExecuTorch's "
            "kernels"
        )


def _delegate_step(manager: Any, plan: Any, call: Any, folder: Path) -> PlanStep:
    def extracted(key: str, suffix: str) -> str:
        data = manager._named_data.buffers[manager._named_data.pte_data[key].buffer_index]
        path = folder / f"{key}{suffix}"
        path.write_bytes(data)
        return str(path) if data else ""

    blobs = manager.executorch_program.backend_delegate_data
    blob = blobs[plan.delegates[call.delegate_index].processed.index]
    library, weights = blob.data.decode().split("\n")
    delegates = list(filter(nodes.is_delegate, manager.exported_program(plan.name).graph.nodes))
    input_count = len(delegates[call.delegate_index].args) - 1
    return PlanStep(
        inputs=tuple(call.args[:input_count]),
        outputs=tuple(call.args[input_count:]),
        library=extracted(library, ".so"),
        weights=extracted(weights, ".bin"),
    )
