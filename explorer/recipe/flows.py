"""The PT2E and torchao flows. `run.script()` holds these definitions word for word."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import UserError
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.dynamic_shapes import _IntWrapper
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
    """Export a module with the example, the dynamic inputs and the guards that `program` has."""
    args, kwargs = program.example_inputs
    try:
        shapes = dynamic_shapes_of(program, module, by_name=True)
        again = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)
    except UserError:
        # A named axis allows no guards, so export inferred these relations, and will again.
        shapes = dynamic_shapes_of(program, module, by_name=False)
        again = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)
    return with_guards_of(program, again)


def with_guards_of(program: ExportedProgram, derived: ExportedProgram) -> ExportedProgram:
    """A graph no longer holds the branches that were taken in tracing it. Only its guards do."""
    derived._guards_code = list(dict.fromkeys((*program._guards_code, *derived._guards_code)))
    return derived


def dynamic_shapes_of(program: ExportedProgram, module: torch.nn.Module, by_name: bool) -> Any:
    """The `dynamic_shapes` that give a module the program's dynamic axes and integers.

    With `by_name`, an axis has a name where `Dim.AUTO` would lose something: its tie to another
    axis, its step, or a least size under 2.
    """
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    traced = [
        placeholders[s.arg.name].meta.get("val") for s in specs if s.kind.name == "USER_INPUT"
    ]
    sizes = [size for value in traced for size in getattr(value, "shape", ()) if is_dynamic(size)]
    named = named_dims(program, sizes) if by_name else {}
    leaves, structure = pytree.tree_flatten(program.example_inputs)
    shapes = ShapesCollection()
    for at, value in enumerate(traced):
        if is_dynamic(value):
            leaves[at] = _IntWrapper(leaves[at])
            shapes[leaves[at]] = Dim.AUTO(**bounds_of(program, value))
        elif isinstance(value, torch.Tensor):
            # An example may be given twice, and its shapes are looked up by identity.
            leaves[at] = leaves[at].detach()
            shape: Any = value.shape
            for axis, size in enumerate(shape):
                if is_dynamic(size):
                    automatic = Dim.AUTO(**bounds_of(program, size))
                    shapes[leaves[at]][axis] = named.get(size.node.expr, automatic)
    return shapes.dynamic_shapes(module, *structure.unflatten(leaves)) if shapes else None


def is_dynamic(size: Any) -> Any:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def named_dims(program: ExportedProgram, sizes: Sequence[Any]) -> dict[Any, Any]:
    """A `Dim` for each of these sizes that needs a name, by its expression."""
    roots: dict[Any, Any] = {}
    found = {}
    for size in sizes:
        expression, bounds = size.node.expr, bounds_of(program, size)
        root = next(iter(expression.free_symbols))
        offset, step = expression.subs(root, 0), expression.coeff(root)
        if not (offset.is_Integer and step.is_Integer and expression == step * root + offset):
            continue
        is_tied = sum(root in each.node.expr.free_symbols for each in sizes) > 1
        if step < 1 or not (is_tied or expression != root or bounds["min"] < 2):
            continue
        offset, step = int(offset), int(step)
        ends = {name: end and (end - offset) // step for name, end in bounds.items()}
        dim = roots.setdefault(root, Dim(str(root), **ends))
        scaled = dim if step == 1 else step * dim
        found[expression] = scaled + offset if offset else scaled
    return found


def bounds_of(program: ExportedProgram, size: Any) -> dict[str, Any]:
    """The range that was declared for a size. The one that it was traced with starts at 2."""
    expression = size.node.expr
    bounds = program.range_constraints.get(expression) or size.node.shape_env.bound_sympy(
        expression
    )
    ends = {"min": bounds.lower, "max": bounds.upper}
    return {name: int(end) if end.is_Integer else None for name, end in ends.items()}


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
