"""Cuts some ops out of an exported program, as the source code of a module of their own.

A search lowers this very code, so the final script fails exactly as the search saw it fail.
"""

import base64
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from explorer.fx import marks, nodes, quantized
from explorer.fx.fingerprints import bytes_of
from explorer.fx.interpreting import node_values

_MOST_WRITTEN_OUT = 32
# Gives the expression for a tensor, from its name and value.
Written = Callable[[str, torch.Tensor], str]
_OTHER = "other_"
_ANNOTATE = "torch.fx.traceback.annotate"
_CONVERTING = ("quantize", "dequantize", "qparams")
# Each import, by the text in the code that needs it.
_IMPORTS = {
    "math.": "import math",
    "operator.": "import operator",
    "ops.quantized_decomposed.": "import torch.ao.quantization.fx._decomposed",
    "ops.torchao.": "import torchao.quantization",
}


def random_like(tensor: torch.Tensor) -> str:
    """Code for a random tensor with this one's shape, dtype, layout, sign and range of indices."""
    shape = list(tensor.shape)
    dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    if not tensor.any():
        made = f"torch.zeros({shape}{dtype})"
    elif (tensor == 1).all():
        made = f"torch.ones({shape}{dtype})"
    elif tensor.dtype == torch.bool:
        made = f"(torch.rand({shape}) > 0.5)"
    elif not (tensor.is_floating_point() or tensor.is_complex()):
        low, high = min(int(tensor.min()), 0), min(int(tensor.max()) + 1, 2**63 - 1)
        made = f"torch.randint({low}, {high}, {shape}{dtype})"
    else:
        is_positive = not tensor.is_complex() and (tensor >= 0).all()
        made = f"torch.{'rand' if is_positive else 'randn'}({shape}{dtype})"
    return _laid_out(made, tensor)


def exactly(tensor: torch.Tensor) -> str:
    """Code for a tensor with exactly this one's values and layout."""
    if not tensor.numel():
        return random_like(tensor)
    if tensor.numel() <= _MOST_WRITTEN_OUT and tensor.isfinite().all():
        return _laid_out(f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})", tensor)
    text = base64.b64encode(bytes_of(tensor).numpy().tobytes()).decode()
    flat = f'torch.frombuffer(bytearray(base64.b64decode("{text}")), dtype={tensor.dtype})'
    return _laid_out(f"{flat}.view({list(tensor.shape)})", tensor)


def _laid_out(made: str, tensor: torch.Tensor) -> str:
    return made if tensor.is_contiguous() else f"{made}.to(memory_format=torch.channels_last)"


@dataclass(frozen=True)
class Fragment:
    """Part of a graph as Python code: a module's `forward`, and the tensors that it reads.

    Attributes:
        body: The lines of `forward`.
        tensors: By name: the weights, the example inputs, and the failing inputs if their sizes
            differ from the example's.
        stored: For each tensor of the module, whether it is a parameter and not a buffer.
        axes: For each input, the bound of each dynamic axis; 0 where it has none.
    """

    body: tuple[str, ...]
    tensors: Mapping[str, torch.Tensor]
    stored: Mapping[str, bool]
    axes: Mapping[str, Mapping[int, int]]

    @property
    def imports(self) -> list[str]:
        """The import statements that the code needs."""
        text = "\n".join(self.body)
        return ["import torch", *(line for sign, line in _IMPORTS.items() if sign in text)]

    def module(self, written: Written) -> str:
        """Code that defines the class `Model`."""
        lines = ["class Model(torch.nn.Module):"]
        if self.stored:
            lines += ["    def __init__(self):", "        super().__init__()"]
            for name, is_parameter in self.stored.items():
                kind = "Parameter" if is_parameter else "Buffer"
                value = written(name, self.tensors[name])
                lines.append(f"        self.{name} = torch.nn.{kind}({value})")
            lines.append("")
        lines.append(f"    def forward({', '.join(('self', *self.axes))}):")
        return "\n".join((*lines, *(f"        {line}" for line in self.body)))

    def export(self, written: Written) -> str:
        """Code that makes `model` and `inputs`, and exports them as `program`."""

        def inputs(prefix: str) -> str:
            return _tuple([written(prefix + n, self.tensors[prefix + n]) for n in self.axes])

        lines = ["torch.manual_seed(0)", "model = Model().eval()"]
        if not any(self.axes.values()):
            lines += [f"inputs = {inputs('')}", *self._exporting("inputs")]
            return "\n".join(lines)
        example = "inputs"
        if any(name.startswith(_OTHER) for name in self.tensors.keys() - self.axes.keys()):
            example = "example"
            lines += [f"example = {inputs('')}", f"inputs = {inputs(_OTHER)}"]
        else:
            lines.append(f"inputs = {inputs('')}")
        lines.append(f"shapes = {_tuple(list(map(_dims, self.axes.values())))}")
        return "\n".join((*lines, *self._exporting(f"{example}, dynamic_shapes=shapes")))

    def _exporting(self, arguments: str) -> list[str]:
        line = f"program = torch.export.export(model, {arguments})"
        is_annotated = any(_ANNOTATE in each for each in self.body)
        return (
            ["with torch.fx.traceback.preserve_node_meta():", f"    {line}"]
            if is_annotated
            else [line]
        )


