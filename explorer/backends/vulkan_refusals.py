"""What Vulkan's refusals mean: the axis, limit, dtype or check behind each.

Watches `VulkanSupportedOperators.log_skip`, and repeats a failed check to see what it tripped on.
"""

import re
from collections.abc import Callable
from typing import Any

from executorch.backends.vulkan import op_registry, patterns, utils
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanSupportedOperators
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture import nodes, verdicts
from explorer.capture.hooks import Hooks
from explorer.capture.refusals import Listener
from explorer.record.graph import Op, Refusal

# Upstream appends the node's whole signature, which the explorer shows elsewhere.
_SIGNATURE = re.compile(
    r"(no valid representations for op).*|(?<=^op) .*(?= contains bool)", re.DOTALL
)
_DTYPE_SET = re.compile(r"\{(.*)\}")
# The partitioner exports its patterns again on every call, which is most of a re-tag's time.
_patterns: dict[tuple[str, ...], Any] = {}


class VulkanListener(Listener):
    traces_checks = False

    def install(self, hooks: Hooks) -> None:
        def skip(original: Callable[..., Any], support: Any, node: Node, reason: str) -> Any:
            self._support = support
            reason = _SIGNATURE.sub(lambda match: match[1] or "", reason)
            # A set prints in a different order in each process.
            self.hear(
                node,
                _DTYPE_SET.sub(lambda m: "{" + ", ".join(sorted(m[1].split(", "))) + "}", reason),
            )
            return original(support, node, reason)

        def traced_patterns(original: Callable[[], Any]) -> Any:
            registered = tuple(patterns.fusable_patterns)
            if not self.retagging or registered not in _patterns:
                _patterns[registered] = original()
            return _patterns[registered]

        super().install(hooks)
        hooks.wrap(patterns, "all_fusable_graph_patterns", traced_patterns)
        hooks.wrap(VulkanSupportedOperators, "log_skip", skip)

    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        words = " ".join(self.words.get(node, ()))
        if "no operator implementation" in words:
            return self.refusal(op, node, "no_support", f"Vulkan's registry has no {op.op}")
        if "list" in words or "dynamic shape" in words or "contains bool" in words:
            return self.refusal(op, node, "option", "the partitioner's options exclude it")
        if "permute node" in words:
            source, cause = self.source_of(next(iter(node.users)))
            return self.refusal(
                op, node, "group", f"it only feeds {source}, which Vulkan declined", cause
            )
        if "dtype" in words:
            return self.refusal(op, node, "dtype", *self._dtype(node, words))
        if "args not supported" in words:
            check = _features(node).are_node_inputs_supported_fn
            return self.refusal(op, node, "argument", verdicts.traced(lambda: check(node))[1])
        if "high dim" in words:
            return self.refusal(op, node, "limit", self._rank(node))
        if "no valid representations" in words:
            return self.refusal(op, node, "limit", *self._extents(node))
        return super().explain_declined(op, node, program)

    def _dtype(self, node: Node, words: str) -> tuple[str, int | None]:
        for argument in node.all_input_nodes:
            dtype = nodes.first_output(argument)[1]
            named = f"dtype torch.{dtype} " in words and "output" not in words
            if named or not utils.output_dtypes_are_supported(argument):
                return self.describe_dtype(node, argument)
        return f"its output is {nodes.first_output(node)[1]}", None

    def _rank(self, node: Node) -> str:
        role, tensor, _ = max(self._tensors(node), key=lambda found: found[1].dim())
        return (
            f"its {role} {nodes.value_text(tensor)} has {tensor.dim()} axes, and a texture holds 4"
        )

    def _tensors(self, node: Node) -> list[tuple[str, Any, Node]]:
        named = [*nodes.argument_names(node).items(), (node, "output")]
        return [
            (role, t, each) for each, role in named for t in nodes.tensors(each.meta.get("val"))
        ]

    def _extents(self, node: Node) -> tuple[str, int | None]:
        limits, rejected = self._support.texture_limits, []

        def filtering(original: Callable[..., Any], tensor: Any, offered: Any, *args: Any) -> Any:
            left = original(tensor, offered, *args)
            if left.is_empty() and offered.valid_texture_layouts:
                rejected.append((tensor, offered.valid_texture_layouts))
            return left

        with Hooks() as hooks:
            hooks.wrap(utils, "filter_invalid_reprs", filtering)
            _features(node).make_op_repsets(node, limits)
        for tensor, layouts in rejected:
            if tensor.dim() > 4:
                return self._rank(node), None
            role, _, holder = next(
                (f for f in self._tensors(node) if f[1] is tensor), ("tensor", tensor, node)
            )
            if excess := _excess(tensor, layouts, limits):
                cause = None if holder is node else self.source_of(holder)[1]
                return (
                    f"its {role} {nodes.value_text(tensor)} does not fit a texture: {excess}",
                    cause,
                )
        return "no storage and packing suits all of its tensors", None


def _features(node: Node) -> Any:
    registry = op_registry.vulkan_supported_ops
    target: Any = node.target
    return registry[target] if target in registry else registry[target.name()]


def _excess(tensor: Any, layouts: Any, limits: tuple[int, ...]) -> str:
    """The axis that is over its limit, in the packing that comes nearest to fitting."""
    sizes = [nodes.example_size(size) for size in tensor.shape]
    options = [utils.required_image_extents(sizes, layout) for layout in sorted(layouts)]
    extents = min(
        options, key=lambda each: max(e / limit for e, limit in zip(each, limits, strict=True))
    )
    for side, (extent, limit) in enumerate(zip(extents, limits, strict=True)):
        if extent > limit:
            axis = len(sizes) - 1 - side
            length = f"axis {axis} is {sizes[axis]} long"
            if side == 2 and len(sizes) == 4:
                length = f"axes 0 and 1 are {sizes[0]} by {sizes[1]}"
            texels = "" if extent == sizes[axis] else f", which takes {extent} texels"
            return f"{length}{texels}, against the limit of {limit} in {'xyz'[side]}"
    return ""
