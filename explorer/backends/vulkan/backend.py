"""Vulkan, as the rest of the explorer sees it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from explorer.backends import objections
from explorer.backends.base import Backend, EventLabel
from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.backends.vulkan import events, targets
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.record.passes import DelegateNode
from explorer.record.quantization import Layer, Objection
from explorer.record.run import Record

if TYPE_CHECKING:
    from explorer.capture.pass_hooks import OnPass
    from explorer.capture.refusals import Listener


class Vulkan(Backend):
    title, colour, rank = "Vulkan", "#cc79a7", 20
    backend_id = "VulkanBackend"
    partitioner_class = (
        "executorch.backends.vulkan.partitioner.vulkan_partitioner.VulkanPartitioner"
    )
    tagging_options = (
        "texture_limits", "small_texture_limits", "require_dynamic_shapes", "skip_bool_tensors",
        "operator_blocklist", "operator_allowlist", "nn_module_blocklist", "nn_module_allowlist",
    )  # fmt: skip
    hook_targets = targets.ALL
    can_keep_on_cpu = uses_gpu = True
    schemes = ("int8", "int8_dynamic", "8da4w")

    def options(self) -> Sequence[Option]:
        from explorer.backends.vulkan.options import OPTIONS

        return OPTIONS

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.vulkan.options import partitioner

        return partitioner(options)

    def quantizer(self, scheme: str) -> Call:
        """Its own has no static scheme. Its int8 ops are made to match XNNPACK's."""
        from explorer.backends.vulkan.quantizer import dynamic_vulkan_quantizer
        from explorer.backends.xnnpack.quantizer import xnnpack_quantizer

        if scheme == "int8":
            return Call(xnnpack_quantizer, (), {"is_dynamic": False}, pasted=True)
        return Call(dynamic_vulkan_quantizer, pasted=True)

    def object_to(self, layer: Layer) -> Objection | None:
        return objections.to_dynamic_per_tensor(self.title, layer)

    def reuse_setup(self, hooks: Hooks, kept: dict[Any, Any]) -> None:
        """The partitioner exports its patterns on every call, which is most of a re-tag's time."""
        from executorch.backends.vulkan import patterns

        def traced_once(call: UpstreamCall) -> Any:
            registered = tuple(patterns.fusable_patterns)
            if registered not in kept:
                kept[registered] = call()
            return kept[registered]

        hooks.wrap(targets.TRACE_PATTERNS, traced_once)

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

    def kernel_ops(
        self, labels: Sequence[str], nodes: Sequence[DelegateNode]
    ) -> list[tuple[int, ...]]:
        return events.kernel_ops(labels, nodes)

    def read_label(self, label: str) -> EventLabel:
        return events.read_label(label)

    def converts_layout(self, label: str) -> bool:
        return events.converts_layout(label)