class Cutter:
    """Makes fragments of one exported program.

    Args:
        example: The flat inputs that the program was exported with.
        failing: The flat inputs on which it fails.

    Attributes:
        calls: The ops that can be left out. A quantise op is kept or dropped with the op that it
            serves.
    """

    def __init__(self, program: ExportedProgram, example: list[Any], failing: list[Any]) -> None:
        every = [node for node in program.graph.nodes if nodes.is_op(node)]
        self.calls = [node for node in every if not quantized.is_plumbing(node)] or every
        self._program, self._constants = program, quantized.constants_of(program)
        self._parameters = program.graph_signature.inputs_to_parameters
        self._failing = _Values(program, failing)
        are_alike = list(map(nodes.value_text, example)) == list(map(nodes.value_text, failing))
        self._example = self._failing if are_alike else _Values(program, example)

    def fragment(self, calls: Collection[Node]) -> Fragment:
        """The fragment of these ops. Values that cross its border become inputs and outputs."""
        kept = _with_quantize_ops(calls)
        own = dict.fromkeys(n for n in self._program.graph.nodes if nodes.producer(n) in kept)
        sources = (each for node in own for each in node.all_input_nodes if each not in own)
        read = [each for each in dict.fromkeys(sources) if each.op != "get_attr"]
        example, failing = self._example.of(read, own), self._failing.of(read, own)
        names = {node: node.name for node in own}
        tensors, stored, axes = {}, {}, {}
        for node, value in example.items():
            if not isinstance(value, torch.Tensor):
                names[node] = _literal(value)
            elif node in self._constants:
                names[node], tensors[node.name] = f"self.{node.name}", _dense(value)
                stored[node.name] = node.name in self._parameters and value.is_floating_point()
            else:
                names[node], tensors[node.name] = node.name, _dense(value)
                axes[node.name] = _dynamic_axes(node)
                if self._example is not self._failing:
                    tensors[_OTHER + node.name] = _dense(failing[node])
        outputs = [node for node in own if _is_output(node, own)]
        body = _statements([n for n in own if n.users or nodes.is_op(n)], names)
        body.append(f"return {_tuple([node.name for node in outputs])}")
        return Fragment(tuple(body), tensors, stored, axes)


class _Values:
    """Computes and caches the values of a program's nodes in eager.

    A fragment is most often part of the one before, so the cache usually serves.
    """

    def __init__(self, program: ExportedProgram, inputs: list[Any]) -> None:
        self._program, self._inputs = program, inputs
        self._known: dict[Node, Any] = {}

    def of(self, wanted: list[Node], likely: Collection[Node]) -> dict[Node, Any]:
        if not all(node in self._known for node in wanted):
            self._known = node_values(self._program, self._inputs, {*wanted, *likely})
        return {node: self._known[node] for node in wanted}


