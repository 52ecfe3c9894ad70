"""Exports a quantised module again, with the dynamic axes and guards that its program had."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree


def exported_like(
    program: ExportedProgram, module: torch.nn.Module, strict: bool = False
) -> tuple[ExportedProgram, Any]:
    """Export a module as `program` was. Returns the new program, and its `dynamic_shapes`."""
    from torch._dynamo.exc import UserError

    args, kwargs = program.example_inputs
    try:
        shapes = dynamic_shapes_of(program, module, by_name=True)
        again = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)
    except UserError:
        # A named `Dim` allows no guards. With `Dim.AUTO`, export infers the same relations again.
        shapes = dynamic_shapes_of(program, module, by_name=False)
        again = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)
    return with_guards_of(program, again), shapes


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
