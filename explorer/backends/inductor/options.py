"""The options that every backend built on `AotiBackend` has, and how they reach it."""

from typing import Any

from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.errors import WrongValue, unknown


def check_inductor_options(options: dict[str, Any]) -> None:
    """Raise for a name that `torch._inductor.config` lacks, or a value that is not plain data."""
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
BLOCKLIST = Option("operator_blocklist", "ops", None, "Ops not to delegate")


def compile_specs(method: str, options: dict[str, Any]) -> list[Call]:
    """A `CompileSpec` for the method's name, and one for each of the backend's own options."""
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    return [
        Call(CompileSpec, (name, value.encode()))
        for name, value in {"method_name": method, **options}.items()
        if value is not None and name not in (INDUCTOR_OPTIONS.name, BLOCKLIST.name)
    ]


# `run.script()` holds this word for word.
def inductor_options_for(backend: Any, options: dict[str, Any]) -> Any:
    """A `with` block in which the backend passes these options to Inductor, over its own.

    The backend's own options override `torch._inductor.config`, and ExecuTorch finds the class by
    its name, so neither a setting nor a subclass can do this.
    """
    from unittest import mock

    own = backend.get_aoti_compile_options

    def both(cls: type, specs: list[Any]) -> dict[str, Any]:
        return {**own(specs), **options}

    return mock.patch.object(backend, "get_aoti_compile_options", classmethod(both))
