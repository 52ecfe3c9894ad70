"""The PT2E and torchao quantisation flows, and the second export that they and some fixes need.

`run.script()` pastes these definitions into the user's script, docstrings included.
"""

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
    """Whether the module at this path is one of `holders`, or is inside one."""
    return any(f"{module}.".startswith(f"{holder}.") for holder in holders)


class LeavingAlone(Quantizer):
    """Wraps a quantiser, and keeps it away from `modules` and from arithmetic on integers."""

    def __init__(self, quantizer: Any, modules: Sequence[str]) -> None:
        super().__init__()
        self.quantizer, self.modules = quantizer, modules

    def transform_for_annotation(self, model: GraphModule) -> Any:
        """Run the quantiser's transform, and put back the integer scalars that it replaced.

        XNNPACK's quantiser makes a float of the 0 in `positions + 0`, whose result is then not a
        valid index.
        """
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
        """Run the quantiser with the nodes of `modules` marked as annotated, so it skips them."""
        for node in model.graph.nodes:
            paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
            if node.op == "call_function" and any(is_in(path, self.modules) for path in paths):
                node.meta["quantization_annotation"] = QuantizationAnnotation(_annotated=True)
        return self.quantizer.annotate(model)

    def validate(self, model: GraphModule) -> None:
        """Run the wrapped quantiser's validation."""
        self.quantizer.validate(model)

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: Any) -> None:
        """Pass the observers on to the wrapped quantiser."""
        self.quantizer.prepare_obs_or_fq_callback(model, observers)


def as_call(batch: Any, names: Sequence[str], example: Any) -> Any:
    """Turn a calibration batch, which is a tuple, a dict or one tensor, into `(args, kwargs)`.

    `names` are the positional arguments' names. The `example` call supplies missing keywords.
    """
    if isinstance(batch, Mapping):
        leading = names[: len(example[0])]
        keywords = {name: value for name, value in batch.items() if name not in leading}
        return tuple(batch[name] for name in leading if name in batch), example[1] | keywords
    return tuple(batch) if isinstance(batch, list | tuple) else (batch,), example[1]


def exported_like(
    program: ExportedProgram, module: torch.nn.Module, strict: bool = False
) -> ExportedProgram:
    """Export a module with the example, the dynamic inputs and the guards that `program` has."""
    from torch._dynamo.exc import UserError

    args, kwargs = program.example_inputs
    try:
        shapes = dynamic_shapes_of(program, module, by_name=True)
        again = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)
    except UserError:
        # A named `Dim` allows no guards. With `Dim.AUTO`, export infers the same relations again.
        shapes = dynamic_shapes_of(program, module, by_name=False)
        again = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)
    return with_guards_of(program, again)


def with_guards_of(program: ExportedProgram, derived: ExportedProgram) -> ExportedProgram:
    """Copy the input guards of `program` to `derived`, a program made from it, and return that.

    A graph does not hold the branches that were taken in tracing it. Only its guards do.
    """
    derived._guards_code = list(dict.fromkeys((*program._guards_code, *derived._guards_code)))
    return derived


def dynamic_shapes_of(program: ExportedProgram, module: torch.nn.Module, by_name: bool) -> Any:
    """The `dynamic_shapes` that give a module the program's dynamic axes and integers.

    With `by_name`, an axis gets a named `Dim` where `Dim.AUTO` would lose something: its relation
    to another axis, its step, or a minimum under 2.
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
            from torch.export.dynamic_shapes import _IntWrapper

            leaves[at] = _IntWrapper(leaves[at])
            shapes[leaves[at]] = Dim.AUTO(**bounds_of(program, value))
        elif isinstance(value, torch.Tensor):
            # Shapes are looked up by identity, and one tensor may be passed for two inputs.
            leaves[at] = leaves[at].detach()
            shape: Any = value.shape
            for axis, size in enumerate(shape):
                if is_dynamic(size):
                    automatic = Dim.AUTO(**bounds_of(program, size))
                    shapes[leaves[at]][axis] = named.get(size.node.expr, automatic)
    return shapes.dynamic_shapes(module, *structure.unflatten(leaves)) if shapes else None


def is_dynamic(size: Any) -> Any:
    """Whether a size is symbolic, and was not specialised to a number."""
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
    """The `min` and `max` that were declared for a size. Its traced range always starts at 2."""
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
    """Prepare, calibrate and convert a program with a PT2E quantiser, and export it again.

    With no `calibration`, the example input is used. The modules in `keep_float` are not quantised.
    With `embeddings`, embedding tables are quantised too.
    """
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
    """The torchao config for `8da4w`: dynamic int8 activations, int4 weights in groups of 32."""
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
    """Quantise a copy of `model` with a torchao config, and export it as `program` was exported.

    The modules in `keep_float` are not quantised, nor is a linear layer whose input width is not a
    multiple of `multiple_of`. With `embeddings`, embedding tables become int8 too.
    """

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
