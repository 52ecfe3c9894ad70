"""An ExecuTorch backend that compiles with AOTInductor for the CPU.

ExecuTorch has no runtime for it. The explorer runs its library under libtorch's own runner.
The code from `run.script()` imports this module by name, so it must stay where it is.
"""

import contextlib
import contextvars
import functools
import json
import re
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from executorch.backends.aoti.aoti_backend import AotiBackend
from executorch.backends.aoti.aoti_partitioner import AotiPartitioner
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

_PACKAGING = {
    "aot_inductor.package": True,
    "aot_inductor.package_constants_in_so": False,
    "aot_inductor.package_constants_on_disk_format": "binary_blob",
}
# Upstream asks for most settings without passing the compile specs.
_settings: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("settings")
# Functions cannot go in a compile spec, so the spec names the partitioner that holds them.
_holders: "weakref.WeakValueDictionary[str, AotiCpuPartitioner]" = weakref.WeakValueDictionary()


class _Kernels(dict[str, None]):
    """The supported fallback kernels, which Inductor looks up by C++ name or by shim name."""

    def __contains__(self, name: object) -> bool:
        has_shim = isinstance(name, str) and name.startswith(("at::", "mkldnn::", "torch::"))
        shim = CppWrapperCpu.get_c_shim_func_name(str(name), "cpu") if has_shim else name
        return super().__contains__(name) or super().__contains__(shim)


@functools.cache
def _libtorch_shims() -> tuple[str, ...]:
    # A wheel has its headers inside the package, and conda's torch has them in the environment.
    roots = (Path(torch.__file__).parent, Path(sys.base_prefix))
    folders = [root / "include/torch/csrc/inductor/aoti_torch" for root in roots]
    folder = next(filter(Path.is_dir, folders), folders[0])
    headers = ("generated/c_shim_cpu.h", "c/shim_cpu.h", "c/shim.h")
    names = (
        re.findall(r"\baoti_torch_(?:cpu_|_)\w+(?=\()", (folder / h).read_text()) for h in headers
    )
    return tuple(name for found in names for name in found)


def _read(specs: list[CompileSpec]) -> dict[str, Any]:
    return next((json.loads(spec.value) for spec in specs if spec.key == "settings"), {})


def _holder() -> "AotiCpuPartitioner | None":
    return _holders.get(_settings.get({}).get("holder", ""))


class AotiCpuBackend(AotiBackend, BackendDetails):
    """Compiles a partition for the CPU, with the settings of its `AotiCpuPartitioner`."""

    @classmethod
    def get_device_name(cls) -> str:
        """The torch device that the program is compiled for."""
        return "cpu"

    @classmethod
    def get_supported_fallback_kernels(cls) -> dict[str, Any]:
        """The kernels that generated code may call: by default, every C shim in libtorch."""
        names = _settings.get({}).get("kernels")
        return _Kernels.fromkeys(_libtorch_shims() if names is None else names)

    @classmethod
    def get_decomposition_table(cls) -> dict[Any, Any]:
        """The partitioner's `decomposition_table`."""
        return dict(holder.decomposition_table) if (holder := _holder()) else {}

    @classmethod
    def get_custom_passes(cls, compile_specs: list[CompileSpec]) -> list[Any]:
        """The partitioner's `custom_passes`."""
        return list(holder.custom_passes) if (holder := _holder()) else []

    @classmethod
    def get_extra_aoti_compile_context_manager(cls, compile_specs: Any = None) -> Any:
        """The context manager that the partitioner's `compile_context` makes."""
        make = holder.compile_context if (holder := _holder()) else None
        return make() if make else contextlib.nullcontext()

    @classmethod
    def save_data_externally(cls) -> bool:
        """Whether the weights go in a `.ptd` file."""
        return bool(_settings.get({}).get("external_weights"))

    @classmethod
    def get_aoti_compile_options(cls, compile_specs: list[CompileSpec]) -> dict[str, Any]:
        """The user's Inductor options, and the packaging that `AotiBackend` needs."""
        return {**_read(compile_specs).get("inductor", {}), **_PACKAGING}

    @classmethod
    def preprocess(cls, edge_program: Any, compile_specs: list[CompileSpec]) -> Any:
        """Compile one partition, with its settings visible to the methods above."""
        token = _settings.set(_read(compile_specs))
        try:
            return super().preprocess(edge_program, compile_specs)
        finally:
            _settings.reset(token)


class AotiCpuPartitioner(AotiPartitioner):
    """Delegates a method to `AotiCpuBackend`. The keywords are the `aoti` backend's options."""

    def __init__(
        self,
        method: str = "forward",
        *,
        inductor_options: Mapping[str, Any] | None = None,
        supported_fallback_kernels: Iterable[str] | None = None,
        decomposition_table: Mapping[Any, Callable[..., Any]] | None = None,
        custom_passes: Iterable[Callable[[Any], Any]] = (),
        compile_context: Callable[[], contextlib.AbstractContextManager[Any]] | None = None,
        external_weights: bool = False,
    ) -> None:
        self.custom_passes, self.compile_context = list(custom_passes), compile_context
        self.decomposition_table = dict(decomposition_table or {})
        settings: dict[str, Any] = {"inductor": dict(inductor_options or {})}
        if supported_fallback_kernels is not None:
            settings["kernels"] = list(supported_fallback_kernels)
        if external_weights:
            settings["external_weights"] = True
        if self.decomposition_table or self.custom_passes or compile_context:
            settings["holder"] = uuid.uuid4().hex
            _holders[settings["holder"]] = self
        specs = [
            AotiCpuBackend.generate_method_name_compile_spec(method),
            CompileSpec("settings", json.dumps(settings).encode()),
        ]
        super().__init__(AotiCpuBackend.__name__, specs)
