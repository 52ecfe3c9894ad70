"""Findings about what the caller gave: inputs, options and passes to skip."""

import difflib
import re
from collections.abc import Iterator

from explorer.analysis import evidence
from explorer.analysis.findings.finding import Finding, Remedy
from explorer.analysis.index import Index
from explorer.record.generated import SizeGuard
from explorer.record.graph import Site
from explorer.record.measurements import input_name
from explorer.util import units


def absent_ops(index: Index) -> Iterator[Finding]:
    """`keep_on_cpu` counts an op as exported, or else as decomposed."""
    record = index.record
    lists = (fix.partition(":")[2] for fix in record.fixes if fix.startswith("keep_on_cpu:"))
    for kept in (each.strip() for listed in lists for each in listed.split(",") if record.ops):
        fix, (name, _, number) = f"keep_on_cpu:{kept}", kept.partition("#")
        calls = max(sum(call.op == name for call in each) for each in (record.aten, record.ops))
        if calls < int(number or 1):
            yield Finding(
                kind="idle_fix",
                severity="warning",
                message=f"{fix} moved nothing: the model has {units.count(calls, 'such op')}.",
                remedy=Remedy("`run.ops` lists its ops."),
            )


def _unloadable(index: Index) -> Iterator[Finding]:
    record = index.record
    if not (calls := evidence.absent_calls(index)):
        return
    op_ids = tuple(dict.fromkeys(op_id for call in calls for op_id in call.op_ids))
    sites = (record.ops[op_id].site for op_id in op_ids)
    site = next((each for each in sites if each.file), Site())
    yield Finding(
        kind="missing_delegate_op",
        severity="error",
        message=(
            f"The program will abort on load: {calls[0].partition} calls {calls[0].kind}, which "
            "Vulkan's runtime does not have."
        ),
        remedy=Remedy(
            "It is left where Vulkan cannot fuse a quantised layer, as with dynamic int8. Quantise "
            "with `int8` or `8da4w`, leave that layer in float, or lower it to XNNPACK."
        ),
        op_ids=op_ids,
        file=site.file,
        line=site.line,
    )


def ignored_arguments(index: Index) -> Iterator[Finding]:
    record = index.record
    yield from _unloadable(index)
    for option, why in record.idle_options.items():
        yield Finding(
            kind="idle_option",
            severity="info",
            message=f"The option {option} does not change the lowering: {why}.",
            remedy=Remedy(),
        )
    if record.stage("preprocess").status not in ("ok", "skipped"):
        return
    histories = (each for each in record.histories if each.stage == "preprocess")
    names = {run.name for each in histories for run in each.passes if run.status != "between"}
    skipped = {name.lower() for name in record.skipped_passes}
    for name in record.passes_to_skip:
        if record.stage("preprocess").reached and name.lower() not in skipped:
            near = difflib.get_close_matches(name, names, 1)
            yield Finding(
                kind="pass_not_found",
                severity="warning",
                message=f"Nothing was skipped for {name}: preprocess has no pass of that name.",
                remedy=Remedy(f"Did you mean {near[0]}?" if near else "`run.passes` lists them."),
            )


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
