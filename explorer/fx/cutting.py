"""Walks a graph towards its inputs, and makes programs that return other nodes."""

from collections.abc import Collection, Sequence

from executorch.exir.dialects._ops import ops as exir_ops
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx.programs import detached


def ancestors(node: Node) -> set[Node]:
    """Every node that this one depends on, directly or not."""
    found: set[Node] = set()
    waiting = [node]
    while waiting:
        fresh = [source for source in waiting.pop().all_input_nodes if source not in found]
        found.update(fresh)
        waiting += fresh
    return found


def nearest_sources(node: Node, among: Collection[Node]) -> list[Node]:
    """The nodes of `among` that this one reads, directly or through nodes outside `among`."""
    found: dict[Node, None] = {}
    waiting, seen = [node], {node}
    while waiting:
        for source in waiting.pop().all_input_nodes:
            if source in among:
                found[source] = None
            elif source not in seen:
                seen.add(source)
                waiting.append(source)
    return list(found)


def also_returning_copies(program: ExportedProgram, nodes: Sequence[Node]) -> ExportedProgram:
    """A copy of the program that also returns an `alias_copy` of each of these nodes.

    A delegate cannot return one value both as a buffer's new value and as an output.
    """
    duplicate = detached(program, graph=True)
    by_name, copies = {node.name: node for node in duplicate.graph.nodes}, []
    with duplicate.graph.inserting_before(duplicate.graph.output_node()):
        for node in nodes:
            copies.append(
                duplicate.graph.call_function(
                    exir_ops.edge.aten.alias_copy.default, (by_name[node.name],)
                )
            )
            copies[-1].meta = dict(node.meta)
    return returning(duplicate, copies, keep_outputs=True)


def returning(
    program: ExportedProgram, nodes: Sequence[Node], *, keep_outputs: bool
) -> ExportedProgram:
    """A copy of the program that returns these nodes, after its own outputs or in their place."""
    cut = detached(program, graph=True)
    by_name = {node.name: node for node in cut.graph.nodes}
    output, signature = cut.graph.output_node(), cut.graph_signature
    values = pytree.tree_leaves(output.args) if keep_outputs else []
    specs = list(signature.output_specs) if keep_outputs else []
    for node in nodes:
        values.append(by_name[node.name])
        specs.append(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None))
    output.args = (tuple(values),)
    signature.output_specs[:] = specs
    cut.graph.eliminate_dead_code()
    cut.graph_module.recompile()
    return cut
