"""What all backends built on `AotiBackend` share."""

from typing import Any

from executorch.backends.aoti.aoti_backend import AotiBackend
from executorch.exir import EdgeCompileConfig
from torch._inductor import cpp_builder, exc

from explorer.backends.base import Backend
from explorer.backends.calls import Call
from explorer.capture import aoti
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks, Stop
from explorer.record.codegen import Codegen


def no_compiler() -> str | None:
    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return (
            "AOTInductor needs a C++ compiler, and none was found. Install one (`apt install g++`, "
            "or `xcode-select --install` on a Mac), or name yours in the CXX variable."
        )
    return None


class InductorBackend(Backend):
    def compile_config(self) -> Call:
        return Call(EdgeCompileConfig, (), {"_check_ir_validity": False, "_skip_dim_order": True})

    def preprocess_owner(self, backend_class: Any) -> Any:
        return AotiBackend

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        aoti.watch(hooks, work, self.cannot_generate)

    def cannot_generate(self) -> str | None:
        return no_compiler()


def stop_without_device(hooks: Hooks, work: Preprocessing, reason: str) -> None:
    """End the lowering where the program would be moved to a device that is not there."""

    def stop(*_: Any) -> None:
        lowering, backend = work.lowering, work.backend_class
        fallbacks = aoti.supported_fallbacks(backend)
        lowering.record.codegen += tuple(
            Codegen(partition, backend.get_device_name(), fallbacks)
            for partition in work.partitions
        )
        lowering.end("preprocess", "its first step moves the program to the device", "unavailable")
        lowering.end("codegen", reason, "unavailable")
        raise Stop

    hooks.wrap(AotiBackend, "preprocess", stop)
