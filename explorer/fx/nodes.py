"""Reads FX nodes: their ops, arguments, shapes and costs, without changing the program.

Comparing or converting a symbolic size adds a guard to the program, so sizes are only ever
printed, or read through their hint or their bound.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from executorch.exir.sym_util import eval_upper_bound
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import flop_registry

from explorer.record.graph import Shape
from explorer.util import units

# Ops that only copy or rearrange values, and that torch does not tag as `view_copy`.
_COPIES = {"clone", "_clone_dim_order", "cat", "stack", "repeat", "flip", "constant_pad_nd"}
_ATEN = torch.ops.aten
_CONVOLUTIONS = (_ATEN.conv1d, _ATEN.conv2d, _ATEN.conv3d)
_TRANSPOSED_CONVOLUTIONS = (_ATEN.conv_transpose1d, _ATEN.conv_transpose2d, _ATEN.conv_transpose3d)
_SYMBOLIC = {torch.SymInt: "SymInt", torch.SymFloat: "SymFloat", torch.SymBool: "SymBool"}
_LONGEST_ARGUMENT = 200


def aten_target(target: Any) -> Any:
    """The torch overload behind an edge op."""
    inner = getattr(target, "_op", None)
    return inner if isinstance(inner, torch._ops.OpOverload) else target


@functools.lru_cache(maxsize=2048)
def op_name(target: Any) -> str:
    """A target's name, such as `aten.mm.default`, which is the same for an ATen and an edge op."""
    target = aten_target(target)
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if getattr(target, "__module__", None) == "_operator" and target is not operator.getitem:
        return f"operator.{target.__name__}"
    return str(getattr(target, "__name__", target))


def is_delegate(node: Node) -> bool:
    """Whether the node calls a delegate."""
    return getattr(node.target, "__name__", "") == "executorch_call_delegate"


def lowered_module(call: Node) -> Any:
    """The `LoweredBackendModule` that a delegate call runs."""
    holder: Any = call.args[0]
    return operator.attrgetter(holder.target)(call.graph.owning_module)


def is_op(node: Node) -> bool:
    """Whether the node is a call, other than `getitem`."""
    return node.op == "call_function" and node.target is not operator.getitem


def producer(node: Node) -> Node:
    """The call that computes this value, seen through `getitem`."""
    while node.target is operator.getitem and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def branches(node: Node) -> Iterator[tuple[str, GraphModule]]:
    """The name and the graph of each branch or body that a control-flow op runs."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        for argument in node.all_input_nodes:
            if argument.op == "get_attr":
                module = getattr(node.graph.owning_module, str(argument.target), None)
                if isinstance(module, GraphModule):
                    yield str(argument.target), module


def walk(module: GraphModule, branch: str = "") -> Iterator[tuple[str, Node]]:
    """Every node with its branch's path; a branch's nodes follow the op that runs them."""
    seen = set()
    for node in module.graph.nodes:
        yield branch, node
        for name, body in branches(node):
            if name not in seen:
                seen.add(name)
                yield from walk(body, f"{branch}.{name}" if branch else name)


def tensors(value: Any) -> list[torch.Tensor]:
    """The tensors in a value, however it is nested."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def shape_of(sizes: Any) -> Shape:
    """Sizes as plain data: an integer, or a symbolic size's formula as text."""
    return tuple(size if isinstance(size, int) else _formula(size.node.expr) for size in sizes)


@functools.lru_cache(maxsize=4096)
def _formula(expression: Any) -> str:
    """Cached, since each pass's history prints every size again, and SymPy is slow at it."""
    return str(expression)


def dtype_name(dtype: Any) -> str:
    """A dtype's name without the `torch.` prefix."""
    return str(dtype).removeprefix("torch.")


def first_output(node: Node) -> tuple[Shape | None, str | None]:
    """The shape and dtype of a node's first tensor output. A scalar has only its type's name."""
    value = node.meta.get("val")
    if found := tensors(value):
        return shape_of(found[0].shape), dtype_name(found[0].dtype)
    if value is None:
        return None, None
    return None, _SYMBOLIC.get(type(value), type(value).__name__)


def value_text(value: Any) -> str:
    """A node's value as short text, with each tensor as its dtype and shape."""
    if isinstance(value, torch.Tensor):
        return units.tensor(dtype_name(value.dtype), shape_of(value.shape))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(value_text, value))})"
    return "" if value is None else str(value)


def example_size(size: Any) -> int:
    """A size's value for the example input; or its upper bound, if it depends on data."""
    if isinstance(size, int):
        return size
    hint = size.node.hint
    return bounded_size(size) if hint is None else int(hint)


def bounded_size(size: Any) -> int:
    """The size that ExecuTorch plans memory for, or 0 if it has no bound."""
    try:
        return int(eval_upper_bound(size))
    except RuntimeError:
        return 0


def element_count(tensor: torch.Tensor) -> int:
    """A tensor's number of elements, at the example's sizes."""
    return math.prod(map(example_size, tensor.shape))


