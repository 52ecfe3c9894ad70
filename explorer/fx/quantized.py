"""The layers of an exported graph, with the quantise and dequantise nodes that serve each."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from explorer.fx import nodes
from explorer.fx.programs import stored_tensors
from explorer.record.graph import QuantisationRole, quantisation_role
from explorer.util import units

_WEIGHTED = ("conv", "linear", "addmm", "mm", "matmul", "embedding", "lstm", "gru")
_FUSED_ACTIVATIONS = ("relu", "relu6", "hardtanh", "clamp")


def role(node: Node) -> QuantisationRole | None:
    """A node's part in quantisation, such as "quantize" or "dequantize"; None for other nodes."""
    return quantisation_role(nodes.op_name(node.target)) if node.op == "call_function" else None


def short_name(node: Node) -> str:
    """An op's bare name: `add` for `aten.add.Tensor` and for `aten.add_.Tensor`."""
    return units.short_op(nodes.op_name(node.target)).rstrip("_")


def is_plumbing(node: Node) -> bool:
    """Whether a node only quantises, dequantises, or fetches what those need."""
    if node.target is operator.getitem:
        return role(nodes.producer(node)) == "qparams"
    opens_subclass = node.op == "call_function" and short_name(node).startswith("access_subclass")
    return opens_subclass or role(node) in ("quantize", "dequantize", "qparams")


def is_quantized(graph_module: torch.fx.GraphModule) -> bool:
    """Whether a graph or one of its branches has any quantisation op."""
    return any(role(node) for _, node in nodes.walk(graph_module))


def constants(graph: Graph, stored: Iterable[Node]) -> set[Node]:
    """The nodes of `stored`, and every node that is computed from them alone."""
    found = set(stored)
    for node in graph.nodes:
        if node.op == "call_function" and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def constants_of(program: ExportedProgram, state: Collection[str] = ()) -> set[Node]:
    """The nodes of a program that depend on no input, no mutated buffer and none of `state`."""
    stored = stored_tensors(program)
    fixed = (
        node for node, (name, kind) in stored if kind != "mutated buffer" and name not in state
    )
    return constants(program.graph, fixed)


def live(graph: Graph) -> list[Node]:
    """The nodes that an output or an in-place write depends on, in order.

    Only some quantisation flows remove dead code, such as an unused head.
    """
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or nodes.written_by(node) or not needed.isdisjoint(node.users):
            needed.add(node)
    return [node for node in graph.nodes if node in needed]


def quantizer_of(dequantize: Node) -> Node | None:
    """The quantise node that feeds a dequantise. None for a weight that is stored as integers."""
    source = dequantize.all_input_nodes[0]
    return source if role(source) == "quantize" else None


def is_dynamic(conversion: Node) -> bool:
    """Whether a quantise or dequantise node has a scale that is computed at run time."""
    return any(role(nodes.producer(each)) == "qparams" for each in conversion.all_input_nodes)


def host(node: Node) -> Node:
    """The op that a quantisation node belongs to: the one whose result it rounds, or its reader."""
    if not is_plumbing(node):
        return node
    maker = _past_plumbing(node, lambda each: each.all_input_nodes)
    reader = _past_plumbing(node, lambda each: list(each.users))
    rounds_a_result = role(node) == "quantize" and not is_dynamic(node)
    in_order = (maker, reader) if rounds_a_result else (reader, maker)
    return next((nodes.producer(each) for each in in_order if each.op == "call_function"), node)


def _past_plumbing(node: Node, neighbours: Callable[[Node], list[Node]]) -> Node:
    while is_plumbing(node) and neighbours(node):
        node = neighbours(node)[0]
    return node


