"""Plain ExecuTorch code, which is shown to the user to paste."""

from typing import Any
from unittest import mock


def inductor_options_for(backend: Any, options: dict[str, Any]) -> Any:
    """A `with` block in which the backend passes these options to Inductor, over its own."""
    own = backend.get_aoti_compile_options

    def both(cls: type, compile_specs: list[Any]) -> dict[str, Any]:
        return {**own(compile_specs), **options}

    return mock.patch.object(backend, "get_aoti_compile_options", classmethod(both))