def byte_count(value: Any) -> int:
    """The total bytes of the tensors in a value, at the example's sizes."""
    return sum(element_count(tensor) * tensor.dtype.itemsize for tensor in tensors(value))


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Axes from the outermost in memory to the innermost, leaving out those of length 1."""
    strides = [example_size(stride) for stride in tensor.stride()]
    axes = [axis for axis, size in enumerate(tensor.shape) if example_size(size) != 1]
    return tuple(sorted(axes, key=lambda axis: -strides[axis]))


def arguments_text(node: Node, name_of: Callable[[Node], str]) -> str:
    """A call's arguments as text, with `name_of` giving the name of each input node."""

    def text(argument: Any) -> str:
        if isinstance(argument, Node):
            return name_of(argument)
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(text, argument))}]"
        if isinstance(argument, torch.Tensor):
            return value_text(argument)
        return op_name(argument) if callable(argument) else repr(argument)[:_LONGEST_ARGUMENT]

    keywords = (f"{key}={text(value)}" for key, value in node.kwargs.items())
    return ", ".join((*map(text, node.args), *keywords))


def arguments_by_name(node: Node) -> dict[str, Any]:
    """The call's arguments as its schema names them, with the defaults filled in."""
    schema = getattr(aten_target(node.target), "_schema", None)
    declared = schema.arguments if schema else []
    defaults = {each.name: each.default_value for each in declared if each.has_default_value()}
    return {
        **defaults,
        **dict(zip((a.name for a in declared), node.args, strict=False)),
        **node.kwargs,
    }


def argument_names(node: Node) -> dict[Node, str]:
    """What the op's schema calls each of its tensor arguments."""
    named = arguments_by_name(node).items()
    return {
        leaf: "input" if name in ("self", "tensors") else name
        for name, value in named
        for leaf in pytree.tree_leaves(value)
        if isinstance(leaf, Node)
    }


def as_real(value: Any) -> torch.Tensor:
    """The value in a dtype that torch has arithmetic for."""
    tensor = torch.as_tensor(value).detach().cpu()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.is_floating_point() else tensor.long()


def draws_numbers(node: Node) -> bool:
    """Whether the op draws random numbers.

    Attention and dropout are tagged as random even where their arguments turn that off.
    """
    if torch.Tag.nondeterministic_seeded not in getattr(aten_target(node.target), "tags", ()):
        return False
    given = arguments_by_name(node)
    off = ("train", "training", "dropout_p", "dropout", *(["p"] if "train" in given else []))
    return not any(name in given and given[name] in (False, 0) for name in off)


def moves_data(node: Node) -> bool:
    """Whether the op only copies or rearranges values, and computes none."""
    tags = getattr(aten_target(node.target), "tags", ())
    return torch.Tag.view_copy in tags or units.short_op(op_name(node.target)) in _COPIES


def estimate_flops(node: Node) -> int:
    """An op's FLOPs: by torch's formula if it has one, or else one for each element touched."""
    outputs = tensors(node.meta.get("val"))
    inputs = [t for each in node.all_input_nodes for t in tensors(each.meta.get("val"))]
    packet = getattr(aten_target(node.target), "overloadpacket", None)
    # Torch has formulas only for what these ops decompose into.
    if packet in (_ATEN.linear, _ATEN.matmul):
        return 2 * element_count(outputs[0]) * example_size(inputs[0].shape[-1])
    if packet in (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS):
        weight = node.args[1].meta["val"]  # type: ignore[union-attr]
        visited = outputs[0] if packet in _CONVOLUTIONS else inputs[0]
        return 2 * element_count(visited) * element_count(weight) // example_size(weight.shape[0])
    if "scaled_dot_product" in op_name(node.target):
        key_length = example_size(node.args[1].meta["val"].shape[-2])  # type: ignore[union-attr]
        return 4 * element_count(inputs[0]) * key_length
    if packet in flop_registry and outputs:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), _example)
        try:
            return int(flop_registry[packet](*args, **kwargs, out_val=_example(node)))
        except (TypeError, ValueError, AssertionError, AttributeError):
            pass  # The formula is written for another overload of this op.
    reduces = torch.Tag.reduction in getattr(aten_target(node.target), "tags", ())
    return max(map(element_count, inputs if reduces else outputs), default=0)


def _example(node: Node) -> Any:
    """The node's value as torch's formulas take it: a tensor's shape, at the example's size."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return torch.Size(map(example_size, value.shape))
    return example_size(value) if isinstance(value, torch.SymInt) else value


def written_by(node: Node) -> Node | None:
    """The argument that an in-place op writes to; None for any other node."""
    schema = getattr(node.target, "_schema", None)
    if not (schema and schema.is_mutable):
        return None
    given = arguments_by_name(node)
    written = (given.get(each.name) for each in schema.arguments if each.is_write)
    return next((each for each in pytree.tree_leaves([*written]) if isinstance(each, Node)), None)
