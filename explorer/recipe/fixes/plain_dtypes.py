"""`plain_dtypes:OP`: computes an op in float32 and int64, for a kernel that takes no other."""

import re
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.recipe.editing import calls_of, insert_call, retraced, tensor_arguments
from explorer.recipe.fixes.fix import OpsFix
from explorer.recipe.fixes.fold_constants import FoldConstantsFix
from explorer.recipe.recipe import Recipe
from explorer.recipe.reexport import with_guards_of


def plain_dtype(dtype: torch.dtype) -> torch.dtype:
    """float32 for floats and int64 for integers, which nearly every kernel takes."""
    if dtype.is_complex or dtype == torch.bool:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


def plain_dtypes(program: ExportedProgram, ops: list[Any]) -> ExportedProgram:
    """Compute each call of these ops in float32 and int64, and convert its results back."""
    result, to = retraced(program), torch.ops.aten.to.dtype
    for call in calls_of(result, ops):
        for given in tensor_arguments(call):
            with call.graph.inserting_before(call):
                cast = insert_call(call, to, given, plain_dtype(given.meta["val"].dtype))
            call.replace_input_with(given, cast)
        for output in [call] if torch.is_tensor(call.meta["val"]) else list(call.users):
            users = list(output.users)
            with call.graph.inserting_after(output):
                back = insert_call(call, to, output, output.meta["val"].dtype)
            for user in users:
                user.replace_input_with(output, back)
            result.graph_signature.replace_all_uses(output.name, back.name)
    return with_guards_of(program, retraced(result))


class PlainDtypes(OpsFix):
    """Runs `plain_dtypes`. It rounds a float64, and an integer overflows elsewhere."""

    name, rewrite = "plain_dtypes", plain_dtypes
    exact = False

    def apply(self, recipe: Recipe) -> Recipe:
        recipe = super().apply(recipe)
        # A delegate takes these ops only if their weight is stored, and not converted on each call.
        has_weight = any(re.search(r"conv|\.linear|mm\.", each) for each in self.op_names)
        return FoldConstantsFix().apply(recipe) if has_weight else recipe
