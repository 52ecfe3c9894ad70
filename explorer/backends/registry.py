"""Finds backends through their entry points, without importing torch or ExecuTorch."""

import functools
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from explorer.backends.base import Backend, EventLabel
from explorer.backends.inductor.base import InductorBackend
from explorer.capture.adapter import backend_class_named
from explorer.errors import WrongValue, matching

GROUP = "executorch_explorer.backends"


class _Unknown(Backend):
    """A backend that has no package of ours or of anyone's. It gets every generic panel."""

    # The runtime's slow Python wrapper finds the libraries of some backends, such as OpenVINO.
    runtime_modules = ("executorch.extension.pybindings.portable_lib",)


class _CoreMl(_Unknown):
    def read_label(self, label: str) -> EventLabel:
        """Core ML times only the whole model, and divides that by its cost model."""
        return EventLabel(label, "estimate", ticks_a_second=1e9)


def _entry_points() -> list[EntryPoint]:
    """The declared entry points, and the built-in ones, since a clone's metadata may lack them."""
    names = (path.parent.name for path in Path(__file__).parent.glob("*/backend.py"))
    own = [EntryPoint(n, f"{__package__}.{n}.backend:{n.title()}", GROUP) for n in names]
    return list({entry.name: entry for entry in (*own, *entry_points(group=GROUP))}.values())


@functools.cache
def _load() -> tuple[dict[str, Backend], dict[str, str]]:
    """The backends by name, and why each other entry point did not load."""
    backends, problems = {}, {}
    for entry in _entry_points():
        try:
            backend = entry.load()(entry.name)
            if not isinstance(backend, Backend):
                raise TypeError(f"{entry.value} is not a subclass of explorer.backends.Backend")
            backends[entry.name] = backend
        except Exception as error:  # One broken package must not take the others with it.
            problems[entry.name] = f"its package does not load: {type(error).__name__}: {error}"
    in_order = sorted(backends.items(), key=lambda item: (item[1].rank, item[0]))
    return dict(in_order), problems


def installed() -> dict[str, Backend]:
    """The backends that load, by name, in order of `rank`."""
    return _load()[0]


def broken() -> dict[str, str]:
    """For each backend whose package does not load, the reason."""
    return _load()[1]


def schemes() -> tuple[str, ...]:
    """Every name that `quantize` may be with some installed backend."""
    return tuple(dict.fromkeys(name for each in installed().values() for name in each.schemes))


def named(name: str) -> Backend:
    """The backend with this name, in any letter case. Raises if it is unknown or broken."""
    name = matching("backend", name, [*installed(), *broken()])
    if name in broken():
        raise WrongValue(f"backend {name!r} cannot be used: {broken()[name]}")
    return installed()[name]


def for_partitioner(partitioner: Any) -> Backend:
    """The backend of a partitioner that the user made, or a generic one."""
    ancestors = {f"{kind.__module__}.{kind.__qualname__}" for kind in type(partitioner).__mro__}
    for backend in installed().values():
        if backend.partitioner_class in ancestors:
            return backend
    if _derives_from(type(partitioner), "AotiPartitioner"):
        return for_backend_class(str(partitioner.delegation_spec.backend_id))
    return Backend(type(partitioner).__name__)


def for_backend_class(name: str) -> Backend:
    """The backend whose `BackendDetails` subclass has this name, or a generic one."""
    for backend in installed().values():
        if backend.backend_id == name:
            return backend
    return _generic(name)


def runtime_environment(backends: Iterable[Backend]) -> dict[str, str]:
    """The variables that make these backends' runtimes log their drivers."""
    return {name: value for each in backends for name, value in each.runtime_environment.items()}


def _generic(class_name: str) -> Backend:
    name = class_name.removesuffix("Backend").lower() or class_name
    if (found := backend_class_named(class_name)) and _derives_from(found, "AotiBackend"):
        return InductorBackend(name)
    return _CoreMl(name) if class_name == "CoreMLBackend" else _Unknown(name)


def _derives_from(kind: type, base_name: str) -> bool:
    """Compare by name, since importing upstream's AOTI classes is slow."""
    return any(base.__name__ == base_name for base in kind.__mro__)
