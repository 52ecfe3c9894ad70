"""The steps of the PT2E and torchao quantisation flows.

`run.script()` pastes those that a model needs into the user's script, docstrings included.
"""

import copy
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import FqnToConfig, IntxWeightOnlyConfig, PerAxis, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation


def is_in(module: str, holders: Sequence[str]) -> bool:
    """Whether the module at this path is one of `holders`, or is inside one."""
    return any(f"{module}.".startswith(f"{holder}.") for holder in holders)


def is_from(node: Node, modules: Sequence[str]) -> bool:
    """Whether a call was made inside one of these modules."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return any(is_in(path.removeprefix("forward.__self__."), modules) for path in paths)


def keep_float(module: GraphModule, modules: Sequence[str]) -> None:
    """Mark the calls of these modules as annotated already, so that the quantiser skips them."""
    for node in module.graph.nodes:
        if node.op == "call_function" and is_from(node, modules):
            node.meta["quantization_annotation"] = QuantizationAnnotation(_annotated=True)


def has_integer_scalar(node: Node) -> bool:
    """Whether a call adds a number to a tensor of integers, or multiplies it by one."""
    is_arithmetic = node.target in (torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor)
    return is_arithmetic and type(node.args[1]) is int and not node.meta["val"].is_floating_point()


def keep_integers(module: GraphModule) -> None:
    """Hide integer arithmetic from the quantiser, which makes a float of the 1 in `index + 1`."""
    for node in filter(has_integer_scalar, module.graph.nodes):
        node.target = node.target.overloadpacket.Scalar
    module.recompile()


def as_call(batch: Any, names: Sequence[str], example: Any) -> Any:
    """Turn a calibration batch, which is a tuple, a dict or one tensor, into `(args, kwargs)`.

    `names` are the positional arguments' names. The `example` call supplies missing keywords.
    If it passes its only argument by keyword, so does the result.
    """
    if isinstance(batch, Mapping):
        leading = names[: len(example[0])]
        keywords = {name: value for name, value in batch.items() if name not in leading}
        return tuple(batch[name] for name in leading if name in batch), example[1] | keywords
    args = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
    if not example[0] and len(args) == len(example[1]) == 1:
        return (), dict(zip(example[1], args, strict=True))
    return args, example[1]


def convert_with_state(prepared: GraphModule, state: Collection[str]) -> GraphModule:
    """Run `convert_pt2e`, which would freeze any of these buffers that it sees no `copy_` to."""
    graph, copy_ = prepared.graph, torch.ops.aten.copy_.default
    with graph.inserting_before(graph.output_node()):
        for buffer in graph.find_nodes(op="get_attr"):
            if buffer.target in state:
                graph.call_function(copy_, (buffer, buffer))
    converted: GraphModule = convert_pt2e(prepared)
    for node in converted.graph.find_nodes(op="call_function", target=copy_):
        if node.args[0] is node.args[1]:
            converted.graph.erase_node(node)
    converted.recompile()
    return converted


def int8_rows() -> Any:
    """The torchao config for an embedding: int8, with a scale for each row."""
    return IntxWeightOnlyConfig(torch.int8, PerAxis(0))


def quantize_modules(
    model: torch.nn.Module, config: Any, keep_float: Sequence[str] = (), embeddings: bool = False
) -> None:
    """Quantise a model's linear layers in place, but for those in `keep_float`."""

    def is_linear(module: torch.nn.Module, name: str) -> bool:
        # Attention reads its own output projection's weight, and cannot take a quantised one.
        in_attention = type(module) is torch.nn.modules.linear.NonDynamicallyQuantizableLinear
        is_wanted = isinstance(module, torch.nn.Linear) and not in_attention
        return is_wanted and not is_in(name, keep_float)

    def is_embedding(module: torch.nn.Module, name: str) -> bool:
        return isinstance(module, torch.nn.Embedding) and not is_in(name, keep_float)

    if embeddings:
        quantize_(model, int8_rows(), is_embedding)
    if not isinstance(config, FqnToConfig):
        quantize_(model, config, is_linear)
        return
    config = copy.deepcopy(config)
    for name in [*config.fqn_to_config, *dict(model.named_modules())]:
        if is_in(name, keep_float):
            config.fqn_to_config[name] = None
    quantize_(model, config, None)


def quantize_graph(
    module: GraphModule,
    config: Any,
    keep_float: Sequence[str] = (),
    multiple_of: int = 1,
    embeddings: bool = False,
) -> None:
    """Quantise the weights of an exported graph's linear layers in place, with a torchao config."""
    aten, graph = torch.ops.aten, module.graph
    for node in list(graph.nodes):
        is_table = embeddings and node.target == aten.embedding.default
        if not (is_table or node.target == aten.linear.default) or is_from(node, keep_float):
            continue
        stored = node.args[0 if is_table else 1]
        if stored.op != "get_attr" or (not is_table and stored.meta["val"].size(-1) % multiple_of):
            continue
        # torchao works on modules. A tied weight needs a second name for its second form.
        layer = torch.nn.Linear(1, 1, bias=False, device="meta")
        layer.weight = torch.nn.Parameter(operator.attrgetter(stored.target)(module), False)
        quantize_(layer, int8_rows() if is_table else config)
        is_tied = len(stored.users) > 1
        path = f"{stored.target}_{node.name}" if is_tied else stored.target
        holder, _, name = path.rpartition(".")
        setattr(module.get_submodule(holder), name, layer.weight)
        # A quantised weight knows the functions, and not the ops.
        node.target = torch.nn.functional.linear
        if is_table:
            node.target, node.args = torch.nn.functional.embedding, (node.args[1], stored)
        if is_tied:
            with graph.inserting_before(node):
                node.replace_input_with(stored, graph.get_attr(path))
    module.recompile()
