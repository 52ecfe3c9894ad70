"""Runs a program's graph node by node in eager mode, on copies of what it may write to."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Interpreter, Node

from explorer.fx import stored_weights
from explorer.fx.programs import cloned, placeholders, user_outputs

# Runs one call in place of the interpreter, given its node and its arguments' values.
CallNode = Callable[[Node, tuple[Any, ...], dict[str, Any]], Any]


def node_values(
    program: ExportedProgram,
    inputs: list[Any],
    wanted: Collection[Node],
    call_node: CallNode | None = None,
    *,
    skips_weights: bool = False,
    given_up: Collection[str] = (),
) -> dict[Node, Any]:
    """The value of each wanted node, for these flat inputs.

    With `skips_weights`, `call_node` need not be given the calls that dequantise a weight.
    `given_up` names buffers that need no copy. The wanted values are then those at the graph's end.
    """
    stored, given = {**program.state_dict, **program.constants}, iter(inputs)
    unchanged = stored_weights.only_read(program.graph)
    weights = stored_weights.dequantized(program) if skips_weights or not call_node else {}
    arguments = []
    for node, spec in zip(placeholders(program), program.graph_signature.input_specs, strict=True):
        value = next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target]
        arguments.append(value if node in unchanged or spec.target in given_up else cloned(value))
    recording = _Recording(program.graph_module, wanted, call_node, weights, copies=not given_up)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        recording.run(*arguments, enable_io_processing=False)
    return recording.values


class _Recording(Interpreter):
    """Keeps the `wanted` nodes' values. It is given those of the nodes in `known`."""

    def __init__(
        self,
        module: GraphModule,
        wanted: Collection[Node],
        call_node: CallNode | None,
        known: Mapping[Node, Any],
        *,
        copies: bool,
    ) -> None:
        super().__init__(module)
        self._wanted, self._call_node, self._known = wanted, call_node, known
        self._copies = copies
        self.values: dict[Node, Any] = {}

    def run_node(self, n: Node) -> Any:
        if n in self._known:
            result = self._known[n]
        elif self._call_node and n.op == "call_function":
            result = self._call_node(n, *self.fetch_args_kwargs_from_env(n))
        else:
            result = super().run_node(n)
        if n in self._wanted:
            # A later op of an ATen graph may write to it.
            self.values[n] = cloned(result) if self._copies else result
        return result


def outputs_of(
    program: ExportedProgram, inputs: list[Any], call_node: CallNode | None = None
) -> list[Any]:
    """The program's user outputs, computed in eager mode from these flat inputs."""
    returned = program.graph.output_node().all_input_nodes
    return outputs_among(program, node_values(program, inputs, set(returned), call_node))


def outputs_among(program: ExportedProgram, values: dict[Node, Any]) -> list[Any]:
    """The program's user outputs, picked from the values of its nodes."""
    return [values[each] if isinstance(each, Node) else each for each in user_outputs(program)]
