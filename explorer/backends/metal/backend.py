"""The `Backend` for Metal."""

from collections.abc import Collection, Sequence
from typing import Any

from explorer.backends.base import Ability
from explorer.backends.calls import Call
from explorer.backends.inductor.base import InductorBackend
from explorer.backends.inductor.options import BLOCKLIST, INDUCTOR_OPTIONS, compile_specs
from explorer.backends.options import Option

_NO_DEVICE = (
    "Metal code is generated only on a Mac with Apple silicon: this torch has no MPS device."
)


class Metal(InductorBackend):
    """ExecuTorch's Metal backend. Without a Mac it decomposes, tags and lists its fallbacks."""

    title, colour, rank = "Metal", "#d55e00", 50
    backend_id, device, uses_gpu = "MetalBackend", "mps", True
    partitioner_class = "executorch.backends.apple.metal.metal_partitioner.MetalPartitioner"

    def options(self) -> Sequence[Option]:
        signing = Option(
            "codesign_identity", "text", None, "The identity to sign the library with; - for ad hoc"
        )
        return INDUCTOR_OPTIONS, BLOCKLIST, signing

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from executorch.backends.apple.metal.metal_partitioner import MetalPartitioner

        made = Call(MetalPartitioner, (compile_specs(method, options),))
        return self.with_blocklist(made, options)

    def around_lowering(self, options: dict[str, Any]) -> Call | None:
        from executorch.backends.apple.metal.metal_backend import MetalBackend

        return self.with_inductor_options(MetalBackend, options)

    def missing_device(self) -> str | None:
        import torch

        return None if torch.backends.mps.is_available() else _NO_DEVICE

    def ability(self, runtime_backends: Collection[str]) -> Ability:
        if self.missing_device():
            return Ability(
                False, "lowers as far as tag; generating code needs a Mac with Apple silicon"
            )
        return super().ability(runtime_backends)
