"""What a backend's module provides, beyond what capture asks of it."""

from collections.abc import Mapping
from typing import Any

from explorer.backends import unknown
from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.capture.adapter import Adapter


class Backend(Adapter):
    options: tuple[Option, ...] = ()
    # The options that decide which ops are delegated.
    tagging_options: tuple[str, ...] = ()

    def checked(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"options for {self.name} must be a dict, not {type(given).__name__}")
        known = {option.name: option for option in self.options}
        for name in given or {}:
            if name not in known:
                raise unknown(f"{self.name} option", name, list(known))
        return {name: known[name].checked(value) for name, value in (given or {}).items()}

    def partitioner(self, options: dict[str, Any], method: str) -> Call | None:
        """How to make this backend's partitioner. None runs every op on portable kernels."""
        return None

    def compile_config(self) -> Call | None:
        """The edge config that the backend needs, used when the caller gives none."""
        return None

    def keep_on_cpu(self, partitioner: Any, op: str) -> Call | None:
        """`partitioner` changed to leave this op alone, if the backend has a way."""
        return None

    def cannot_lower(self) -> str | None:
        """Why this machine cannot even tag for the backend."""
        return None
