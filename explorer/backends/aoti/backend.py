"""AOTInductor on the CPU, so that codegen can be watched without a GPU."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from explorer.backends.base import Ability
from explorer.backends.calls import Call, UserObject
from explorer.backends.inductor.base import InductorBackend
from explorer.backends.options import Option
from explorer.backends.runtime import OwnRuntime
from explorer.errors import WrongValue, unknown


def _check_inductor(options: dict[str, Any]) -> None:
    from torch._inductor import config

    known = config.get_config_copy()
    for name, value in options.items():
        if name not in known:
            near = [each for each in known if each.partition(".")[0] == name.partition(".")[0]]
            raise unknown("Inductor option", name, near or ["the names in torch._inductor.config"])
        if not isinstance(value, bool | int | float | str | list | dict | None):
            raise WrongValue(f"the Inductor option {name} must be plain data, not {value!r}")


def _check_table(table: Any) -> None:
    if not isinstance(table, Mapping) or not all(map(callable, (*table, *table.values()))):
        raise WrongValue("option decomposition_table must map ATen ops to functions")


class Aoti(InductorBackend):
    title, colour, rank = "AOTInductor", "#009e73", 30
    backend_id = "AotiCpuBackend"
    partitioner_class = "explorer.backends.aoti_cpu.AotiCpuPartitioner"

    def options(self) -> Sequence[Option]:
        return (
            Option(
                "inductor_options",
                "dict",
                None,
                "Settings of torch._inductor.config",
                check=_check_inductor,
            ),
            Option(
                "supported_fallback_kernels", "names", None, "By default, every C shim in libtorch"
            ),
            Option(
                "decomposition_table", "object", None, "ATen ops to functions", check=_check_table
            ),
        )

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.aoti_cpu import AotiCpuPartitioner

        arguments = {name: value for name, value in options.items() if value is not None}
        if (table := arguments.get("decomposition_table")) is not None:
            arguments["decomposition_table"] = UserObject("decomposition_table", table)
        return Call(AotiCpuPartitioner, (method,), arguments)

    def runtime(self) -> OwnRuntime:
        from explorer.backends.aoti.runtime import LibtorchRuntime

        return LibtorchRuntime(self.backend_id)

    def ability(self, runtime_backends: Collection[str]) -> Ability:
        problem = self.missing_compiler()
        return Ability(not problem, problem or "generates C++, builds and runs")