@dataclass(frozen=True)
class LayerNodes:
    """The nodes of one layer: an op that has a weight or is quantised, with its conversions.

    Attributes:
        ops: The op, and any activation between it and `closing`.
        weight_path: From its weight operand, through any transpose, to a dequantise or a tensor.
        rounded_inputs: The dequantise nodes of its activations.
        closing: The quantise node of its result, if that has a fixed scale and is its own.
    """

    ops: tuple[Node, ...]
    weight_path: tuple[Node, ...]
    rounded_inputs: tuple[Node, ...]
    closing: Node | None

    @property
    def lead(self) -> Node:
        """The layer's main op."""
        return self.ops[0]

    @property
    def rounded_weight(self) -> Node | None:
        """The dequantise node of the weight, if the weight is quantised."""
        return next((node for node in self.weight_path if role(node) == "dequantize"), None)

    @property
    def quantized(self) -> bool:
        """Whether the layer is quantised. Only one with a float weight is not."""
        return not self.weight_path or self.rounded_weight is not None

    @property
    def rounded_output(self) -> Node | None:
        """The dequantise node that follows `closing`, if there is one."""
        users = self.closing.users if self.closing else ()
        return next((user for user in users if role(user) == "dequantize"), None)


def layers(program: ExportedProgram, state: Collection[str] = ()) -> Iterator[LayerNodes]:
    """A program's layers in graph order, without those inside control flow.

    `state` names the buffers that any method writes to, which are no weights.
    """
    fixed = constants_of(program, state)
    for node in live(program.graph):
        if not nodes.is_op(node) or is_plumbing(node) or node in fixed:
            continue
        weight_path = _weight_path(node, fixed)
        rounded = [each for each in node.all_input_nodes if role(each) == "dequantize"]
        ops, closing = _up_to_its_quantize(node)
        if weight_path and role(weight_path[-1]) != "dequantize":
            yield LayerNodes((node,), weight_path, (), None)
        elif weight_path or role(node) == "fused" or _computes_on(rounded, node, closing):
            inputs = tuple(each for each in rounded if each not in fixed)
            yield LayerNodes(ops, weight_path, inputs, closing if inputs else None)


def _weight_path(node: Node, fixed: set[Node]) -> tuple[Node, ...]:
    if not short_name(node).startswith(_WEIGHTED):
        return ()
    matrices = (
        each
        for each in node.all_input_nodes
        if each in fixed and any(t.dim() > 1 and t.is_floating_point() for t in _tensors(each))
    )
    if (weight := next(matrices, None)) is None:
        return ()
    path = [weight]
    while _rearranges(path[-1]):
        path.append(path[-1].all_input_nodes[0])
    return tuple(path)


def _rearranges(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return len(node.all_input_nodes) == 1 and (is_view or nodes.moves_data(node))


def _tensors(node: Node) -> list[torch.Tensor]:
    return nodes.tensors(node.meta.get("val"))


def _up_to_its_quantize(node: Node) -> tuple[tuple[Node, ...], Node | None]:
    ops = [node]
    if len(node.users) == 1 and short_name(user := next(iter(node.users))) in _FUSED_ACTIVATIONS:
        ops.append(user)
    fixed_scale = (u for u in ops[-1].users if role(u) == "quantize" and not is_dynamic(u))
    closing = next(fixed_scale, None) if len(ops[-1].users) == 1 else None
    return (tuple(ops) if closing else (node,)), closing


def _computes_on(rounded: list[Node], node: Node, closing: Node | None) -> bool:
    """Whether an op's float inputs are all quantised, and its result gets a scale of its own."""
    floats = [n for n in node.all_input_nodes if any(t.is_floating_point() for t in _tensors(n))]
    return closing is not None and bool(rounded) and rounded == floats and not carried(closing)


def carried(quantize: Node) -> Node | None:
    """The earlier quantise node whose scale this one reuses, as after a view or a pool."""
    op = quantize.all_input_nodes[0]
    sources = [each for each in op.all_input_nodes if _tensors(each)]
    if len(sources) != 1 or role(sources[0]) != "dequantize":
        return None
    return quantizer_of(sources[0]) if sources[0].args[1:3] == quantize.args[1:3] else None
