"""A backend that has no module here: it gets every generic panel."""

from executorch.exir.backend.backend_details import BackendDetails

from explorer.backends.base import Backend


def backend_for(class_name: str) -> Backend:
    name = class_name.removesuffix("Backend").lower() or class_name
    classes = (each for each in BackendDetails.__subclasses__() if each.__name__ == class_name)
    if any(base.__name__ == "AotiBackend" for each in classes for base in each.__mro__):
        from explorer.backends.inductor import InductorBackend

        return InductorBackend(name)
    return Backend(name)
