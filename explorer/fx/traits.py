"""What an op does, as far as its node tells: draws numbers, only moves data, or computes."""

from typing import Any

import torch
from torch.fx import Node
from torch.utils.flop_counter import flop_registry

from explorer.fx import nodes
from explorer.record import units

# Ops that rearrange values without a view to say so.
_COPIES = {"clone", "_clone_dim_order", "cat", "stack", "repeat", "flip", "constant_pad_nd"}
_ATEN = torch.ops.aten
_CONVOLUTIONS = (_ATEN.conv1d, _ATEN.conv2d, _ATEN.conv3d)
_TRANSPOSED_CONVOLUTIONS = (_ATEN.conv_transpose1d, _ATEN.conv_transpose2d, _ATEN.conv_transpose3d)


def draws_numbers(node: Node) -> bool:
    """Attention and dropout are tagged as random even where their arguments turn that off."""
    if torch.Tag.nondeterministic_seeded not in getattr(nodes.aten_target(node.target), "tags", ()):
        return False
    given = nodes.arguments_by_name(node)
    off = ("train", "training", "dropout_p", "dropout", *(["p"] if "train" in given else []))
    return not any(name in given and given[name] in (False, 0) for name in off)


def moves_data(node: Node) -> bool:
    tags = getattr(nodes.aten_target(node.target), "tags", ())
    return torch.Tag.view_copy in tags or units.short_op(nodes.op_name(node.target)) in _COPIES


def estimate_flops(node: Node) -> int:
    """Torch's formula where it has one; otherwise one operation for each element touched."""
    outputs = nodes.tensors(node.meta.get("val"))
    inputs = [t for each in node.all_input_nodes for t in nodes.tensors(each.meta.get("val"))]
    packet = getattr(nodes.aten_target(node.target), "overloadpacket", None)
    # Torch has formulas only for what these ops decompose into.
    if packet in (_ATEN.linear, _ATEN.matmul):
        return 2 * nodes.element_count(outputs[0]) * nodes.example_size(inputs[0].shape[-1])
    if packet in (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS):
        weight = node.args[1].meta["val"]  # type: ignore[union-attr]
        visited = outputs[0] if packet in _CONVOLUTIONS else inputs[0]
        return (
            2
            * nodes.element_count(visited)
            * nodes.element_count(weight)
            // nodes.example_size(weight.shape[0])
        )
    if "scaled_dot_product" in nodes.op_name(node.target):
        key_length = nodes.example_size(node.args[1].meta["val"].shape[-2])  # type: ignore[union-attr]
        return 4 * nodes.element_count(inputs[0]) * key_length
    if packet in flop_registry and outputs:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), _example)
        try:
            return int(flop_registry[packet](*args, **kwargs, out_val=_example(node)))
        except (TypeError, ValueError, AssertionError, AttributeError):
            pass  # The formula is written for another overload of this op.
    reduces = torch.Tag.reduction in getattr(nodes.aten_target(node.target), "tags", ())
    return max(map(nodes.element_count, inputs if reduces else outputs), default=0)


def _example(node: Node) -> Any:
    """The node's value as torch's formulas take it: a tensor's shape, at the example's size."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return torch.Size(map(nodes.example_size, value.shape))
    return nodes.example_size(value) if isinstance(value, torch.SymInt) else value
