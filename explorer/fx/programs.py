"""The parts of an exported program, and copies that can be lowered or run without harm to it."""

import copy
import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import nodes

# By method name.
Programs = Mapping[str, ExportedProgram]
# Where `share_mutable_buffers` puts the state.
SHARED_ARENA = 2
_STORED_KINDS = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
}


def cloned(values: Any) -> Any:
    """The same structure, with a copy of each tensor."""
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def cloned_as_linked(values: Any) -> Any:
    """As `cloned`, but a tensor that appears twice is one tensor in the copy too."""
    tensors = {id(each): each for each in nodes.tensors(values)}
    copies = cloned(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], values)


def detached(program: ExportedProgram, *, graph: bool = False) -> ExportedProgram:
    """A program that can be lowered without harm to this one. The weights are shared.

    Lowering deletes entries from a program's dictionaries and signature. Only passes that work
    in place need `graph` copied too.
    """
    duplicate = copy.copy(program)
    duplicate._state_dict = dict(program.state_dict)
    duplicate._constants = dict(program.constants)
    duplicate._graph_signature = copy.deepcopy(program.graph_signature)
    if graph:
        # A lowered module holds its weights, and no pass changes it.
        shared = {id(each): copy.copy(each) for each in lowered_modules(program)}
        duplicate._graph_module = copy.deepcopy(program.graph_module, shared)
        # Copying renames nodes called after a Python builtin, such as `input`.
        for new, old in zip(duplicate.graph.nodes, program.graph.nodes, strict=True):
            new.name = old.name
            if new.op == "placeholder":
                new.target = old.target
    return duplicate


def lowered_modules(program: ExportedProgram) -> list[Any]:
    calls = (node for _, node in nodes.walk(program.graph_module) if nodes.is_delegate(node))
    return list(map(nodes.lowered_module, calls))


def all_detached(programs: Programs, *, graph: bool = False) -> dict[str, ExportedProgram]:
    return {method: detached(program, graph=graph) for method, program in programs.items()}


def with_own_weights(program: ExportedProgram) -> ExportedProgram:
    """A program that can be run, which may write to its weights."""
    duplicate = detached(program)
    duplicate._state_dict = copy.deepcopy(duplicate._state_dict)
    duplicate._constants = cloned(duplicate._constants)
    return duplicate


def to_pt2(program: ExportedProgram) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def container_modules(programs: Programs) -> tuple[str, ...]:
    """Those that define the classes in the inputs and outputs, which a `.pt2` needs registered."""
    specs = [spec for program in programs.values() for spec in program.call_spec if spec]
    for spec in specs:
        specs += spec.children()
    names = (spec.type.__module__ for spec in specs if isinstance(spec.type, type))
    return tuple(dict.fromkeys(name for name in names if name != "__main__"))


def placeholders(program: ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if node.op == "placeholder"]


def user_inputs(program: ExportedProgram) -> list[Node]:
    pairs = zip(placeholders(program), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    """The nodes, or constants, that the model returns. A graph returns what it mutates too."""
    returned = pytree.tree_leaves(program.graph.output_node().args)
    pairs = zip(returned, program.graph_signature.output_specs, strict=True)
    return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def mutated_inputs(program: ExportedProgram) -> tuple[int, ...]:
    """The places of the inputs that a functional program writes to, in the order that it does."""
    signature = program.graph_signature
    names = [spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    mutations = (s for s in signature.output_specs if s.kind == OutputKind.USER_INPUT_MUTATION)
    return tuple(names.index(str(spec.target)) for spec in mutations)


def is_shared(placeholder: Node) -> bool:
    """Whether an emitted program keeps this buffer where all of its methods find it."""
    return getattr(placeholder.meta.get("spec"), "mem_id", None) == SHARED_ARENA


def only_delegate(program: ExportedProgram) -> Any:
    """The lowered module, if the program only passes its inputs to one and returns the results."""
    calls = [node for node in program.graph.nodes if nodes.is_op(node)]
    if len(calls) != 1 or not nodes.is_delegate(calls[0]):
        return None
    call, outputs = calls[0], user_outputs(program)
    taken = [each.args for each in outputs if isinstance(each, Node)]
    in_order = outputs == [call] or taken == [(call, at) for at in range(len(outputs))]
    passes_inputs = list(call.args[1:]) == user_inputs(program)
    return nodes.lowered_module(call) if in_order and passes_inputs else None


def stored_tensors(program: ExportedProgram) -> Iterator[tuple[Node, tuple[str, str]]]:
    """Each placeholder that is not an input, with its name in the model and its kind."""
    signature = program.graph_signature
    mutated = set(signature.buffers_to_mutate.values())
    for node, spec in zip(placeholders(program), signature.input_specs, strict=True):
        if kind := _STORED_KINDS.get(spec.kind):
            yield node, (str(spec.target), "mutated buffer" if spec.target in mutated else kind)
