"""A backend that has no package: it gets every generic panel."""

from typing import Any

from explorer.backends.base import Backend, EventLabel
from explorer.backends.inductor.base import InductorBackend
from explorer.capture.adapter import backend_class_named


class _Unknown(Backend):
    # The runtime's slow Python wrapper finds the libraries of some backends, such as OpenVINO.
    runtime_modules = ("executorch.extension.pybindings.portable_lib",)


class _CoreMl(_Unknown):
    def read_label(self, label: str) -> EventLabel:
        """Core ML times only the whole model, and divides that by its cost model."""
        return EventLabel(label, "estimate", ticks_a_second=1e9)


def _derives_from(kind: type, base_name: str) -> bool:
    """By name, since importing upstream's AOTI classes is slow."""
    return any(base.__name__ == base_name for base in kind.__mro__)


def aoti_backend_id(partitioner: Any) -> str | None:
    """The backend that an `AotiPartitioner` delegates to."""
    if _derives_from(type(partitioner), "AotiPartitioner"):
        return str(partitioner.delegation_spec.backend_id)
    return None


def backend_for(class_name: str) -> Backend:
    name = class_name.removesuffix("Backend").lower() or class_name
    if (found := backend_class_named(class_name)) and _derives_from(found, "AotiBackend"):
        return InductorBackend(name)
    return _CoreMl(name) if class_name == "CoreMLBackend" else _Unknown(name)
