"""Pickles what a child process is sent, torch's and ExecuTorch's op objects included."""

import io
import pkgutil
import sys
from typing import Any

import cloudpickle

# Where each class of op is looked up. The keys are names, so that nothing here imports torch.
_OP_ROOTS = {"OpOverload": "torch:ops", "EdgeOpOverload": "executorch.exir.dialects._ops:ops.edge"}

# torch cannot unpickle tensors of these dtypes, so each travels as another of its width.
_NO_STORAGE_CLASS = {
    "uint16": "int16", "uint32": "int32", "uint64": "int64",
    "float8_e4m3fn": "int8", "float8_e4m3fnuz": "int8",
    "float8_e5m2": "int8", "float8_e5m2fnuz": "int8",
}  # fmt: skip


class Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that also handles op objects, and dtypes with no storage class."""

    def reducer_override(self, value: Any) -> Any:
        """Pickle an op by its name, and a tensor with no storage class as a view of another."""
        if root := _OP_ROOTS.get(type(value).__name__):
            schema = value._schema
            names = (*schema.name.split("::"), schema.overload_name or "default")
            return pkgutil.resolve_name, (".".join((root, *names)),)
        if type(value).__name__ == "Tensor" and (name := str(value.dtype)[6:]) in _NO_STORAGE_CLASS:
            torch = sys.modules["torch"]
            return _viewed, (value.detach().view(getattr(torch, _NO_STORAGE_CLASS[name])), name)
        return super().reducer_override(value)


def _viewed(tensor: Any, dtype: str) -> Any:
    return tensor.view(getattr(sys.modules["torch"], dtype))


def dumps(value: Any) -> bytes:
    """Pickle a value with `Pickler`. Plain `pickle.loads` reads the result."""
    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()
