"""The base of every backend built on `AotiBackend`."""

from explorer.backends.base import Backend
from explorer.backends.calls import Call
from explorer.backends.inductor import targets
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks


class InductorBackend(Backend):
    hook_targets = targets.ALL
    runs_alone = True

    def compile_config(self) -> Call:
        from executorch.exir import EdgeCompileConfig

        return Call(EdgeCompileConfig, (), {"_check_ir_validity": False, "_skip_dim_order": True})

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        from explorer.backends.inductor import steering

        steering.install(hooks, work, self)

    def missing_device(self) -> str | None:
        """Why a program cannot be moved to this backend's device here."""
        return None

    def missing_compiler(self) -> str | None:
        """Why code cannot be generated here."""
        from torch._inductor import cpp_builder, exc

        try:
            cpp_builder.get_cpp_compiler()
        except (exc.InvalidCxxCompiler, RuntimeError):
            return (
                "AOTInductor needs a C++ compiler, and none was found. Install one (`apt install "
                "g++`, or `xcode-select --install` on a Mac), or name yours in the CXX variable."
            )
        return None

    def previewed_device(self) -> str | None:
        """The device that code is being written for, if a stand-in has taken its place."""
        return None
