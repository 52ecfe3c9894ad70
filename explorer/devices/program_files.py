"""An emitted program on disk, with all that a device must know to run it."""

import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.backends import registry
from explorer.backends.base import Backend
from explorer.backends.runtime import OwnRuntime, Runner
from explorer.capture.data_files import write_files
from explorer.fx.programs import is_shared, mutated_inputs, placeholders
from explorer.recipe.recipe import LLM_KERNELS, QUANTIZED_KERNELS
from explorer.record.program import PTE

# The modules that register the kernels of each namespace that the runtime does not start with.
_KERNELS = {"quantized_decomposed": QUANTIZED_KERNELS, "llama": LLM_KERNELS}


@dataclass(frozen=True)
class PteFiles:
    """A `.pte` and its `.ptd` files. With `shares_state`, its methods share one set of arenas."""

    path: Path
    data: tuple[Path, ...]
    shares_state: bool


@dataclass(frozen=True)
class ProgramFiles:
    """A program that a device can load.

    Attributes:
        files: The `.pte`; or what the backend's `own_runtime` wrote in its place.
        backend_ids: The names of its delegates' backend classes.
        torch_device: Where torch runs the model that it is timed against.
        modules: The Python modules that register its kernels and backends.
        output_counts: How many outputs each method of the model has.
        mutated: For each method, the positions of the inputs that it returns before its outputs.
    """

    files: PteFiles | Runner
    own_runtime: OwnRuntime | None
    backend_ids: frozenset[str]
    torch_device: str
    uses_gpu: bool
    modules: tuple[str, ...]
    output_counts: dict[str, int]
    mutated: dict[str, tuple[int, ...]]

    @property
    def pte(self) -> PteFiles:
        """The files of a program that ExecuTorch's runtime runs."""
        assert isinstance(self.files, PteFiles)
        return self.files


def write(manager: Any, parent: Path) -> ProgramFiles:
    """Write an `ExecutorchProgramManager`'s program to a new folder inside `parent`."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    plans = manager.executorch_program.execution_plan
    backend_ids = frozenset(delegate.id for plan in plans for delegate in plan.delegates)
    backends = [registry.for_backend_class(name) for name in sorted(backend_ids)]
    runtime = next(filter(None, (backend.runtime() for backend in backends)), None)
    programs = {method: manager.exported_program(method) for method in manager.methods}
    return ProgramFiles(
        files=runtime.write(manager, folder) if runtime else _write_pte(manager, folder),
        own_runtime=runtime,
        backend_ids=backend_ids,
        torch_device=next((each.device for each in backends if each.device != "cpu"), "cpu"),
        uses_gpu=any(each.uses_gpu for each in backends),
        modules=modules_for((op.name for plan in plans for op in plan.operators), backends),
        output_counts={m: len(p.graph_signature.user_outputs) for m, p in programs.items()},
        mutated={} if runtime else {m: mutated_inputs(p) for m, p in programs.items()},
    )


def modules_for(kernels: Iterable[str], backends: Iterable[Backend]) -> tuple[str, ...]:
    """The Python modules that register these kernels and backends with the runtime."""
    namespaces = sorted({re.split(r"::|\.", name)[0] for name in kernels})
    libraries = (module for each in namespaces for module in _KERNELS.get(each, ()))
    return (*libraries, *(module for each in backends for module in each.runtime_modules))


def _write_pte(manager: Any, folder: Path) -> PteFiles:
    data = write_files(manager, folder / PTE)
    inputs = (n for m in manager.methods for n in placeholders(manager.exported_program(m)))
    return PteFiles(folder / PTE, tuple(data), any(map(is_shared, inputs)))
