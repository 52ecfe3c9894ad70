"""CUDA. With no GPU it tags and decomposes for real, and `measure.preview` writes the kernels."""

import importlib.util
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec

from explorer.backends import cuda_stand_in
from explorer.backends.calls import Call
from explorer.backends.inductor import InductorBackend, stop_without_device
from explorer.backends.options import Option
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks

NO_DEVICE = "This machine has no CUDA device."
_TRITON_OP = (
    "CudaBackend replaced the op with its own Triton kernel; the option triton_kernel_mode=OFF "
    "prevents that."
)
_SWITCH = ("ON", "OFF")


class Cuda(InductorBackend):
    options = (
        Option(
            "triton_kernel_mode",
            "choice",
            "ON",
            "Replace attention with a Triton op; needs bfloat16",
            _SWITCH,
        ),
        Option("emulate_precision_casts", "choice", "ON", "Round as eager mode does", _SWITCH),
        Option("max_autotune", "choice", "ON", "Search for the fastest matmul kernels", _SWITCH),
        Option("low_memory_mode", "choice", "OFF", "Use less memory while compiling", _SWITCH),
        Option(
            "gpu",
            "choice",
            "H100",
            "The GPU to preview for when none is present",
            tuple(cuda_stand_in.GPUS),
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

        specs = {"method_name": method, **{k: v for k, v in options.items() if k != "gpu"}}
        return Call(
            CudaPartitioner, ([Call(CompileSpec, (k, v.encode())) for k, v in specs.items()],)
        )

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        work.lowering.hints["torch.ops.triton."] = _TRITON_OP
        if cuda_stand_in.installed():
            cuda_stand_in.watch(hooks, work)
        elif work.lowering.driven and not torch.cuda.is_available():
            stop_without_device(hooks, work, NO_DEVICE)
            return
        super().watch_preprocess(hooks, work)

    def cannot_generate(self) -> str | None:
        return None if cuda_stand_in.installed() else super().cannot_generate()


BACKEND = Cuda("cuda")
