"""A backend that has no package: it gets every generic panel."""

from typing import Any

from explorer.backends.base import Backend
from explorer.backends.inductor.base import InductorBackend


def _derives_from(kind: type, base_name: str) -> bool:
    """By name, since importing upstream's AOTI classes is slow."""
    return any(base.__name__ == base_name for base in kind.__mro__)


def aoti_backend_id(partitioner: Any) -> str | None:
    """The backend that an `AotiPartitioner` delegates to."""
    if _derives_from(type(partitioner), "AotiPartitioner"):
        return str(partitioner.delegation_spec.backend_id)
    return None


def backend_for(class_name: str) -> Backend:
    from executorch.exir.backend.backend_details import BackendDetails

    name = class_name.removesuffix("Backend").lower() or class_name
    classes = (each for each in BackendDetails.__subclasses__() if each.__name__ == class_name)
    if any(_derives_from(each, "AotiBackend") for each in classes):
        return InductorBackend(name)
    return Backend(name)
