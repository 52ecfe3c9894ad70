"""Runs a quantised graph in eager, with the rounding of any of its layers switched off.

With all rounding off, this fake-quantised graph is the float model node for node, folded batch
norms included. So no value is ever compared with one from a graph of another shape.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node, map_arg

from explorer.fx import nodes, quantized, stored_weights
from explorer.fx.programs import cloned, detached, placeholders, user_outputs
from explorer.fx.quantized import LayerNodes

# Among the layers that are on, this stands for the quantise ops that belong to no layer.
_UNOWNED = -1
# Given a dequantise node, says whether its value is rounded.
_Rounds = Callable[[Node], bool]
# Called with each op, either just before or just after it runs.
Visitor = Callable[["GraphRun", Node], None]


def _always(_: Node) -> bool:
    return True


class FakeQuantGraph:
    """A quantised program whose layers can each round or not. A layer is an index in `layers`.

    Attributes:
        float_weights: For each dequantise of a stored weight, the float weight that it stands for.
            A weight that is not here stays rounded.
        everything: The value of `on` that makes all of the graph round.
        lazy: The nodes that are computed afresh for each reader, which may want them rounded or
            not.
        only_read: The nodes whose values need no copy, since nothing writes to them.
        dequantized: The weights that are dequantised already.
        skipped: An op that gives its first argument as it is.
    """

    def __init__(self, program: ExportedProgram, state: Collection[str] = ()) -> None:
        self.program = program
        self.layers: list[LayerNodes] = list(quantized.layers(program, state))
        self.float_weights: dict[Node, torch.Tensor] = {}
        self.skipped: Node | None = None
        self.layer_of = {op: at for at, layer in enumerate(self.layers) for op in layer.ops}
        self.everything = {_UNOWNED, *range(len(self.layers))}
        graph = program.graph
        self.lazy = set(filter(quantized.is_plumbing, graph.nodes))
        for layer in self.layers:
            self.lazy.update(layer.weight_path[:-1])
        self._makers = {each.closing: at for at, each in enumerate(self.layers) if each.closing}
        for node in graph.nodes:
            if quantized.role(node) == "quantize" and quantized.carried(node) in self._makers:
                self._makers[node] = self._makers[quantized.carried(node)]  # type: ignore[index]
        values = {**program.state_dict, **program.constants}
        specs = zip(placeholders(program), program.graph_signature.input_specs, strict=True)
        self.stored = {n: values[s.target] for n, s in specs if s.kind != InputKind.USER_INPUT}
        self._last_reads = self._find_last_reads()
        self.only_read = stored_weights.only_read(graph)
        self._state = state
        self.dequantize_weights()

    def dequantize_weights(self) -> None:
        """Dequantise the weights for all later runs, if this is inside `dequantized_once`."""
        self.dequantized = stored_weights.dequantized(self.program, self._state)

    def release_weights(self) -> None:
        """Let go of the dequantised weights."""
        self.dequantized = {}

    def _find_last_reads(self) -> dict[Node, list[Node]]:
        def sources(node: Node) -> set[Node]:
            found = (sources(n) if n in self.lazy else {n} for n in node.all_input_nodes)
            return set().union(*found)

        eager = (node for node in self.program.graph.nodes if node not in self.lazy)
        last_reader = {source: node for node in eager for source in sources(node)}
        reads = defaultdict(list)
        for source, reader in last_reader.items():
            if source.op != "placeholder":
                reads[reader].append(source)
        return reads

    def constant(self, value: Any) -> Any:
        """The value of an argument that depends on no input."""
        if not isinstance(value, Node):
            return value
        if value in self.stored:
            return self.stored[value]
        if value in self.dequantized:
            return self.dequantized[value]
        with torch.no_grad():
            return _call(value, self.constant)

    def run(
        self,
        inputs: list[Any],
        on: Collection[int],
        before: Visitor | None = None,
        after: Visitor | None = None,
    ) -> list[Any]:
        """The model's outputs, with only the layers in `on` rounding.

        `before` and `after` are called around each op.
        """
        given, run = iter(cloned(inputs)), GraphRun(self)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for node in self.program.graph.nodes:
                rounds = self._rounds_for(node, on)
                if node.op == "placeholder":
                    value = self.stored[node] if node in self.stored else next(given)
                    run.values[node] = value if node in self.only_read else cloned(value)
                elif node.op == "get_attr":
                    read = operator.attrgetter(node.target)
                    run.values[node] = read(self.program.graph_module)
                elif node.op == "call_function" and node not in self.lazy:
                    run.step(node, rounds, before, after)
                    for source in self._last_reads[node]:
                        del run.values[source]
            return [run.value(each, rounds) for each in user_outputs(self.program)]

    def _rounds_for(self, reader: Node, on: Collection[int]) -> _Rounds:
        """The rule for what `reader` sees: a value is rounded if its maker or its reader is on."""
        at = self.layer_of.get(reader)
        reading = [at] if at is not None and self.layers[at].quantized else []

        def rounds(dequantize: Node) -> bool:
            maker = self._makers.get(quantized.quantizer_of(dequantize))  # type: ignore[arg-type]
            owners = reading if maker is None else [*reading, maker]
            return any(owner in on for owner in owners or [_UNOWNED])

        return rounds


class GraphRun:
    """One run of a `FakeQuantGraph` that is under way, with the values that it still needs."""

    def __init__(self, fake_quant: FakeQuantGraph) -> None:
        self._graph = fake_quant
        self.values: dict[Node, Any] = {}

    def step(
        self, node: Node, rounds: _Rounds, before: Visitor | None, after: Visitor | None
    ) -> None:
        """Compute one op and keep its value, calling the visitors around it."""
        if before:
            before(self, node)
        if node is self._graph.skipped:
            self.values[node] = self.value(node.args[0], rounds)
        else:
            self.values[node] = _call(node, lambda each: self.value(each, rounds))
        if after:
            after(self, node)

    def value(self, node: Any, rounds: _Rounds = _always) -> Any:
        """An argument's value. `rounds` says which dequantise nodes give their rounded value."""
        if not isinstance(node, Node):
            return node
        if node not in self._graph.lazy:
            return self.values[node]
        is_off = quantized.role(node) == "dequantize" and not rounds(node)
        if is_off and (unrounded := self.unrounded(node)) is not None:
            return unrounded
        if node in self._graph.dequantized:
            return self._graph.dequantized[node]
        return _call(node, lambda each: self.value(each, rounds))

    def unrounded(self, dequantize: Node) -> torch.Tensor | None:
        """The float value that a dequantise node approximates, or None if it is not known."""
        if quantize := quantized.quantizer_of(dequantize):
            source: torch.Tensor = self.value(quantize.args[0], lambda _: False)
            return source if dequantize in self._graph.only_read else source.clone()
        return self._graph.float_weights.get(dequantize)

    def with_its_rounding(self, layer: LayerNodes) -> Any:
        """The result that a layer which is about to run would give with its own rounding on."""

        def argument(node: Node) -> Any:
            return self.value(node) if node in self._graph.only_read else cloned(self.value(node))

        result = _call(layer.lead, argument)
        for op in layer.ops[1:]:
            result = self._given(op, result)
        return self.rounded_result(layer, result)

    def rounded_result(self, layer: LayerNodes, result: Any) -> Any:
        """A layer's result after its output's quantise and dequantise, if it has those."""
        if layer.closing and layer.rounded_output:
            return self._given(layer.rounded_output, self._given(layer.closing, result))
        return result

    def _given(self, node: Node, first: Any) -> Any:
        return _call(node, lambda each: first if each is node.args[0] else self.value(each))


