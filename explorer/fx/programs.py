"""The parts of an exported program, and copies that can be lowered or run without harm to it."""

import copy
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import nodes
from explorer.fx.fingerprints import bytes_of

# Exported programs, by method name.
Programs = Mapping[str, ExportedProgram]
# The memory id of the arena in which `share_mutable_buffers` puts the state.
SHARED_ARENA = 2
_STORED_KINDS = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
}


def cloned(values: Any) -> Any:
    """A nested value with each of its tensors cloned."""
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def cloned_as_linked(values: Any) -> Any:
    """A nested value with its tensors cloned. One that appears twice is cloned only once."""
    tensors = {id(each): each for each in nodes.tensors(values)}
    copies = cloned(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], values)


def detached(program: ExportedProgram, *, graph: bool = False) -> ExportedProgram:
    """A copy of a program that can be lowered without harm to the original. It shares weights.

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
    """The `LoweredBackendModule` of each delegate call, in branches too."""
    calls = (node for _, node in nodes.walk(program.graph_module) if nodes.is_delegate(node))
    return list(map(nodes.lowered_module, calls))


def with_forward(model: torch.nn.Module, method: str) -> torch.nn.Module:
    """A view of the model whose `forward` is this method, since export takes no other."""
    view = copy.copy(model)
    view.forward = getattr(model, method)
    return view


def module_of(model: torch.nn.Module, method: str) -> torch.nn.Module:
    """The module to export for one of the model's methods."""
    return model if method == "forward" else with_forward(model, method)


def all_detached(programs: Programs, *, graph: bool = False) -> dict[str, ExportedProgram]:
    """`detached` for each method's program."""
    return {method: detached(program, graph=graph) for method, program in programs.items()}


def with_stored(program: ExportedProgram, replace: Callable[[str, Any], Any]) -> ExportedProgram:
    """A detached program with `replace(name, value)` for each parameter, buffer and constant."""
    duplicate = detached(program)
    for held in (duplicate.state_dict, duplicate.constants):
        held.update({name: replace(name, value) for name, value in held.items()})
    return duplicate


class TensorCopies:
    """Copies of programs' weights and example inputs, from before a script could change them."""

    def __init__(self) -> None:
        # By the original's id. The original is kept too, so that its id is not used again.
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def take(self, programs: Programs) -> None:
        """Copy each tensor of these programs that has not been copied yet."""
        for program in programs.values():
            for tensor in nodes.tensors(
                (program.state_dict, program.constants, program.example_inputs)
            ):
                if id(tensor) not in self._pairs:
                    duplicate = tensor.detach().clone()
                    if isinstance(tensor, torch.nn.Parameter):
                        duplicate = torch.nn.Parameter(duplicate, tensor.requires_grad)
                    self._pairs[id(tensor)] = (tensor, duplicate)

    def put_in(self, programs: Programs) -> Programs:
        """Detached programs that hold the copies in place of the original tensors."""
        return {method: self._with_copies(program) for method, program in programs.items()}

    def put_in_delegates(self, programs: Programs) -> Programs:
        """As `put_in`, and inside the delegates too.

        The lowered modules are changed in place, so the programs' graphs must already be copies.
        """
        for lowered in (each for program in programs.values() for each in lowered_modules(program)):
            lowered._original_exported_program = self._with_copies(lowered.original_module)
        return self.put_in(programs)

    def changed_weights(self, edge_programs: Programs) -> Iterator[str]:
        """The names of the weights that differ from their copies, other than mutated buffers."""
        for program in edge_programs.values():
            state = set(program.graph_signature.buffers_to_mutate.values())
            for name, now in {**program.state_dict, **program.constants}.items():
                is_weight = type(now) in (torch.Tensor, torch.nn.Parameter) and name not in state
                if is_weight and not bytes_of(now).equal(bytes_of(self._copy_of(now))):
                    yield name

    def _with_copies(self, program: ExportedProgram) -> ExportedProgram:
        duplicate = with_stored(program, lambda _, value: self._copy_of(value))
        duplicate._example_inputs = pytree.tree_map(self._copy_of, program.example_inputs)
        return duplicate

    def _copy_of(self, value: Any) -> Any:
        return self._pairs[id(value)][1] if id(value) in self._pairs else value


def to_pt2(program: ExportedProgram) -> bytes:
    """A program serialised as a `.pt2`."""
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def container_modules(programs: Programs) -> tuple[str, ...]:
    """The Python modules that define the container classes in the inputs and outputs.

    Loading a `.pt2` needs those classes registered.
    """
    specs = [spec for program in programs.values() for spec in program.call_spec if spec]
    for spec in specs:
        specs += spec.children()
    names = (spec.type.__module__ for spec in specs if isinstance(spec.type, type))
    return tuple(dict.fromkeys(name for name in names if name != "__main__"))


def placeholders(program: ExportedProgram) -> list[Node]:
    """All of a program's input nodes, including those of weights and buffers."""
    return [node for node in program.graph.nodes if node.op == "placeholder"]


def user_inputs(program: ExportedProgram) -> list[Node]:
    """The input nodes for the caller's own arguments."""
    pairs = zip(placeholders(program), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    """The nodes, or constants, that the model returns. A graph returns what it mutates too."""
    returned = pytree.tree_leaves(program.graph.output_node().args)
    pairs = zip(returned, program.graph_signature.output_specs, strict=True)
    return [value for value, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]


def mutated_inputs(program: ExportedProgram) -> tuple[int, ...]:
    """The positions of the inputs that a functional program mutates, in its outputs' order."""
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
