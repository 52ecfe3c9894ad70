"""Runs a program's graph node by node in eager mode, on copies of what it may write to."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node

from explorer.fx import nodes
from explorer.fx.programs import cloned, user_outputs

# Runs one call in place of the interpreter, given its node and its arguments' values.
CallNode = Callable[[Node, tuple[Any, ...], dict[str, Any]], Any]


def node_values(
    program: ExportedProgram,
    inputs: list[Any],
    wanted: Collection[Node],
    call_node: CallNode | None = None,
) -> dict[Node, Any]:
    """The value of each wanted node, for these flat inputs."""
    stored, given = {**program.state_dict, **program.constants}, iter(inputs)
    arguments = [
        next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target]
        for spec in program.graph_signature.input_specs
    ]
    values: dict[Node, Any] = {}

    class Recording(Interpreter):
        def run_node(self, n: Node) -> Any:
            if call_node and n.op == "call_function":
                result = call_node(n, *self.fetch_args_kwargs_from_env(n))
            else:
                result = super().run_node(n)
            if n in wanted:
                # A later op of an ATen graph may write to it.
                values[n] = cloned(result)
            return result

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        own = arguments if _writes_to_nothing(program) else cloned(arguments)
        Recording(program.graph_module).run(*own, enable_io_processing=False)
    return values


def _writes_to_nothing(program: ExportedProgram) -> bool:
    """Whether each call is an op that is known to leave its arguments alone."""
    calls = (node for node in program.graph.nodes if nodes.is_op(node))
    schemas = (getattr(nodes.aten_target(node.target), "_schema", None) for node in calls)
    # A batch norm in training mode updates its statistics, and its schema does not say so.
    return all(each and not each.is_mutable and "batch_norm" not in each.name for each in schemas)


def outputs_of(
    program: ExportedProgram, inputs: list[Any], call_node: CallNode | None = None
) -> list[Any]:
    """The program's user outputs, computed in eager mode from these flat inputs."""
    returned = program.graph.output_node().all_input_nodes
    return outputs_among(program, node_values(program, inputs, set(returned), call_node))


def outputs_among(program: ExportedProgram, values: dict[Node, Any]) -> list[Any]:
    """The program's user outputs, picked from the values of its nodes."""
    return [values[each] if isinstance(each, Node) else each for each in user_outputs(program)]
