"""Runs Vulkan's graphs in eager, through the Python forms of its own ops."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch.fx import Node

from explorer.backends.runtime import Simulator
from explorer.backends.vulkan import graph, targets
from explorer.capture.hooks import Hooks
from explorer.capture.pass_hooks import OnPass
from explorer.fx import nodes
from explorer.record.graph import Suggestion
from explorer.util import units

_LARGEST = torch.finfo(torch.float32).max


def _with_float32_bounds(args: list[Any]) -> None:
    """Narrow the bounds to float32. A missing one is float64's largest, which `clamp` refuses."""
    args[-2:] = (each and max(-_LARGEST, min(_LARGEST, each)) for each in args[-2:])


def _with_weights_as_python_reads_them(args: list[Any]) -> None:
    """Reorder the weights from (out, height, width, in) to (out, in, height, width)."""
    image, weights, (height, width), groups = args[0], args[3], args[9], args[13]
    channels = image.shape[1] // groups
    packed = weights[:, : height * width * channels].reshape(-1, height, width, channels)
    args[3] = packed.permute(0, 3, 1, 2).flatten(1).contiguous()


def _with_input_rounded(args: list[Any]) -> None:
    """Round the input to int8, as the shader does and the op's Python form does not."""
    values, scale, zero = args[:3]
    if isinstance(scale, torch.Tensor):
        scale, zero = (each.reshape(*values.shape[:-1], 1) for each in (scale, zero))
    args[0] = (((values / scale).round() + zero).clamp(-128, 127) - zero) * scale


_ADJUSTED: dict[str, Callable[[list[Any]], None]] = {
    "conv_with_clamp": _with_float32_bounds,
    "q8ta_conv2d": _with_weights_as_python_reads_them,
    "q8ta_conv2d_pw": _with_weights_as_python_reads_them,
    "linear_q8ta_q8csw": _with_input_rounded,
    "linear_dq8ca_q4gsw": _with_input_rounded,
}
_TRUSTED_AS_THEY_ARE = (
    "prepack", "linear_q4gsw", "q8ta_linear", "q8ta_linear_gemv", "q8ta_conv2d_dw", "q8ta_add",
    "q8ta_relu", "q8ta_pixel_shuffle", "embedding_q4gsw", "rms_norm", "sdpa", "apply_rotary_emb",
    "apply_rotary_emb_hf",
)  # fmt: skip


class VulkanSimulator(Simulator):
    """Computes Vulkan's own ops in Python, corrected where that differs from their shaders."""

    after_passes = targets.BUILD_GRAPH
    in_float32 = Suggestion(
        "Lower the model without `force_fp16`.",
        "option:force_fp16=false",
        "The fix lowers the model without `force_fp16`.",
    )
    by_design: ClassVar[Mapping[str, str]] = {
        "FoldQDQPass": "it leaves out roundings to int8, which is meant to change the numbers"
    }

    def catch_passes(self, hooks: Hooks, on_pass: OnPass) -> None:
        graph.catch_passes(hooks, on_pass)

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, name = list(args), nodes.op_name(node.target)
        if name.startswith("et_vk.") and (adjust := _ADJUSTED.get(units.short_op(name))):
            adjust(given)
        return super().call(node, tuple(given), kwargs)

    def trusts(self, op: str) -> bool:
        if op.startswith("et_vk."):
            return units.short_op(op) in (*_ADJUSTED, *_TRUSTED_AS_THEY_ARE)
        return super().trusts(op)