def _call(node: Node, value_of: Callable[[Node], Any]) -> Any:
    function: Any = node.target
    return function(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))


def with_row_scales(program: ExportedProgram, linears: Collection[Node]) -> ExportedProgram:
    """A copy in which each of these `linear` calls quantises its input with a scale for each row.

    Backends such as XNNPACK do that, though the graph has one scale for the tensor. With one scale
    an outlier rounds every other row away, so the graph in eager would be far from a right program.
    """
    wanted = {node.name for node in linears if _has_one_dynamic_scale(node)}
    if not wanted:
        return program
    copy, ops = detached(program, graph=True), torch.ops.quantized_decomposed
    for linear in [node for node in copy.graph.nodes if node.name in wanted]:
        dequantize = linear.all_input_nodes[0]
        quantize = dequantize.all_input_nodes[0]
        x, _, _, least, most, dtype = quantize.args[:6]
        call = copy.graph.call_function
        with copy.graph.inserting_before(linear):
            chosen = call(ops.choose_qparams_per_token_asymmetric.default, (x, dtype))
            rounding = (
                *(call(operator.getitem, (chosen, at)) for at in (0, 1)),
                least,
                most,
                dtype,
            )
            integers = call(ops.quantize_per_token.default, (x, *rounding))
            floats = dequantize.meta["val"].dtype
            rounded = call(ops.dequantize_per_token.default, (integers, *rounding, floats))
        linear.replace_input_with(dequantize, rounded)
    copy.graph_module.recompile()
    return copy


def _has_one_dynamic_scale(node: Node) -> bool:
    if node.target != torch.ops.aten.linear.default:
        return False
    source = node.all_input_nodes[0]
    is_dynamic = nodes.op_name(source.target) == "quantized_decomposed.dequantize_per_tensor.tensor"
    return is_dynamic and quantized.is_dynamic(source)
