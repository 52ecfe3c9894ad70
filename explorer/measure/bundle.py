"""An emitted program written to a folder, with the way to run it in a child."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from torch.export.graph_signature import OutputKind

from explorer.capture import nodes
from explorer.capture.file_parts import write_files
from explorer.measure import aoti_runner, contenders
from explorer.measure.worker import Worker
from explorer.record.program import PTE

_AOTI_CPU = "AotiCpuBackend"


class CannotRun(Exception):
    """This machine has no way to run the program, which is not the program's fault."""


@dataclass(frozen=True)
class Bundle:
    factory: Any
    arguments: tuple[Any, ...]
    backends: frozenset[str]
    # A program returns its mutated inputs first; these are the model's own outputs.
    output_counts: dict[str, int]

    @property
    def is_aoti(self) -> bool:
        return self.factory is aoti_runner.AotiProgram

    def open_in(self, worker: Worker, threads: int) -> None:
        worker.hold(self.factory, host(threads), *self.arguments)

    def run(self, worker: Worker, method: str, inputs: list[Any]) -> list[Any]:
        outputs: list[Any] = worker.ask("run", method, inputs)
        return outputs[max(0, len(outputs) - self.output_counts[method]) :]


def host(threads: int) -> contenders.Host:
    return contenders.Host(threads, tuple(sorted(torch.ops.loaded_libraries)))


def write(manager: Any, parent: Path) -> Bundle:
    folder = Path(tempfile.mkdtemp(dir=parent))
    plans = [p for p in manager.executorch_program.execution_plan if p.name in manager.methods]
    backends = frozenset(delegate.id for plan in plans for delegate in plan.delegates)
    counts = {
        method: sum(
            spec.kind == OutputKind.USER_OUTPUT
            for spec in manager.exported_program(method).graph_signature.output_specs
        )
        for method in manager.methods
    }
    if _AOTI_CPU in backends:
        runnable = {plan.name: _aoti_plan(manager, plan, folder) for plan in plans}
        return Bundle(aoti_runner.AotiProgram, (runnable,), backends, counts)
    if len(manager._tensor_data) > 1:
        raise CannotRun(
            "ExecuTorch's Python runtime opens one .ptd file, and this program has several"
        )
    data = next(map(str, write_files(manager, folder / PTE)), None)
    return Bundle(
        contenders.Pte, (str(folder / PTE), data, "CudaBackend" in backends), backends, counts
    )


def _aoti_plan(manager: Any, plan: Any, folder: Path) -> aoti_runner.Plan:
    def extracted(key: str, suffix: str) -> str:
        data = manager._named_data.buffers[manager._named_data.pte_data[key].buffer_index]
        path = folder / f"{key}{suffix}"
        path.write_bytes(data)
        return str(path) if data else ""

    graph = manager.exported_program(plan.name).graph
    delegates, steps = list(filter(nodes.is_delegate, graph.nodes)), []
    for instruction in plan.chains[0].instructions:
        call = instruction.instr_args
        if (
            isinstance(call, schema.DelegateCall)
            and plan.delegates[call.delegate_index].id == _AOTI_CPU
        ):
            blob = manager.executorch_program.backend_delegate_data[
                plan.delegates[call.delegate_index].processed.index
            ]
            library, weights = blob.data.decode().split("\n")
            split = len(delegates[call.delegate_index].args) - 1
            arguments = tuple(call.args[:split]), tuple(call.args[split:])
            steps.append(
                aoti_runner.Step(*arguments, extracted(library, ".so"), extracted(weights, ".bin"))
            )
        elif (
            isinstance(call, schema.KernelCall)
            and plan.operators[call.op_index].name == "aten::copy_"
        ):
            steps.append(aoti_runner.Step(tuple(call.args[:2]), tuple(call.args[-1:])))
        else:
            raise CannotRun(
                "no runtime can run the aoti CPU delegate beside another delegate or "
                "ExecuTorch's kernels"
            )
    scalars = {
        index: next(iter(vars(value.val).values()), None)
        for index, value in enumerate(plan.values)
        if isinstance(value.val, schema.Int | schema.Double | schema.Bool | schema.Null)
    }
    return aoti_runner.Plan(tuple(plan.inputs), tuple(plan.outputs), scalars, tuple(steps))
