"""Runs a `.pte` in ExecuTorch's own runtime. Imported in the child, so it stays light."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


def runtime() -> Any:
    """The extension itself. On 1.5 its Python wrapper imports the whole compiler, in 4 s."""
    return importlib.import_module("executorch.extension.pybindings._C")


def runtime_backends() -> set[str]:
    """The ids of the backends that this runtime can run."""
    return set(filter(runtime()._is_available, runtime()._get_registered_backend_names()))


def runtime_kernels() -> set[str]:
    return set(runtime()._get_operator_names())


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
