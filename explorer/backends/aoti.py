"""AOTInductor on the CPU, so that codegen can be watched without a GPU."""

from collections.abc import Mapping
from typing import Any

from torch._inductor import config

from explorer.backends import unknown
from explorer.backends.aoti_cpu import AotiCpuPartitioner
from explorer.backends.calls import Call, Given
from explorer.backends.inductor import InductorBackend
from explorer.backends.options import Option


def _check_inductor(options: dict[str, Any]) -> None:
    known = config.get_config_copy()
    for name, value in options.items():
        if name not in known:
            near = [each for each in known if each.partition(".")[0] == name.partition(".")[0]]
            raise unknown("Inductor option", name, near or ["the names in torch._inductor.config"])
        if not isinstance(value, bool | int | float | str | list | dict | None):
            raise ValueError(f"the Inductor option {name} must be plain data, not {value!r}")


def _check_table(table: Any) -> None:
    if not isinstance(table, Mapping) or not all(map(callable, (*table, *table.values()))):
        raise ValueError("option decomposition_table must map ATen ops to functions")


class Aoti(InductorBackend):
    options = (
        Option(
            "inductor_options",
            "dict",
            None,
            "Settings of torch._inductor.config",
            check=_check_inductor,
        ),
        Option("supported_fallback_kernels", "names", None, "By default, every C shim in libtorch"),
        Option("decomposition_table", "object", None, "ATen ops to functions", check=_check_table),
    )

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        arguments = {name: value for name, value in options.items() if value is not None}
        if "decomposition_table" in arguments:
            arguments["decomposition_table"] = Given(
                "decomposition_table", options["decomposition_table"]
            )
        return Call(AotiCpuPartitioner, (method,), arguments)


BACKEND = Aoti("aoti")
