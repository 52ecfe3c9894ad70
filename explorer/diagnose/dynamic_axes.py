"""Explains an export that fails on a dynamic axis, and finds a `Dim` or an example that passes."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.export import dynamic_shapes as upstream
from torch.utils import _pytree as pytree

from explorer.capture.export_lines import SPECIALISED
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, Record
from explorer.sources.workload import Workload
from explorer.util import units

# Exports a changed workload. Its first argument names the change, for `run.experiments`.
Export = Callable[[str, Workload], Record]
_OF_ONE = re.compile(r"0/1 specialized due to hint of 1|specialized it to be a constant \(1\)")
_GUARD = re.compile(r"satisfy the generated guard (.*?)\.?$", re.MULTILINE)
_EQUAL = re.compile(r"values of (\w+) = .*? and (\w+) = .*? must always be (equal|related)")
_SOURCE = r"L\[[^ ]*?\.size\(\)\[\d+\]"
_SUGGESTED = re.compile(r"^\s*(\w+ = .*)$", re.MULTILINE)


def explained(failure: Failure, workload: Workload, export: Export) -> Failure | None:
    """The failure with its cause and tested advice, or None if no dynamic axis is the cause.

    The workload has only `forward`, and `export` exports a changed copy of it.
    """
    raised = failure.message
    if _OF_ONE.search(raised) and (found := _example_of_one(failure, workload, export)):
        return found
    if match := SPECIALISED.search(raised):
        lead = f"`{match[1]}` was specialised to {match[2]}: the model needs that axis fixed."
        return failure.restated(lead, "specialised_axis", None)
    if "Constraints violated" not in raised:
        return None
    return failure.restated(_rule(raised), "violated_dim", _other_dims(raised, workload, export))


def _example_of_one(failure: Failure, workload: Workload, export: Export) -> Failure | None:
    """The failure blamed on an example of length 1, or None if a longer one is specialised too."""
    doubled = _with_axes_doubled(workload)
    attempt = export("an example of length 2", doubled).failure
    if attempt and (SPECIALISED.search(attempt.message) or doubled.error_on_example()):
        return None
    lead = "The example has length 1 on a dynamic axis, and export makes such an axis static."
    advice = "Give an example with 2 or more on that axis; the program can still be given 1."
    outcome = f"export then stops at: {attempt.headline}" if attempt else "the model exports."
    tried = Suggestion(f"{advice} Tried with 2: {outcome}", tried=True)
    return failure.restated(lead, "example_of_one", tried)


def _with_axes_doubled(workload: Workload) -> Workload:
    """The workload with its example repeated along each dynamic axis that has length 1."""
    (args, kwargs), shapes = workload.examples["forward"], _declared(workload)
    inputs = upstream._combine_args(workload.module, args, kwargs)  # type: ignore[arg-type]
    repeats: dict[int, list[int]] = {}

    def note(path: Any, tensor: Any, axes: Any) -> None:
        if isinstance(tensor, torch.Tensor) and axes:
            repeats[id(tensor)] = counts = [1] * tensor.dim()
            for axis, dim in axes.items() if isinstance(axes, dict) else enumerate(axes):
                if tensor.shape[axis] == 1 and _is_dynamic(dim):
                    counts[axis] = 2

    laid_out = inputs if isinstance(shapes, dict) else type(shapes)(inputs.values())
    upstream._tree_map_with_path(note, laid_out, shapes, tree_name="inputs")
    example = pytree.tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.repeat(repeats[id(tensor)]) if id(tensor) in repeats else tensor,
        (args, kwargs),
    )
    return workload.variant(examples={"forward": example})


def _declared(workload: Workload) -> Any:
    shapes = workload.dynamic_shapes.get("forward")
    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        return shapes.dynamic_shapes(workload.module, *workload.examples["forward"])
    return shapes


def _is_dynamic(dim: Any) -> bool:
    return not (dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC)


def _rule(raised: str) -> str:
    """Words for the constraint that the model puts on its sizes, from torch's error."""
    if match := _EQUAL.search(raised):
        names = f"`{match[2]}` and `{match[1]}`"
        return f"The model needs {names} to be {match[3]}, and they are declared as independent."
    if not (match := _GUARD.search(raised)):
        return "The model does not allow every size that `dynamic_shapes` declares."
    guard = match[1]
    for name, source in re.findall(rf"(\w+) = ({_SOURCE})", raised):
        guard = guard.replace(source, name)
    guard = re.sub(r"L\['(\w+)'\]", r"\1", guard)
    return f"The model needs `{guard}`, which does not hold for every size that is declared."


def _other_dims(raised: str, workload: Workload, export: Export) -> Suggestion:
    """Advise the `Dim`s that torch suggests if they export, or else `Dim.AUTO` if that does."""
    shapes, otherwise = _declared(workload), "write this line so that it takes any size"
    if dims := _SUGGESTED.findall(raised.partition("Suggested fixes:")[2].partition("\n\n")[0]):
        suggested = "\n".join(("Suggested fixes:", *dims))
        refined = upstream.refine_dynamic_shapes_from_suggested_fixes(suggested, shapes)
        declared = workload.variant(dynamic_shapes={"forward": refined})
        if not export(", ".join(dims), declared).failure:
            written = units.listing([f"`{each}`" for each in dims], len(dims))
            return Suggestion(f"Declare {written} (tried: it exports), or {otherwise}.", tried=True)
    automatic = pytree.tree_map(_automatic, shapes)
    found = export("Dim.AUTO", workload.variant(dynamic_shapes={"forward": automatic}))
    if not found.failure and any(each.axes for each in found.inputs):
        return Suggestion(
            "Declare the axes as `Dim.AUTO(max=...)`, which accepts the model's own rule (tried: "
            f"it exports, and is right only for sizes that keep that rule), or {otherwise}.",
            tried=True,
        )
    return Suggestion(f"Export that axis at a fixed length, or {otherwise}.")


def _automatic(dim: Any) -> Any:
    if not isinstance(dim, torch.export.Dim):
        return dim
    return torch.export.Dim.AUTO(max=dim.max if isinstance(dim.max, int) else None)
