"""One module for each backend. A module is imported only when its backend is used."""

import difflib
import importlib
from typing import TYPE_CHECKING, Any

from explorer.capture.noise import silenced

if TYPE_CHECKING:
    from explorer.backends.base import Backend

# The name of each backend (and of its module), with upstream's backend and partitioner classes.
KNOWN = {
    "xnnpack": ("XnnpackBackend", "XnnpackPartitioner"),
    "vulkan": ("VulkanBackend", "VulkanPartitioner"),
    "aoti": ("AotiCpuBackend", "AotiCpuPartitioner"),
    "cuda": ("CudaBackend", "CudaPartitioner"),
    "metal": ("MetalBackend", "MetalPartitioner"),
    "portable": ("", ""),
}


def unknown(what: str, given: object, choices: list[str]) -> ValueError:
    close = difflib.get_close_matches(str(given).lower(), choices, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    valid = f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
    return ValueError(f"unknown {what} {given!r}.{hint} {valid}")


def named(name: str) -> "Backend":
    if name not in KNOWN:
        raise unknown("backend", name, list(KNOWN))
    with silenced():
        backend: Backend = importlib.import_module(f"{__name__}.{name}").BACKEND
    return backend


def for_partitioner(partitioner: Any) -> "Backend":
    ancestors = {kind.__name__ for kind in type(partitioner).__mro__}
    if name := next((name for name, (_, kind) in KNOWN.items() if kind in ancestors), None):
        return named(name)
    from explorer.backends.base import Backend

    if "AotiPartitioner" in ancestors:
        return for_backend_class(partitioner.delegation_spec.backend_id)
    return Backend(type(partitioner).__name__)


def for_backend_class(name: str) -> "Backend":
    if known := next((known for known, (kind, _) in KNOWN.items() if kind == name), None):
        return named(known)
    from explorer.backends import generic

    return generic.backend_for(name)
