"""Findings about the inputs that a model was exported with, or was checked on."""

from collections.abc import Iterator

from explorer.analysis.findings.finding import Finding
from explorer.analysis.findings.remedy import Remedy
from explorer.analysis.index import Index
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
        yield Finding(
            kind=f"input_{mismatch.kind}",
            severity="error",
            message=f"In {input_name(mismatch.input)}, {mismatch.message}.",
            remedy=Remedy(_ADVICE[mismatch.kind]),
        )
    order_is_blamed = any(each.kind == "example_order" for each in record.mismatches)
    for each in record.inputs:
        if each.same_as:
            yield _warning(
                "repeated",
                f"The example passes one tensor twice, as `{each.same_as}` and `{each.name}`. "
                "Export takes them for one input, so the program is wrong whenever they differ.",
            )
        if each.has_unusual_order and not order_is_blamed:
            yield _warning(
                "example_order",
                f"The example's `{each.name}` is stored in axis order {list(each.dim_order or ())}"
                ". The program reads every input that way, so a contiguous one is misread.",
            )


def _warning(kind: str, message: str) -> Finding:
    remedy = Remedy(_ADVICE[kind])
    return Finding(kind=f"input_{kind}", severity="warning", message=message, remedy=remedy)
