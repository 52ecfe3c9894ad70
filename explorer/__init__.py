"""Step through a PyTorch model's compilation for ExecuTorch.

Names are imported on first use, so that opening a saved run loads neither torch nor ExecuTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from explorer.util.interrupts import imports_uninterrupted

if TYPE_CHECKING:
    from explorer import panels, plots, samples
    from explorer.api.comparing import Comparison, compare
    from explorer.api.eager import EagerCache, eager_cache
    from explorer.api.exploring import explore
    from explorer.api.optimizing import Optimization, optimize
    from explorer.api.reducing import Reduced, reduce
    from explorer.api.run import Run, load
    from explorer.api.sweeping import Sweep, sweep
    from explorer.api.watching import watch
    from explorer.arguments import Step
    from explorer.panels.live import Explorer
    from explorer.record.etrun import RunFileError

__all__ = [
    "Comparison", "EagerCache", "Explorer", "Optimization", "Reduced", "Run", "RunFileError",
    "Step", "Sweep", "compare", "eager_cache", "explore", "load", "optimize", "panels", "plots",
    "reduce", "samples", "sweep", "watch",
]  # fmt: skip

# The module that defines each name. A name that is not here is a subpackage.
_HOMES = {
    "api.comparing": ("Comparison", "compare"),
    "api.eager": ("EagerCache", "eager_cache"),
    "api.exploring": ("explore",),
    "panels.live": ("Explorer",),
    "api.optimizing": ("Optimization", "optimize"),
    "api.reducing": ("Reduced", "reduce"),
    "api.run": ("Run", "load"),
    "api.sweeping": ("Sweep", "sweep"),
    "api.watching": ("watch",),
    "arguments": ("Step",),
    "record.etrun": ("RunFileError",),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("executorch-explorer")
    if name not in __all__:
        raise AttributeError(f"module 'explorer' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), None)
    with imports_uninterrupted():
        module = importlib.import_module(f"explorer.{home or name}")
    return getattr(module, name) if home else module


def __dir__() -> list[str]:
    return __all__
