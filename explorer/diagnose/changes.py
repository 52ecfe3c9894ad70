"""The general changes that are tried on an op, whether it fails or is only not delegated."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from explorer.diagnose.case import Case
from explorer.fx import nodes
from explorer.recipe.editing import tensor_arguments
from explorer.recipe.fixes.contiguous import Contiguous
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.fixes.plain_dtypes import PlainDtypes, plain_dtype
from explorer.recipe.fixes.set_option import SetOption
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record
from explorer.util import units


@dataclass(frozen=True)
class Change:
    """A fix to try, with what to say if it helps.

    Attributes:
        only_if: What the fault then depends on, such as "in bfloat16".
        by_hand: The same change, as the user would make it in the model or the script.
    """

    fix: Fix
    only_if: str
    by_hand: str
    advice: str


def _arguments(call: Node) -> dict[str, torch.Tensor]:
    """An ATen op's tensors by name. Any other call has none that a fix could change."""
    if not nodes.op_name(call.target).startswith("aten."):
        return {}
    names = nodes.argument_names(call)
    return {names.get(each, "input"): each.meta["val"] for each in tensor_arguments(call)}


def to_contiguous(call: Node) -> Iterator[Change]:
    """The change that makes a call's tensors contiguous, if any is not."""
    if strided := {name: e for name, e in _arguments(call).items() if not e.is_contiguous()}:
        which = units.listing([f"`{n}` is {_memory_order(each)}" for n, each in strided.items()])
        yield Change(
            Contiguous.of([nodes.op_name(call.target)]),
            f"when its {which}",
            f"By hand, call `.contiguous()` on {'them' if len(strided) > 1 else 'it'} there.",
            "The fix gives that op contiguous tensors",
        )


def _memory_order(tensor: torch.Tensor) -> str:
    is_last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return "channels-last" if is_last else "not contiguous"


def to_plain_dtypes(call: Node, record: Record) -> Iterator[Change]:
    """The change that computes a call in float32 and int64, if it has other dtypes."""
    unusual = {e.dtype for e in _arguments(call).values() if e.dtype != plain_dtype(e.dtype)}
    if unusual and not record.quantization:
        new = sorted({nodes.dtype_name(plain_dtype(each)) for each in unusual})
        casts = " or ".join(f"`.to(torch.{each})`" for each in new)
        yield Change(
            PlainDtypes.of([nodes.op_name(call.target)]),
            f"in {units.listing(sorted(map(nodes.dtype_name, unusual)))}",
            f"By hand, convert its inputs with {casts}, and its result back.",
            f"The fix computes that op in {units.listing(new)}",
        )


def to_switches(
    recipe: Recipe, backends: Collection[str], *, for_tagging: bool = False
) -> Iterator[Change]:
    """The other value of each of these backends' switches, or of those that decide tagging."""
    for choice in (e for e in recipe.choices if e.backend.name in backends and not e.given):
        for option in choice.backend.options():
            is_wanted = not for_tagging or option.name in choice.backend.tagging_options
            if is_wanted and option.kind == "bool" and not option.no_effect:
                was = bool(choice.options.get(option.name, option.default))
                yield Change(
                    SetOption(f"{option.name}={str(not was).lower()}"),
                    f"with `{option.name}={was}`",
                    "",
                    f"The fix sets that option to {not was}",
                )


def can_fix_sizes(case: Case) -> bool:
    """Whether the model has dynamic axes, and examples at whose sizes to fix them."""
    has_examples = case.artefacts.programs.keys() <= case.workload.examples.keys()
    return has_examples and any(each.axes for each in case.record.inputs)
