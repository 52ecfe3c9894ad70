"""The `Backend` for CUDA."""

import dataclasses
import importlib.util
from collections.abc import Collection, Sequence
from typing import Any

from explorer.backends.base import Ability
from explorer.backends.calls import Call
from explorer.backends.inductor.base import InductorBackend
from explorer.backends.inductor.options import BLOCKLIST, INDUCTOR_OPTIONS, compile_specs
from explorer.backends.options import Option
from explorer.backends.runtime import StandIn
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks
from explorer.record.graph import Suggestion
from explorer.record.run import Failure

_SWITCH = ("ON", "OFF")
_DEFAULT_GPU = "H100"
_TRITON_OP = (
    "CudaBackend replaced the op with its own Triton kernel; the option triton_kernel_mode=OFF "
    "prevents that."
)
_NO_TRITON_OPS = Suggestion(
    by_hand="Add the compile spec `triton_kernel_mode=OFF`, or convert the model to bfloat16.",
    fix="option:triton_kernel_mode=OFF",
    advice="The fix leaves attention to Inductor. Converting the model to bfloat16 also works.",
)


class Cuda(InductorBackend):
    """ExecuTorch's CUDA backend. With no GPU it decomposes and tags, and previews the kernels."""

    title, colour, rank = "CUDA", "#56b4e9", 40
    backend_id, device, uses_gpu = "CudaBackend", "cuda", True
    partitioner_class = "executorch.backends.cuda.cuda_partitioner.CudaPartitioner"
    exact_options = ("triton_kernel_mode",)

    def options(self) -> Sequence[Option]:
        from explorer.backends.cuda import stand_in

        return (
            Option(
                "triton_kernel_mode",
                "choice",
                "ON",
                "Replace attention with a Triton op; needs bfloat16",
                _SWITCH,
            ),
            Option("emulate_precision_casts", "choice", "ON", "Round as eager mode does", _SWITCH),
            Option(
                "max_autotune", "choice", "ON", "Search for the fastest matmul kernels", _SWITCH
            ),
            Option("low_memory_mode", "choice", "OFF", "Use less memory while compiling", _SWITCH),
            Option(
                "autotune_at_compile_time",
                "choice",
                None,
                "Autotune kernels while compiling; by default, as Inductor sets it",
                _SWITCH,
            ),
            Option(
                "platform", "choice", "LINUX", "The system to compile for", ("LINUX", "WINDOWS")
            ),
            Option(
                "shim_library_path", "text", None, "For Windows, the folder of aoti_cuda_shims.lib"
            ),
            Option("target_device", "text", "cuda:0", "The GPU that the program runs on"),
            INDUCTOR_OPTIONS,
            BLOCKLIST,
            Option(
                "gpu",
                "choice",
                _DEFAULT_GPU,
                "The GPU to preview for when none is present",
                tuple(stand_in.GPUS),
            ),
        )

    def cannot_lower(self) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return (
                "ExecuTorch's CUDA backend imports Triton, which is not installed: `pip install "
                "triton`."
            )
        return None

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from executorch.backends.cuda.cuda_partitioner import CudaPartitioner

        specs = {name: value for name, value in options.items() if name != "gpu"}
        if platform := specs.get("platform"):
            specs["platform"] = platform.lower()
        return self.with_blocklist(Call(CudaPartitioner, (compile_specs(method, specs),)), options)

    def around_lowering(self, options: dict[str, Any]) -> Call | None:
        from executorch.backends.cuda.cuda_backend import CudaBackend

        return self.with_inductor_options(CudaBackend, options)

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        from explorer.backends.cuda import stand_in

        if self.previewed_device():
            stand_in.watch(hooks, work)
        super().watch_preprocess(hooks, work)

    def previewed_device(self) -> str | None:
        from explorer.backends.cuda import stand_in

        return stand_in.Gpu.installed

    def missing_device(self) -> str | None:
        import torch

        from explorer.backends.cuda.stand_in import NO_DEVICE

        return None if self.previewed_device() or torch.cuda.is_available() else NO_DEVICE

    def missing_compiler(self) -> str | None:
        return None if self.previewed_device() else super().missing_compiler()

    def stand_in(self, options: dict[str, Any]) -> StandIn | None:
        from explorer.backends.cuda.stand_in import Gpu

        return Gpu(options.get("gpu", _DEFAULT_GPU)) if self.missing_device() else None

    def explain_failure(self, failure: Failure) -> Failure:
        if "torch.ops.triton." not in failure.message:
            return super().explain_failure(failure)
        rest = failure.message.removeprefix(failure.headline)
        message = f"{failure.headline}. {_TRITON_OP}{rest}"
        return dataclasses.replace(failure, message=message, suggestion=_NO_TRITON_OPS)

    def ability(self, runtime_backends: Collection[str]) -> Ability:
        if problem := self.cannot_lower():
            return Ability(False, problem)
        if self.missing_device():
            return Ability(False, "no GPU: lowers as far as tag, and previews the Triton kernels")
        return super().ability(runtime_backends)
