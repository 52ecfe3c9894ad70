"""The options that every backend built on `AotiBackend` has."""

from typing import Any

from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.errors import WrongValue, unknown


def check_inductor_options(options: dict[str, Any]) -> None:
    from torch._inductor import config

    known = config.get_config_copy()
    for name, value in options.items():
        if name not in known:
            near = [each for each in known if each.partition(".")[0] == name.partition(".")[0]]
            raise unknown("Inductor option", name, near or ["the names in torch._inductor.config"])
        if not isinstance(value, bool | int | float | str | list | dict | None):
            raise WrongValue(f"the Inductor option {name} must be plain data, not {value!r}")


INDUCTOR_OPTIONS = Option(
    "inductor_options",
    "dict",
    None,
    "Settings of torch._inductor.config",
    check=check_inductor_options,
)
BLOCKLIST = Option("operator_blocklist", "ops", None, "Ops to leave to ExecuTorch's own kernels")


def compile_specs(method: str, options: dict[str, Any]) -> list[Call]:
    """A spec for the method's name, and one for each option but those above."""
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    return [
        Call(CompileSpec, (name, value.encode()))
        for name, value in {"method_name": method, **options}.items()
        if value is not None and name not in (INDUCTOR_OPTIONS.name, BLOCKLIST.name)
    ]
