"""Vulkan, as the rest of the explorer sees it."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from explorer.backends.base import Backend
from explorer.backends.calls import Call
from explorer.backends.options import Option, edge_op
from explorer.backends.vulkan import targets
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.record.passes import DelegateNode
from explorer.record.run import Record

if TYPE_CHECKING:
    from explorer.capture.refusals import Listener

# Vulkan names an event after its shader, and may add the call's place in the chain.
_PLACE_IN_CHAIN = re.compile(r'"operator_id": *(\d+)|^(\d+)$')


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
    can_keep_on_cpu = True

    def options(self) -> Sequence[Option]:
        from explorer.backends.vulkan.options import OPTIONS

        return OPTIONS

    def partitioner(self, options: dict[str, Any], method: str) -> Call:
        from explorer.backends.vulkan.options import partitioner

        return partitioner(options)

    def keep_on_cpu(self, partitioner: Any, op: str) -> Call:
        from explorer.backends.vulkan.keep_off import keep_off_vulkan

        return Call(keep_off_vulkan, (partitioner, [edge_op(op)]), pasted=True)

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

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        from explorer.backends.vulkan import graph

        graph.watch(hooks, work, {option.name: option.default for option in self.options()})

    def kernel_ops(
        self, labels: Sequence[str], nodes: Sequence[DelegateNode]
    ) -> list[tuple[int, ...]]:
        found = map(_PLACE_IN_CHAIN.search, labels)
        places = (int(match[1] or match[2]) if match else len(nodes) for match in found)
        return [nodes[at].op_ids if at < len(nodes) else () for at in places]
