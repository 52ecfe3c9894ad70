"""Pickles what a child process is sent, torch's and ExecuTorch's op objects included."""

import io
import pkgutil
from typing import Any

import cloudpickle

# By class name, so that nothing here imports torch.
_OP_ROOTS = {"OpOverload": "torch:ops", "EdgeOpOverload": "executorch.exir.dialects._ops:ops.edge"}


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if root := _OP_ROOTS.get(type(value).__name__):
            schema = value._schema
            names = (*schema.name.split("::"), schema.overload_name or "default")
            return pkgutil.resolve_name, (".".join((root, *names)),)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()