def _with_quantize_ops(calls: Collection[Node]) -> set[Node]:
    """These ops with their quantise and dequantise ops.

    Half of a quantised pattern is lowered differently, and can be wrong for another reason.
    """
    kept, waiting = set(calls), list(calls)
    for node in waiting:
        # The tensors inside a tensor subclass become constants, as it cannot be written as code.
        sources = (
            e for e in node.all_input_nodes if quantized.role(nodes.producer(e)) in _CONVERTING
        )
        is_dequantize = quantized.role(node) == "dequantize"
        readers = (each for each in node.users if not is_dequantize and _rounds_a_result(each))
        fresh = [each for each in (*sources, *readers) if each not in kept]
        kept.update(fresh)
        waiting += fresh
    return kept


def _rounds_a_result(node: Node) -> bool:
    return quantized.role(node) in ("quantize", "dequantize") and not quantized.is_dynamic(node)


def _is_output(node: Node, own: Collection[Node]) -> bool:
    is_read_outside = any(user not in own for user in node.users)
    is_last = not node.users and nodes.is_op(node)
    return isinstance(node.meta.get("val"), torch.Tensor) and (is_read_outside or is_last)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a dense layout. A view as an input would fail for its strides instead."""
    is_last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor if is_last else tensor.contiguous()


def _dynamic_axes(node: Node) -> dict[int, int]:
    sizes = enumerate(node.meta["val"].shape)
    return {at: nodes.bounded_size(size) for at, size in sizes if not isinstance(size, int)}


def _dims(axes: Mapping[int, int]) -> str:
    limits = {at: f"(max={bound})" if 0 < bound < 2**31 else "" for at, bound in axes.items()}
    items = ", ".join(f"{at}: torch.export.Dim.AUTO{limit}" for at, limit in limits.items())
    return f"{{{items}}}" if items else "None"


def _statements(calls: list[Node], names: dict[Node, str]) -> list[str]:
    lines = []
    for node in calls:
        for name, branch in nodes.branches(node):
            lines += _function(name, branch)
        names |= {n: str(n.target) for n in node.all_input_nodes if n.op == "get_attr"}
        arguments = [_literal(each, names) for each in node.args]
        if not nodes.is_op(node):
            lines.append(f"{node.name} = {arguments[0]}[{arguments[1]}]")
            continue
        arguments += (f"{key}={_literal(each, names)}" for key, each in node.kwargs.items())
        statement = f"{node.name} = {_literal(node.target)}({', '.join(arguments)})"
        if annotations := marks.annotations(node):
            lines += [f"with {_ANNOTATE}({annotations!r}):", f"    {statement}"]
        else:
            lines.append(statement)
    return lines


def _function(name: str, branch: GraphModule) -> list[str]:
    graph = branch.graph
    names = {node: node.name for node in graph.nodes}
    body = _statements([node for node in graph.nodes if node.op == "call_function"], names)
    body.append(f"return {_literal(graph.output_node().args[0], names)}")
    parameters = ", ".join(node.name for node in graph.find_nodes(op="placeholder"))
    return [f"def {name}({parameters}):", *(f"    {line}" for line in body)]


def _literal(value: Any, names: Mapping[Node, str] | None = None) -> str:
    if isinstance(value, Node):
        return (names or {})[value]
    if isinstance(value, list | tuple):
        items = [_literal(each, names) for each in value]
        return _tuple(items) if isinstance(value, tuple) else f"[{', '.join(items)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if callable(value):
        from torch.fx.node import _get_qualified_name

        return _get_qualified_name(nodes.aten_target(value)).removeprefix("_")
    return repr(value)


def _tuple(items: list[str]) -> str:
    if len(items) == 1:
        return f"({items[0]},)"
    return f"({', '.join(items)})"
