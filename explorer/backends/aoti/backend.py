"""The `Backend` for this project's own `AotiCpuBackend`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from explorer.backends.base import Ability
from explorer.backends.calls import Call, UserObject
from explorer.backends.inductor.base import InductorBackend
from explorer.backends.inductor.options import BLOCKLIST, INDUCTOR_OPTIONS
from explorer.backends.options import Option
from explorer.backends.runtime import OwnRuntime
from explorer.errors import WrongValue


def _check_table(table: Any) -> None:
    if not isinstance(table, Mapping) or not all(map(callable, (*table, *table.values()))):
        raise WrongValue("option decomposition_table must map ATen ops to functions")


def _check_passes(passes: Any) -> None:
    if not isinstance(passes, list | tuple) or not all(map(callable, passes)):
        raise WrongValue("option custom_passes must be a list of passes or functions")
    if classes := [each.__name__ for each in passes if isinstance(each, type)]:
        raise WrongValue(f"option custom_passes takes instances: write {classes[0]}()")


def _check_context(function: Any) -> None:
    if not callable(function):
        raise WrongValue("option compile_context must be a function that returns a context manager")


class Aoti(InductorBackend):
    """AOTInductor on the CPU, so that code generation can be watched without a GPU."""

    title, colour, rank = "AOTInductor", "#009e73", 30
    backend_id = "AotiCpuBackend"
    partitioner_class = "explorer.backends.aoti_cpu.AotiCpuPartitioner"

    def options(self) -> Sequence[Option]:
        return (
            INDUCTOR_OPTIONS,
            BLOCKLIST,
            Option(
                "supported_fallback_kernels",
                "names",
                None,
                "The kernels that generated code may call; by default, every C shim in libtorch",
            ),
            Option(
                "decomposition_table",
                "object",
                None,
                "A dict from ATen ops to the functions that decompose them",
                check=_check_table,
            ),
            Option(
                "custom_passes",
                "object",
                None,
                "Callables that change the graph in place, before Inductor",
                check=_check_passes,
            ),
            Option(
                "compile_context",
                "object",
                None,
                "A function that returns a context manager to compile in",
                check=_check_context,
            ),
            Option("external_weights", "bool", False, "Put the weights in a .ptd file"),
        )

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.aoti_cpu import AotiCpuPartitioner

        arguments = {name: value for name, value in options.items() if value is not None}
        arguments.pop(BLOCKLIST.name, None)
        for option in self.options():
            if option.kind == "object" and option.name in arguments:
                arguments[option.name] = UserObject(option.name, arguments[option.name])
        return self.with_blocklist(Call(AotiCpuPartitioner, (method,), arguments), options)

    def runtime(self) -> OwnRuntime:
        from explorer.backends.aoti.runtime import LibtorchRuntime

        return LibtorchRuntime(self.backend_id)

    def run_without_explorer(self, options: dict[str, Any]) -> Call:
        from explorer.backends.aoti.runtime import with_aoti

        return Call(with_aoti, (options.get(INDUCTOR_OPTIONS.name) or {},), pasted=True)

    def ability(self, runtime_backends: Collection[str]) -> Ability:
        problem = self.missing_compiler()
        return Ability(not problem, problem or "generates C++, builds and runs")
