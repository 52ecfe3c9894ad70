"""Runs a `.pte` in ExecuTorch's own runtime. Imported in the child, so it stays light."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def runtime() -> Any:
    """The extension itself. On 1.5 its Python wrapper imports the whole compiler, in 4 s."""
    return importlib.import_module("executorch.extension.pybindings._C")


def runtime_backends() -> set[str]:
    """The ids of the backends that this runtime can run."""
    return set(filter(runtime()._is_available, runtime()._get_registered_backend_names()))


def runtime_kernels() -> set[str]:
    return set(runtime()._get_operator_names())


def as_the_binding_takes(value: Any) -> Any:
    """An input in a form that passes the Python binding, and reaches the program unchanged."""
    # A string is fixed at export, and the program has None in its place.
    if isinstance(value, str):
        return None
    if not isinstance(value, torch.Tensor) or value.is_contiguous():
        return value
    if value.dim() == 4 and value.is_contiguous(memory_format=torch.channels_last):
        return value
    # The binding knows those two layouts only. The runtime takes the bytes as they lie.
    dense = value.clone()
    return dense.as_strided((dense.numel(),), (1,)).view(dense.shape)


class PteRunner:
    def __init__(self, path: Path, data_path: str | None) -> None:
        self._path, self._data_path = path, data_path

    def load(self, method: str, *, traced: bool = False) -> Callable[[Any], Any]:
        # With no debug buffer the tracer records times and no tensors.
        self._program = runtime()._load_program(
            str(self._path), enable_etdump=traced, data_path=self._data_path
        )
        execute: Callable[[Any], Any] = self._program.load_method(method)
        return execute

    def trace(self, method: str, inputs: Any, calls: int) -> Path:
        """Returns the ETDump's path."""
        function = self.load(method, traced=True)
        for _ in range(calls):
            function(inputs)
        dump = self._path.with_name("run.etdump")
        self._program.write_etdump_result_to_file(str(dump), str(dump.with_name("debug.bin")))
        return dump
