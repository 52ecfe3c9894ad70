"""The `Backend` for Vulkan."""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from explorer.backends.base import Backend, EventLabel
from explorer.backends.blobs import Blob, ReadBytes
from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.backends.runtime import Simulator
from explorer.backends.vulkan import events, faults, targets
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks
from explorer.record.delegates import Driver
from explorer.record.graph import Suggestion
from explorer.record.passes import DelegateNode
from explorer.record.quantization import Layer, Objection
from explorer.record.run import Failure, Record
from explorer.util import units

if TYPE_CHECKING:
    from explorer.capture.pass_hooks import OnPass
    from explorer.capture.refusals import Listener

_SIZE_AS_A_TENSOR = Suggestion(
    "Get the size as a tensor and not from `.shape`, as in `(x[:, :1] * 0.0 + 1.0).sum(0, "
    "keepdim=True)`, or export that axis at a fixed size."
)
_FOUR_BITS = Suggestion(
    by_hand="Use `Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))`.",
    fix="quantize:8da4w",
    advice="The fix uses 4-bit weights in groups of 32.",
)
# The Khronos loader logs this when a device is made. ExecuTorch itself logs no name.
_DEVICE_IN_USE = re.compile(r'Using "(.+?)" with driver')
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader|basic render", re.IGNORECASE)
_traced = functools.cache(lambda get_graphs: get_graphs())


class Vulkan(Backend):
    """ExecuTorch's Vulkan backend. Without a runtime for it, its graphs are simulated in eager."""

    title, colour, rank = "Vulkan", "#cc79a7", 20
    backend_id = "VulkanBackend"
    partitioner_class = (
        "executorch.backends.vulkan.partitioner.vulkan_partitioner.VulkanPartitioner"
    )
    tagging_options = (
        "texture_limits", "small_texture_limits", "require_dynamic_shapes", "skip_bool_tensors",
        "operator_blocklist", "operator_allowlist", "nn_module_blocklist", "nn_module_allowlist",
    )  # fmt: skip
    hook_targets, shortcut_targets = targets.ALL, targets.PATTERN_TARGETS
    preprocess_is_pure = True
    can_keep_on_cpu = uses_gpu = True
    schemes = ("int8", "8da4w")
    withdrawn_schemes: ClassVar[dict[str, str]] = {
        "int8_dynamic": (
            "Vulkan has no op for dynamic int8 with int8 weights, so the program would call "
            "`dequantize_per_channel`, which its runtime lacks, and abort on load."
        )
    }

    runtime_environment: ClassVar[dict[str, str]] = {"VK_LOADER_DEBUG": "driver"}
    why_unavailable = (
        "it found no Vulkan driver. Install the GPU's driver, or a software one such as lavapipe"
    )

    def driver(self, log: str) -> Driver | None:
        found = _DEVICE_IN_USE.search(log)
        return Driver(self.name, found[1], bool(_SOFTWARE.search(found[1]))) if found else None

    def options(self) -> Sequence[Option]:
        from explorer.backends.vulkan.options import OPTIONS

        return OPTIONS

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.vulkan.options import partitioner_call

        return partitioner_call(options)

    def quantizer(self, scheme: str) -> Call:
        """XNNPACK's quantiser, which Vulkan's int8 ops match. Vulkan's has no static scheme."""
        from explorer.backends.xnnpack.quantizer import xnnpack_quantizer

        return Call(xnnpack_quantizer, (), {"is_dynamic": False}, pasted=True)

    def object_to(self, layer: Layer) -> Objection | None:
        if not (layer.dynamic and layer.grouping == "tensor"):
            return None
        why = f"{self.title} takes dynamic quantisation only with 4-bit weights in groups"
        return Objection(why, _FOUR_BITS)

    def reuse_setup(self, hooks: Hooks, kept: dict[Any, Any]) -> None:
        """Export Vulkan's patterns once. Upstream does so for each tagging and each partition."""
        from executorch.backends.vulkan import patterns

        for entry in patterns.fusable_patterns.values():
            if entry.get_graphs_fn:
                hooks.set(entry, "get_graphs_fn", functools.partial(_traced, entry.get_graphs_fn))

    def listener(self, record: Record, name: str, partitioner: Any) -> "Listener":
        from explorer.backends.vulkan.refusals import VulkanListener

        return VulkanListener(record, name, partitioner)

    def precision(self, compile_specs: list[Any]) -> str | None:
        from executorch.backends.vulkan.vulkan_preprocess import parse_compile_spec

        return "float16" if parse_compile_spec(compile_specs).get("force_fp16") else None

    def catch_passes(self, hooks: Hooks, backend_class: Any, on_pass: "OnPass") -> None:
        from explorer.backends.vulkan import graph

        graph.catch_passes(hooks, on_pass)

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        from explorer.backends.vulkan import graph

        graph.watch(hooks, work)

    def known_fault(self, record: Record, failure: Failure) -> Failure | None:
        if foreseen := faults.explained(record, failure, self.name):
            return foreseen
        held = (p for p in record.partitions if (p.id, p.backend) == (failure.partition, self.name))
        ops = [record.ops[op_id] for partition in held for op_id in partition.op_ids]
        if not ops or any(op.out_shape is not None for op in ops):
            return None
        kinds = tuple(dict.fromkeys(units.short_op(op.op) for op in ops))
        names = units.listing([f"`{kind}`" for kind in kinds])
        lead = (
            f"Reading a dynamic size makes a Vulkan partition that holds only {names}. "
            "Vulkan cannot build a partition that returns no tensor."
        )
        return failure.restated(lead, "backend_limit", _SIZE_AS_A_TENSOR, kinds)

    def explain_failure(self, failure: Failure) -> Failure:
        return faults.in_plain_words(failure)

    def explain_file_failure(self, record: Record, failure: Failure) -> Failure:
        return faults.explained(record, failure, self.name) or faults.in_plain_words(failure)

    def simulator(self) -> Simulator:
        from explorer.backends.vulkan.simulator import VulkanSimulator

        return VulkanSimulator()

    def read_blob(self, read: ReadBytes) -> Blob:
        from explorer.backends.vulkan.graph import read_blob

        return read_blob(read)

    def kernel_ops(
        self, labels: Sequence[str], nodes: Sequence[DelegateNode]
    ) -> list[tuple[int, ...]]:
        return events.kernel_ops(labels, nodes)

    def read_label(self, label: str) -> EventLabel:
        return events.read_label(label)

    def converts_layout(self, label: str) -> bool:
        return events.converts_layout(label)
