"""Reads a serialised TOSA graph, and runs one in TOSA's reference model."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tosa_reference_model
from torch.export import ExportedProgram
from tosa.Attribute import Attribute
from tosa.DType import DType
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

from explorer.backends import Line

_OPS, _DTYPES, _ATTRIBUTES = (
    {number: name for name, number in vars(kind).items() if isinstance(number, int)}
    for kind in (Op, DType, Attribute)
)


@dataclass(frozen=True)
class Graph:
    """A TOSA graph.

    Attributes:
        lines: Its inputs, operators and outputs, without the constants.
        blocks: The operators of each block by their positions, which is how Vela names them.
    """

    lines: list[Line]
    blocks: list[dict[int, Line]]
    inputs: list[str]


@dataclass(frozen=True)
class Signature:
    """A partition's tensors. TOSA has each one's axes in the order that they lie in memory.

    Attributes:
        inputs: The memory order of each, by name.
        outputs: The shape and the memory order of each.
    """

    inputs: dict[str, tuple[int, ...]]
    outputs: list[tuple[tuple[int, ...], tuple[int, ...]]]


def signature_of(program: ExportedProgram) -> Signature:
    """The signature of a partition's program, before Arm's passes."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    given, returned = program.graph_signature.user_inputs, program.graph_signature.user_outputs
    outputs: list[Any] = [values[name] for name in returned]
    return Signature(
        {str(name): _order(values[name]) for name in given},
        [(tuple(each.shape), _order(each)) for each in outputs],
    )


def _order(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.dim_order())


def _each(table: Any, field: str) -> list[Any]:
    """A flatbuffer's vector, as a list."""
    return [getattr(table, field)(at) for at in range(getattr(table, f"{field}Length")())]


def _names(table: Any, field: str) -> list[str]:
    return [name.decode() for name in _each(table, field)]


def read(flatbuffer: bytes, makers: Mapping[str, tuple[int, ...]]) -> Graph:
    """The graph in these bytes. `makers` has the ids of the edge ops behind each tensor."""
    regions = _each(TosaGraph.GetRootAs(flatbuffer), "Regions")
    blocks = [block for region in regions for block in _each(region, "Blocks")]
    lines, operators = [], []
    for block in blocks:
        types = {each.Name().decode(): _type(each) for each in _each(block, "Tensors")}
        operators.append(dict(_operators(block, types, makers)))
        lines += [Line(name, "input", "", types[name], ()) for name in _names(block, "Inputs")]
        lines += operators[-1].values()
        lines.append(Line("return", "output", ", ".join(_names(block, "Outputs")), "", ()))
    return Graph(lines, operators, _names(blocks[0], "Inputs"))


def _type(tensor: Any) -> str:
    return f"{_DTYPES[tensor.Type()].lower()}{_each(tensor, 'Shape')}"


def _operators(
    block: Any, types: dict[str, str], makers: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[int, Line]]:
    constants: dict[str, str] = {}
    for at, operator in enumerate(_each(block, "Operators")):
        kind, outputs = _OPS[operator.Op()], _names(operator, "Outputs")
        if kind.startswith("CONST"):
            constants.update((name, f"const {types.get(name, 'shape')}") for name in outputs)
            continue
        inputs = (constants.get(name, name) for name in _names(operator, "Inputs"))
        arguments = ", ".join((*inputs, *_attributes(operator)))
        value = ", ".join(types.get(name, "shape") for name in outputs)
        ids = next((makers[name] for name in outputs if name in makers), ())
        yield at, Line(", ".join(outputs), kind, arguments, value, (), ids)


def _attributes(operator: Any) -> Iterator[str]:
    """An operator's lists of sizes and axes, such as `stride=[2, 2]`."""
    if (table := operator.Attribute()) is None:
        return
    name = _ATTRIBUTES[operator.AttributeType()]
    attribute = getattr(importlib.import_module(f"tosa.{name}"), name)()
    attribute.Init(table.Bytes, table.Pos)
    for field in ("Kernel", "Stride", "Pad", "OutPad", "Dilation", "Perms"):
        if hasattr(attribute, field):
            yield f"{field.lower()}={_each(attribute, field)}"
    if hasattr(attribute, "Axis"):
        yield f"axis={attribute.Axis()}"


def run(flatbuffer: bytes, names: list[str], signature: Signature, inputs: list[Any]) -> list[Any]:
    """A partition's outputs for these inputs, of which its TOSA graph takes those in `names`."""
    given = dict(zip(signature.inputs, inputs, strict=True))
    in_memory = (given[name].detach().permute(signature.inputs[name]) for name in names)
    outputs, status = tosa_reference_model.run(
        flatbuffer, [e.contiguous().numpy() for e in in_memory]
    )
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise ValueError(f"TOSA's reference model ended with {status}")
    return [
        torch.tensor(array).reshape([shape[at] for at in order]).permute(np.argsort(order).tolist())
        for array, (shape, order) in zip(outputs, signature.outputs, strict=True)
    ]
