"""What Vulkan's refusals mean: the axis, limit, dtype or check behind each.

Watches `VulkanSupportedOperators.log_skip`, and repeats a failed check to see what it tripped on.
"""

import re
from typing import Any

from executorch.backends.vulkan import op_registry, utils
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.backends.vulkan import targets
from explorer.capture import verdicts
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.refusals import Listener
from explorer.fx import nodes
from explorer.record.graph import Op, Refusal, Suggestion

# Upstream appends the node's whole signature, which the explorer shows elsewhere.
_SIGNATURE = re.compile(
    r"(no valid representations for op).*|(?<=^op) .*(?= contains bool)", re.DOTALL
)
_DTYPE_SET = re.compile(r"\{(.*)\}")
_EXCLUDED_BY_AN_OPTION = ("blocklist", "allowlist", "dynamic shape", "contains bool")
_LARGER_TEXTURES = Suggestion(
    "If your devices allow larger textures, raise `texture_limits`; or shorten the axis."
)


class VulkanListener(Listener):
    """Explains each op that Vulkan declines by its dtype, arguments, rank or texture size."""

    traces_checks = False

    def install(self, hooks: Hooks) -> None:
        """Hook `log_skip` too, which is where Vulkan gives its reasons."""

        def skip(call: UpstreamCall, node: Node, reason: str) -> Any:
            self._support = call.receiver
            reason = _SIGNATURE.sub(lambda match: match[1] or "", reason)
            self.hear(node, _DTYPE_SET.sub(_in_order, reason))
            return call()

        super().install(hooks)
        hooks.wrap(targets.LOG_SKIP, skip)

    def suggest(self, refusal: Refusal, node: Node) -> Suggestion | None:
        return _LARGER_TEXTURES if refusal.obstacle == "limit" else None

    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        """Vulkan's reason for declining the op, with the tensor or the limit behind it."""
        words = " ".join(self.words.get(node, ()))
        if "no operator implementation" in words:
            return self.refusal(op, node, "no_support", f"Vulkan's registry has no {op.op}")
        if any(phrase in words for phrase in _EXCLUDED_BY_AN_OPTION):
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
            return self.for_argument(op, node, verdicts.traced(lambda: check(node))[1])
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

        def filtering(call: UpstreamCall, tensor: Any, offered: Any) -> Any:
            left = call()
            if left.is_empty() and offered.valid_texture_layouts:
                rejected.append((tensor, offered.valid_texture_layouts))
            return left

        with Hooks(self.record, "tag") as hooks:
            hooks.wrap(targets.FILTER_REPRESENTATIONS, filtering)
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


def _in_order(match: re.Match[str]) -> str:
    """Sort the members of a printed set, whose order differs in each process."""
    return "{" + ", ".join(sorted(match[1].split(", "))) + "}"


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
