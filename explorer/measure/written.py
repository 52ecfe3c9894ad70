"""An emitted program written to a folder, with the way to run it in a child."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from explorer.backends import registry
from explorer.backends.base import Backend
from explorer.backends.runtime import CannotRun, OwnRuntime, Runner
from explorer.capture.file_parts import write_files
from explorer.fx.programs import is_shared, mutated_inputs, placeholders
from explorer.measure import contenders
from explorer.measure.pte_runner import PteRunner, as_the_binding_takes
from explorer.measure.worker import Worker
from explorer.recipe.recipe import QUANTIZED_KERNELS
from explorer.record.program import PTE

# What registers the kernels of each namespace that the runtime does not start with.
_KERNELS = {
    "quantized_decomposed": QUANTIZED_KERNELS,
    "llama": (QUANTIZED_KERNELS[0], "executorch.extension.llm.custom_ops.custom_ops"),
}


@dataclass(frozen=True)
class WrittenProgram:
    """A program that a child can open.

    Attributes:
        own_runtime: The backend's runtime that `runner` is from; None for ExecuTorch's.
        backend_ids: The names of its delegates' backend classes.
        device: Where torch runs what it is timed against.
        modules: What its backends need imported.
        output_counts: How many outputs each method of the model has.
        mutated: For each method, the places of the inputs that it returns before those.
    """

    runner: Runner
    own_runtime: OwnRuntime | None
    backend_ids: frozenset[str]
    device: str
    uses_gpu: bool
    modules: tuple[str, ...]
    output_counts: dict[str, int]
    mutated: dict[str, tuple[int, ...]]

    def open_in(self, worker: Worker, threads: int, *, has_state: bool) -> None:
        described = host(threads, self.modules, has_state=has_state)
        worker.hold(contenders.Lowered, described, self.runner)

    def taken(self, inputs: list[Any]) -> list[Any]:
        """Flat inputs, as its runner takes them."""
        return inputs if self.own_runtime else list(map(as_the_binding_takes, inputs))

    def run(self, worker: Worker, method: str, inputs: list[Any]) -> list[Any]:
        return self._own(method, worker.ask("run", method, self.taken(inputs)))

    def begin(
        self, worker: Worker, steps: Sequence[contenders.MethodCall], *, lazily: bool
    ) -> None:
        worker.ask("begin", [(method, self.taken(inputs)) for method, inputs in steps], lazily)

    def step(self, worker: Worker, number: int, method: str) -> tuple[list[Any], list[Any]]:
        """The next of the steps that were begun: its outputs, and its inputs afterwards."""
        outputs, inputs = worker.ask("step", number, self.mutated.get(method, ()))
        return self._own(method, outputs), inputs

    def _own(self, method: str, outputs: list[Any]) -> list[Any]:
        return outputs[max(0, len(outputs) - self.output_counts[method]) :]


def host(
    threads: int, modules: tuple[str, ...] = (), *, has_state: bool = False
) -> contenders.Host:
    return contenders.Host(threads, tuple(sorted(torch.ops.loaded_libraries)), modules, has_state)


def write(manager: Any, parent: Path) -> WrittenProgram:
    """Write an `ExecutorchProgramManager`'s program to a new folder inside `parent`."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    plans = manager.executorch_program.execution_plan
    backend_ids = frozenset(delegate.id for plan in plans for delegate in plan.delegates)
    backends = [registry.for_backend_class(name) for name in sorted(backend_ids)]
    runtime = next(filter(None, (backend.runtime() for backend in backends)), None)
    programs = {method: manager.exported_program(method) for method in manager.methods}
    return WrittenProgram(
        runner=runtime.write(manager, folder) if runtime else _write_pte(manager, folder),
        own_runtime=runtime,
        backend_ids=backend_ids,
        device=next((each.device for each in backends if each.device != "cpu"), "cpu"),
        uses_gpu=any(each.uses_gpu for each in backends),
        modules=modules_for((op.name for plan in plans for op in plan.operators), backends),
        output_counts={m: len(p.graph_signature.user_outputs) for m, p in programs.items()},
        mutated={} if runtime else {m: mutated_inputs(p) for m, p in programs.items()},
    )


def modules_for(kernels: Iterable[str], backends: Iterable[Backend]) -> tuple[str, ...]:
    """What a child imports to run these kernels and backends, as an app links their libraries."""
    namespaces = sorted({re.split(r"::|\.", name)[0] for name in kernels})
    libraries = (module for each in namespaces for module in _KERNELS.get(each, ()))
    return (*libraries, *(module for each in backends for module in each.runtime_modules))


def _write_pte(manager: Any, folder: Path) -> PteRunner:
    data = only_data_file(write_files(manager, folder / PTE))
    inputs = (n for m in manager.methods for n in placeholders(manager.exported_program(m)))
    return PteRunner(folder / PTE, data, any(map(is_shared, inputs)), folder)


def only_data_file(paths: list[Path]) -> str | None:
    if len(paths) > 1:
        raise CannotRun(
            "ExecuTorch's Python runtime opens one .ptd file, and this program has several"
        )
    return next(map(str, paths), None)
