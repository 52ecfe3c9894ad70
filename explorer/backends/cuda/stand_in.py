"""Makes torch report a GPU that is absent, far enough for Inductor to write Triton source.

Torch caches what it learns about a device, so this cannot be undone: it is for a child process.
"""

import dataclasses
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch._dynamo import device_interface
from torch._guards import detect_fake_mode
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree
from torch.utils import _triton

from explorer.backends.inductor import targets
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks, UpstreamCall

NO_DEVICE = "This machine has no CUDA device."
# From NVIDIA's data sheets: compute capability, SMs, threads for each SM, shared kB for each
# block, L2 in MB, memory in GB.
GPUS = {
    "H100": ((9, 0), 132, 2048, 227, 50, 80),
    "A100": ((8, 0), 108, 2048, 163, 40, 80),
    "RTX4090": ((8, 9), 128, 1536, 99, 72, 24),
}
# The Inductor options that a preview overrides, since their usual values run code on the device.
_CHANGED_OPTIONS = {
    "deterministic": True,
    "triton.autotune_at_compile_time": False,
    "always_keep_tensor_constants": True,
    "joint_graph_constant_folding": False,
    "shape_padding": False,
}


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A stand-in for one of `GPUS`. `installed` names the one that this process reports."""

    name: str
    installed: ClassVar[str | None] = None

    @property
    def activity(self) -> str:
        """The progress text to show during the preview."""
        return f"previewing Triton kernels for an {self.name}"

    @property
    def limit(self) -> str:
        """Why the stages after `codegen` are unavailable."""
        return f"{NO_DEVICE} A preview is not compiled."

    def install(self) -> None:
        """Make torch report this GPU for the rest of the process."""
        _answer_as(self.name)
        Gpu.installed = self.name


def _answer_as(name: str) -> None:
    (major, minor), sms, threads, shared_kb, l2_mb, memory_gb = GPUS[name]
    properties = SimpleNamespace(
        name=f"NVIDIA {name}", major=major, minor=minor, multi_processor_count=sms,
        max_threads_per_multi_processor=threads, max_threads_per_block=1024, warp_size=32,
        regs_per_multiprocessor=65536, shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=shared_kb * 1024,
        shared_memory_per_multiprocessor=(shared_kb + 1) * 1024, L2_cache_size=l2_mb * 2**20,
        total_memory=memory_gb * 2**30, gcnArchName="",
    )  # fmt: skip
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "current_device": 0,
        "is_bf16_supported": True,
    }
    for function, answer in answers.items():
        for owner in (torch.cuda, device_interface.CudaInterface):
            setattr(owner, function, staticmethod(lambda *_, answer=answer, **__: answer))
    device_interface.caching_worker_device_properties["cuda"] = [properties]
    _answer_everywhere(_triton.has_triton, True)
    _answer_everywhere(_triton.triton_hash_with_backend, "preview")


def _answer_everywhere(function: Any, answer: Any) -> None:
    """Make a cached function return `answer`, even where it was imported by name."""
    function.cache_clear()
    inner = function.__wrapped__
    inner.__code__ = (lambda answer=None: answer).__code__
    inner.__defaults__ = (answer,)


def watch(hooks: Hooks, work: Preprocessing) -> None:
    """Change the steps of `CudaBackend.preprocess` that would need the device."""
    record = work.record
    changes: dict[str, str] = {}

    def options(call: UpstreamCall) -> dict[str, Any]:
        own = call()
        defaults = torch._inductor.config.get_config_copy()
        changes.update(
            {k: f"{own.get(k, defaults.get(k))} → {v}" for k, v in _CHANGED_OPTIONS.items()}
        )
        return {**own, **_CHANGED_OPTIONS}

    def label() -> None:
        record.codegen = tuple(
            dataclasses.replace(each, preview_changes=tuple(changes.items()))
            for each in record.codegen
        )

    hooks.callback(label)
    hooks.wrap(targets.COMPILE_OPTIONS, options, on=work.backend_class)
    hooks.wrap(targets.MOVE_TO_DEVICE, _move_fake_weights, on=work.backend_class)
    hooks.wrap(targets.SAME_TENSOR, lambda call, first, second: first is second)
    hooks.wrap(targets.GENERATE, lambda call: call.instead(call.receiver.codegen))


def _move_fake_weights(call: UpstreamCall, program: Any, device: str) -> Any:
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    assert mode is not None

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        return mode.from_tensor(tensor, static_shapes=True)

    program._state_dict = pytree.tree_map_only(torch.Tensor, fake, dict(program.state_dict))
    program._constants = pytree.tree_map_only(torch.Tensor, fake, dict(program.constants))
    program._example_inputs = None
    with mode:
        return move_to_device_pass(program, f"{device}:0")
