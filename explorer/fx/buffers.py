"""Mutable buffers in exported programs: which are shared, how each is updated, and their values."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import nodes
from explorer.fx.programs import Programs, with_stored
from explorer.util import units

# Ops that return their first argument with a part of it replaced.
_UPDATES = ("index_put", "slice_scatter", "select_scatter", "scatter", "scatter_add", "index_copy")


def stored_value(program: ExportedProgram, name: str) -> Any:
    """A parameter's, buffer's or constant's value, by name. None if there is none.

    A buffer that is not persistent is among the constants.
    """
    return program.state_dict.get(name, program.constants.get(name))


def identity(tensor: Any) -> Hashable:
    """A key that is equal for one tensor across the programs exported from one model."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def new_values(program: ExportedProgram) -> dict[str, Node]:
    """The node that each mutated buffer of a functional program is set to, by the buffer's name."""
    returned = pytree.tree_leaves(program.graph.output_node().args)
    pairs = zip(returned, program.graph_signature.output_specs, strict=True)
    return {str(spec.target): node for node, spec in pairs if spec.kind.name == "BUFFER_MUTATION"}


def written_elsewhere(programs: Mapping[str, ExportedProgram]) -> dict[str, list[str]]:
    """For each functional program, the buffers that it only reads and another writes to.

    Two buffers count as one if they are the same tensor, or have the same name, which is what
    `share_mutable_buffers` goes by.
    """
    writes = {
        name: set(p.graph_signature.buffers_to_mutate.values()) for name, p in programs.items()
    }
    names = {buffer for own in writes.values() for buffer in own}
    tensors = {identity(stored_value(programs[m], b)) for m, own in writes.items() for b in own}
    return {
        method: [
            buffer
            for buffer in program.graph_signature.buffers
            if buffer not in writes[method]
            and (buffer in names or identity(stored_value(program, buffer)) in tensors)
        ]
        for method, program in programs.items()
    }


def written_by(call: Node) -> Node | None:
    """The placeholder that a call of an exported graph changes in place, through any views."""
    if (value := nodes.written_by(call)) is None:
        return None
    while value.all_input_nodes and _alias_of_first(nodes.producer(value)):
        value = nodes.producer(value).all_input_nodes[0]
    return value if value.op == "placeholder" else None


def state_of(programs: Programs) -> list[str]:
    """The names of the buffers that any of these exported programs changes in place."""
    found = (
        program.graph_signature.inputs_to_buffers.get(written.name)
        for program in programs.values()
        for written in filter(None, map(written_by, program.graph.nodes))
    )
    listed = (
        name for p in programs.values() for name in p.graph_signature.buffers_to_mutate.values()
    )
    return list(dict.fromkeys(filter(None, (*found, *listed))))


def _alias_of_first(node: Node) -> Any:
    schema = getattr(node.target, "_schema", None)
    return schema.arguments[0].alias_info if schema and schema.arguments else None


def updates_behind(value: Node, is_from_a_write: Callable[[Node], bool]) -> list[Node]:
    """The chain of updates that leads from a placeholder to this value. Empty if there is none."""
    chain = []
    while nodes.is_op(value):
        name = units.short_op(nodes.op_name(value.target))
        # A write at one index is decomposed into a choice between the new and the old.
        if name not in _UPDATES and not (name == "where" and is_from_a_write(value)):
            break
        chain.append(value)
        value = value.all_input_nodes[-1 if name == "where" else 0]
    return chain if value.op == "placeholder" else []


def starting_from(program: ExportedProgram, values: Mapping[str, Any]) -> ExportedProgram:
    """A detached program with these values in its buffers, which a fix may have reshaped."""

    def value(name: str, stored: Any) -> Any:
        return values[name].reshape(stored.shape) if name in values else stored

    return with_stored(program, value)


def with_own_state(programs: Programs, *, shared: bool, by_name: Collection[str] = ()) -> Programs:
    """Programs with copies of their buffers and constants, so that they can be run.

    With `shared`, a tensor that several programs hold stays one tensor. So does each buffer name in
    `by_name`, as with ExecuTorch's `share_mutable_buffers`. Only buffers that are written to belong
    there: a quantiser gives every method's weights the same names.
    """
    copies: dict[Hashable, torch.Tensor] = {}

    def copy_of(name: str, tensor: Any) -> Any:
        if type(tensor) is not torch.Tensor:
            return tensor
        keys = [identity(tensor)]
        if name in by_name:
            keys.append((name, tensor.shape))
        known = next((copies[key] for key in keys if key in copies), None)
        duplicate = tensor.detach().clone() if known is None else known
        copies.update(dict.fromkeys(keys, duplicate))
        return duplicate

    own = {}
    for method, program in programs.items():
        if not shared:
            copies.clear()
        own[method] = with_stored(program, copy_of)
    return own
