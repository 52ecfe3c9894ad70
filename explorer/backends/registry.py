"""Finds backends through their entry points, without importing torch or ExecuTorch."""

import functools
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from explorer.backends import generic
from explorer.backends.base import Backend
from explorer.errors import WrongValue, matching

GROUP = "executorch_explorer.backends"


def _entry_points() -> list[EntryPoint]:
    """With our own in any case, since a clone's metadata may be absent or older than its code."""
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
    return _load()[0]


def broken() -> dict[str, str]:
    return _load()[1]


def named(name: str) -> Backend:
    """In any letter case."""
    name = matching("backend", name, [*installed(), *broken()])
    if name in broken():
        raise WrongValue(f"backend {name!r} cannot be used: {broken()[name]}")
    return installed()[name]


def for_partitioner(partitioner: Any) -> Backend:
    ancestors = {f"{kind.__module__}.{kind.__qualname__}" for kind in type(partitioner).__mro__}
    for backend in installed().values():
        if backend.partitioner_class in ancestors:
            return backend
    if backend_id := generic.aoti_backend_id(partitioner):
        return for_backend_class(backend_id)
    return Backend(type(partitioner).__name__)


def for_backend_class(name: str) -> Backend:
    """The backend whose `BackendDetails` subclass has this name."""
    for backend in installed().values():
        if backend.backend_id == name:
            return backend
    return generic.backend_for(name)
