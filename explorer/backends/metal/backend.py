"""Metal. Without a Mac it tags and decomposes, and lists the fallbacks that it supports."""

from collections.abc import Collection
from typing import Any

from explorer.backends.base import Ability
from explorer.backends.calls import Call
from explorer.backends.inductor.base import InductorBackend

_NO_DEVICE = (
    "Metal code is generated only on a Mac with Apple silicon: this torch has no MPS device."
)


class Metal(InductorBackend):
    title, colour, rank = "Metal", "#d55e00", 50
    backend_id = "MetalBackend"
    partitioner_class = "executorch.backends.apple.metal.metal_partitioner.MetalPartitioner"

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from executorch.backends.apple.metal.metal_partitioner import MetalPartitioner
        from executorch.exir.backend.compile_spec_schema import CompileSpec

        return Call(MetalPartitioner, ([Call(CompileSpec, ("method_name", method.encode()))],))

    def missing_device(self) -> str | None:
        import torch

        return None if torch.backends.mps.is_available() else _NO_DEVICE

    def ability(self, runtime_backends: Collection[str]) -> Ability:
        if self.missing_device():
            return Ability(False, "tags; generating code needs a Mac with Apple silicon")
        return super().ability(runtime_backends)
