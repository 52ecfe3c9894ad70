"""Finds backends through their entry points, without importing torch or ExecuTorch."""

import functools
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from explorer.backends.base import Backend
from explorer.backends.inductor.base import InductorBackend
from explorer.capture.adapter import backend_class_named
from explorer.errors import WrongValue, matching

GROUP = "executorch_explorer.backends"
# ExecuTorch's partitioners that have no name here, by the names that users try.
_BY_OBJECT = {
    "qnn": "qualcomm.partition.qnn_partitioner.QnnPartitioner",
    "qualcomm": "qualcomm.partition.qnn_partitioner.QnnPartitioner",
    "openvino": "openvino.partitioner.OpenvinoPartitioner",
    "vgf": "arm.vgf.VgfPartitioner",
    "mediatek": "mediatek.partitioner.NeuropilotPartitioner",
    "nxp": "nxp.neutron_partitioner.NeutronPartitioner",
    "samsung": "samsung.partition.enn_partitioner.EnnPartitioner",
}


class _Unknown(Backend):
    """A backend that has no package of ours or of anyone's. It gets every generic panel."""

    # The runtime's slow Python wrapper finds the libraries of some backends, such as OpenVINO.
    runtime_modules = ("executorch.extension.pybindings.portable_lib",)


def _entry_points() -> list[EntryPoint]:
    """The declared entry points, and the built-in ones, since a clone's metadata may lack them."""
    folders = (path.parent.name for path in Path(__file__).parent.glob("*/backend.py"))
    own = [
        EntryPoint(
            name.replace("_", "-"),
            f"{__package__}.{name}.backend:{name.title().replace('_', '')}",
            GROUP,
        )
        for name in folders
    ]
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
    try:
        name = matching("backend", name, [*installed(), *broken()])
    except WrongValue as error:
        raise WrongValue(f"{error} {_how_to_pass_an_object(str(name))}") from None
    if why := broken().get(name) or installed()[name].lacks_packages():
        raise WrongValue(f"backend {name!r} cannot be used: {why}")
    return installed()[name]


def _how_to_pass_an_object(name: str) -> str:
    module, _, kind = _BY_OBJECT.get(name.strip().lower(), "YourPartitioner").rpartition(".")
    source = f", after `from executorch.backends.{module} import {kind}`" if module else ""
    return (
        f"For another backend, pass its partitioner as an object: `explore(model, args, "
        f"backend={kind}(...))`{source}. On the command line, give the script that lowers with it."
    )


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
    return _Unknown(name)


def _derives_from(kind: type, base_name: str) -> bool:
    """Compare by name, since importing upstream's AOTI classes is slow."""
    return any(base.__name__ == base_name for base in kind.__mro__)
