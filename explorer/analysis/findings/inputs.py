"""Findings about the inputs that a model was exported with, or was checked on."""

import re
from collections.abc import Iterator

from explorer.analysis.findings.finding import Finding
from explorer.analysis.findings.remedy import Remedy
from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.generated import SizeGuard
from explorer.record.measurements import input_name

_ADVICE = {
    "bound": "Give the axis a maximum when you export: `torch.export.Dim('length', max=...)`.",
    "memory_order": (
        "Pass the input in the exported order (`.contiguous()`), or export with an example laid "
        "out as your real inputs are."
    ),
    "signature": "Export with inputs like the real ones; mark axes that vary in `dynamic_shapes`.",
    "example_order": (
        "Call `.contiguous()` on the example: most kernels take only contiguous or channels-last "
        "tensors."
    ),
    "repeated": "Export with a tensor of its own for each input: `.clone()` one of them.",
}


def find(index: Index) -> Iterator[Finding]:
    record = index.record
    for mismatch in {(each.kind, each.symbol): each for each in record.mismatches}.values():
        name = input_name(mismatch.input, generated=mismatch.generated)
        yield Finding(
            kind=f"input_{mismatch.kind}",
            severity="error",
            message=f"In {name}, {mismatch.message}.",
            remedy=Remedy(_ADVICE[mismatch.kind]),
        )
    blamed = {each.kind for each in record.mismatches}
    for each in record.inputs:
        if each.same_as and "repeated" not in blamed:
            yield _warning(
                "repeated",
                f"The example passes one tensor twice, as `{each.same_as}` and `{each.name}`. "
                "Export takes them for one input, so the program is wrong whenever they differ.",
            )
        if each.has_unusual_order and "example_order" not in blamed:
            yield _warning(
                "example_order",
                f"The example's `{each.name}` is stored in axis order {list(each.dim_order or ())}"
                ". The program reads every input that way, so a contiguous one is misread.",
            )


def unserved_sizes(index: Index) -> Iterator[Finding]:
    """Sizes that a dynamic axis was meant to take, and that the program gets wrong or refuses."""
    record = index.record
    for guard in (each for each in record.size_guards if each.outcome == "untried"):
        yield Finding(
            kind="size_guard",
            severity="warning",
            message=f"{guard} At other sizes it may be wrong, with no error.",
            remedy=Remedy(for_guard(guard)),
            file=guard.file,
            line=guard.line,
        )
    capped = {
        (each.method, axis.symbol): f"`{each.name}.shape[{axis.index}]` over {axis.bound}"
        for each in reversed(record.inputs)
        for axis in each.axes
        if axis.bound and axis.declared_upper is None
    }
    if capped and record.program and not any(each.kind == "bound" for each in record.mismatches):
        yield Finding(
            kind="axis_capped",
            severity="warning",
            message=(
                f"The program refuses {units.listing(sorted(set(capped.values())))}: a dynamic "
                "axis with no maximum is capped at the example's length."
            ),
            remedy=Remedy(_ADVICE["bound"]),
        )


def for_guard(guard: SizeGuard) -> str:
    """What to do about a guard."""
    cure = "In place of a branch on the size, use `torch.cond`, or choose with `torch.where`."
    if re.search(r"trunc|floor|ceil|round", guard.condition):
        cure = "Keep the size symbolic: write `size // 2` in place of `int(size / 2)`."
    return f"{cure} Or declare only the sizes that are served, and keep the app to them."


def _warning(kind: str, message: str) -> Finding:
    remedy = Remedy(_ADVICE[kind])
    return Finding(kind=f"input_{kind}", severity="warning", message=message, remedy=remedy)
