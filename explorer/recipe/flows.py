"""The PT2E and torchao flows. `run.script()` holds these definitions word for word."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torchao.quantization import (
    FqnToConfig,
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    quantize_,
)
from torchao.quantization.granularity import PerAxis, PerGroup
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    ComposableQuantizer,
    QuantizationAnnotation,
    Quantizer,
)
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer


def is_in(module: str, holders: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{holder}.") for holder in holders)


class LeavingAlone(Quantizer):
    """Another quantiser, kept away from some modules and from arithmetic on integers."""

    def __init__(self, quantizer: Any, modules: Sequence[str]) -> None:
        super().__init__()
        self.quantizer, self.modules = quantizer, modules

    def transform_for_annotation(self, model: GraphModule) -> Any:
        """XNNPACK's makes a float of the 0 in `positions + 0`, which is then no index."""
        on_integers = {node: node.args for node in model.graph.nodes if self._adds_integers(node)}
        model = self.quantizer.transform_for_annotation(model)
        for node in filter(on_integers.__contains__, model.graph.nodes):
            pairs = zip(on_integers[node], node.args, strict=True)
            node.args = tuple(new if isinstance(old, Node) else old for old, new in pairs)
        model.recompile()
        return model

    def _adds_integers(self, node: Node) -> bool:
        value = node.meta.get("val")
        is_integer = isinstance(value, torch.Tensor) and not value.is_floating_point()
        return is_integer and node.target in (torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor)

    def annotate(self, model: GraphModule) -> Any:
        """A quantiser passes over a node that is already annotated."""
        for node in model.graph.nodes:
            paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
            if node.op == "call_function" and any(is_in(path, self.modules) for path in paths):
                node.meta["quantization_annotation"] = QuantizationAnnotation(_annotated=True)
        return self.quantizer.annotate(model)

    def validate(self, model: GraphModule) -> None:
        self.quantizer.validate(model)

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: Any) -> None:
        self.quantizer.prepare_obs_or_fq_callback(model, observers)


def as_call(batch: Any, names: Sequence[str], example: Any) -> Any:
    """A tuple, a dict or a lone tensor, as `(args, kwargs)`. `names` are those of `args`."""
    if isinstance(batch, Mapping):
        leading = names[: len(example[0])]
        keywords = {name: value for name, value in batch.items() if name not in leading}
        return tuple(batch[name] for name in leading if name in batch), example[1] | keywords
    return tuple(batch) if isinstance(batch, list | tuple) else (batch,), example[1]


def exported_like(
    program: ExportedProgram, module: torch.nn.Module, strict: bool = False
) -> ExportedProgram:
    """Export a module with the example and the dynamic axes that `program` has."""
    args, kwargs = program.example_inputs
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    traced = [
        placeholders[s.arg.name].meta.get("val") for s in specs if s.kind.name == "USER_INPUT"
    ]
    shapes = ShapesCollection()
    for example, value in zip(pytree.tree_leaves((args, kwargs)), traced, strict=True):
        sizes = enumerate(value.shape if isinstance(value, torch.Tensor) else ())
        if dynamic := {axis: dim_like(size) for axis, size in sizes if not isinstance(size, int)}:
            shapes[example] = dynamic
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes or None, strict=strict)


def dim_like(size: Any) -> Any:
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    most = int(bounds.upper) if bounds.upper.is_Integer else None
    return Dim.AUTO(min=int(bounds.lower), max=most)


def quantized_by_pt2e(
    program: ExportedProgram,
    quantizer: Any,
    calibration: Iterable[Any] | None = None,
    keep_float: Sequence[str] = (),
    embeddings: bool = False,
) -> ExportedProgram:
    """With no `calibration`, the example stands in for it."""
    if embeddings:
        quantizer = ComposableQuantizer([EmbeddingQuantizer(), quantizer])
    module = program.module()
    # Calibration writes to the model's own state, and the program must start as the model does.
    state = [(buffer, buffer.clone()) for buffer in module.buffers()]
    prepared = prepare_pt2e(module, LeavingAlone(quantizer, keep_float))
    example = program.example_inputs
    signature: Any = program.module_call_graph[0].signature
    with torch.no_grad():
        try:
            for batch in [example[0]] if calibration is None else calibration:
                call = as_call(batch, signature.forward_arg_names or (), example)
                args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, call)
                prepared(*args, **kwargs)
        finally:
            for buffer, start in state:
                if not buffer.equal(start):
                    buffer.copy_(start)
    return exported_like(program, convert_pt2e(prepared))


def int4_in_groups_of_32() -> Any:
    return Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))  # type: ignore[attr-defined]


def quantized_by_torchao(
    program: ExportedProgram,
    model: torch.nn.Module,
    config: Any,
    keep_float: Sequence[str] = (),
    multiple_of: int = 1,
    embeddings: bool = False,
    strict: bool = False,
) -> ExportedProgram:
    """`program` is the float `model`, exported. A linear's width must be a `multiple_of` this."""

    def is_wanted(module: torch.nn.Module, name: str) -> bool:
        # Attention reads its own output projection's weight, and cannot take a quantised one.
        if type(module) is torch.nn.modules.linear.NonDynamicallyQuantizableLinear:
            return False
        fits = isinstance(module, torch.nn.Linear) and module.in_features % multiple_of == 0
        return fits and not is_in(name, keep_float)

    def is_embedding(module: torch.nn.Module, name: str) -> bool:
        return isinstance(module, torch.nn.Embedding) and not is_in(name, keep_float)

    model = copy.deepcopy(model)
    if embeddings:
        quantize_(model, IntxWeightOnlyConfig(torch.int8, PerAxis(0)), is_embedding)
    if isinstance(config, FqnToConfig):
        config = copy.deepcopy(config)
        for name in [*config.fqn_to_config, *dict(model.named_modules())]:
            if is_in(name, keep_float):
                config.fqn_to_config[name] = None
        quantize_(model, config, None)
    else:
        quantize_(model, config, is_wanted)
    return exported_like(program, model, strict)
