"""Metal. Without a Mac it tags and decomposes, and lists the fallbacks that it supports."""

from typing import Any

import torch
from executorch.backends.apple.metal.metal_partitioner import MetalPartitioner
from executorch.exir.backend.compile_spec_schema import CompileSpec

from explorer.backends.calls import Call
from explorer.backends.inductor import InductorBackend, stop_without_device
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks

_NO_DEVICE = (
    "Metal code is generated only on a Mac with Apple silicon: this torch has no MPS device."
)


class Metal(InductorBackend):
    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        return Call(MetalPartitioner, ([Call(CompileSpec, ("method_name", method.encode()))],))

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        if work.lowering.driven and not torch.backends.mps.is_available():
            stop_without_device(hooks, work, _NO_DEVICE)
        else:
            super().watch_preprocess(hooks, work)


BACKEND = Metal("metal")
