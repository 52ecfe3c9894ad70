"""Numbers the edge graph's ops, which gives every later stage its identity."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils.flop_counter import flop_registry

from explorer.capture import arguments, marks, nodes, source
from explorer.capture.exported import Programs, placeholders
from explorer.record import units
from explorer.record.graph import Constant, Op
from explorer.record.run import Record

# Ops that rearrange values without a view to say so.
_COPIES = {"clone", "_clone_dim_order", "cat", "stack", "repeat", "flip", "constant_pad_nd"}
_KINDS = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
}


def record_ops(record: Record, programs: Programs) -> None:
    ops: list[Op] = []
    constants: list[Constant] = []
    for method, program in programs.items():
        stored = dict(stored_tensors(program))
        fixed = {node for node, (_, kind) in stored.items() if kind != "mutated buffer"}
        owners: dict[Any, int] = {}
        for branch, node in nodes.walk(program.graph_module):
            if node.op != "call_function":
                continue
            if _is_constant(node, fixed):
                fixed.add(node)
            if nodes.is_op(node):
                marks.set_op_ids(node, [len(ops)])
                owners.update((body.graph, len(ops)) for _, body in nodes.branches(node))
                parent = owners.get(node.graph)
                ops.append(_describe(record, len(ops), method, node, node in fixed, branch, parent))
        constants.extend(_describe_stored(method, program, *item) for item in stored.items())
    record.ops = tuple(ops)
    record.constants = tuple(constants)


def stored_tensors(program: ExportedProgram) -> Iterator[tuple[Node, tuple[str, str]]]:
    """Each placeholder that is not an input, with its name in the model and its kind."""
    signature = program.graph_signature
    mutated = set(signature.buffers_to_mutate.values())
    for node, spec in zip(placeholders(program), signature.input_specs, strict=True):
        if kind := _KINDS.get(spec.kind):
            yield node, (str(spec.target), "mutated buffer" if spec.target in mutated else kind)


def _describe_stored(
    method: str, program: ExportedProgram, node: Node, identity: tuple[str, str]
) -> Constant:
    name, kind = identity
    users = marks.unique(op for user in node.users for op in marks.op_ids(user))
    all_zero = None
    if kind == "mutated buffer":
        value: Any = program.state_dict.get(name, program.constants.get(name))
        all_zero = not bool(value.any()) if value.device.type != "meta" else None
    return Constant(
        method, name, kind, nodes.byte_count(node.meta.get("val")), users, None, all_zero
    )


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


def _is_constant(node: Node, fixed: set[Node]) -> bool:
    return all(each in fixed for each in node.all_input_nodes) and not draws_numbers(node)


def _describe(
    record: Record,
    number: int,
    method: str,
    node: Node,
    constant: bool,
    branch: str,
    parent: int | None,
) -> Op:
    origin = marks.origin(node)
    if origin is not None and origin >= len(record.aten):
        origin = None
    site = source.site_of(node) if origin is None else record.aten[origin].site
    name = nodes.op_name(node.target)
    sources = (nodes.producer(each) for each in node.all_input_nodes)
    copies = moves_data(node)
    shape, dtype = nodes.first_output(node)
    return Op(
        id=number,
        method=method,
        name=node.name,
        op=name,
        origin=origin,
        site=site,
        call=nodes.arguments_text(node, lambda each: each.name),
        inputs=marks.unique(op for s in sources if nodes.is_op(s) for op in marks.op_ids(s)),
        out_shape=shape,
        out_dtype=dtype,
        out_bytes=nodes.byte_count(node.meta.get("val")),
        in_bytes=sum(nodes.byte_count(each.meta.get("val")) for each in node.all_input_nodes),
        flops=0 if copies else estimate_flops(node),
        constant=constant,
        moves_data=copies,
        branch=branch or None,
        parent=parent,
        arguments=arguments.encode(node),
    )


def estimate_flops(node: Node) -> int:
    """Torch's formula where it has one; otherwise one operation for each element touched."""
    outputs = nodes.tensors(node.meta.get("val"))
    inputs = [t for each in node.all_input_nodes for t in nodes.tensors(each.meta.get("val"))]
    packet = getattr(nodes.aten_target(node.target), "overloadpacket", None)
    if packet is torch.ops.aten.linear:
        return 2 * nodes.element_count(outputs[0]) * nodes.example_size(inputs[0].shape[-1])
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
