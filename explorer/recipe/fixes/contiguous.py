"""`contiguous:OP`: gives an op contiguous tensors, for a kernel that reads no other order."""

from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.recipe.editing import calls_of, insert_call, retraced, tensor_arguments, without_views
from explorer.recipe.fixes.fix import OpsFix
from explorer.recipe.reexport import with_guards_of


def contiguous(program: ExportedProgram, ops: list[Any]) -> ExportedProgram:
    """Give each call of these ops contiguous tensors. A parameter is stored contiguous."""
    result = without_views(program)
    for call in calls_of(result, ops):
        for given in (e for e in tensor_arguments(call) if not e.meta["val"].is_contiguous()):
            if name := result.graph_signature.inputs_to_parameters.get(given.name):
                old = result.state_dict[name]
                new = torch.nn.Parameter(old.detach().contiguous(), old.requires_grad)
                result.state_dict[name] = new
                given.meta["val"] = given.meta["val"].fake_mode.from_tensor(new, static_shapes=True)
                continue
            with call.graph.inserting_before(call):
                copy = insert_call(call, torch.ops.aten.contiguous.default, given)
            call.replace_input_with(given, copy)
    return with_guards_of(program, retraced(result))


class Contiguous(OpsFix):
    """Runs `contiguous`."""

    name, rewrite = "contiguous", contiguous
    exact = True
