"""Findings about what the caller gave: inputs, options and passes to skip."""

import difflib
import json
import re
from collections.abc import Iterator

from explorer.analysis.findings.finding import Advice, Finding
from explorer.analysis.index import Index
from explorer.record.generated import SizeGuard
from explorer.record.measurements import input_name
from explorer.util import units

_WHERE_OPS_ARE = "`run.ops` lists the model's ops."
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
    "repeated": "Export with a separate tensor for each input: `.clone()` one of them.",
}


def unsuitable_inputs(index: Index) -> Iterator[Finding]:
    """Inputs that differ from the exported ones, and examples that mislead export."""
    record = index.record
    for mismatch in {(each.kind, each.symbol): each for each in record.mismatches}.values():
        name = input_name(mismatch.input, generated=mismatch.generated)
        yield Finding(
            kind=f"input_{mismatch.kind}",
            severity="error",
            message=f"In {name}, {mismatch.message}.",
            advice=Advice(_ADVICE[mismatch.kind]),
            ranks_first=mismatch.kind in ("repeated", "example_order"),
        )
    blamed = {each.kind for each in record.mismatches}
    for each in record.inputs:
        if each.same_as and "repeated" not in blamed:
            yield _warning(
                "repeated",
                f"The example passes one tensor twice, as `{each.same_as}` and `{each.name}`. "
                "Export treats them as one input, so the program is wrong whenever they differ.",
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
            advice=Advice(for_guard(guard)),
            file=guard.file,
            line=guard.line,
            ranks_first=True,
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
            advice=Advice(_ADVICE["bound"]),
            ranks_first=True,
        )


def for_guard(guard: SizeGuard) -> str:
    """Advice on how to remove a size guard, or to stay within it."""
    advice = "In place of a branch on the size, use `torch.cond`, or choose with `torch.where`."
    if re.search(r"trunc|floor|ceil|round", guard.condition):
        advice = "Keep the size symbolic: write `size // 2` in place of `int(size / 2)`."
    return f"{advice} Or declare only the valid sizes, and have the app pass no others."


def _warning(kind: str, message: str) -> Finding:
    return Finding(
        kind=f"input_{kind}",
        severity="warning",
        message=message,
        advice=Advice(_ADVICE[kind]),
        ranks_first=True,
    )


def absent_ops(index: Index) -> Iterator[Finding]:
    """The ops that `keep_on_cpu` names and the model lacks, both as exported and as decomposed."""
    record = index.record
    lists = (fix.partition(":")[2] for fix in record.fixes if fix.startswith("keep_on_cpu:"))
    for kept in (each.strip() for listed in lists for each in listed.split(",") if record.ops):
        fix, (name, _, number) = f"keep_on_cpu:{kept}", kept.partition("#")
        calls = max(sum(call.op == name for call in each) for each in (record.aten, record.ops))
        if calls < int(number or 1):
            yield Finding(
                kind="idle_fix",
                severity="warning",
                message=f"{fix} had no effect: the model has {units.count(calls, 'such op')}.",
                advice=Advice(_WHERE_OPS_ARE),
            )


def unmatched_blocklists(index: Index) -> Iterator[Finding]:
    """The entries of an `operator_blocklist` that name no op, or one that is still delegated."""
    record = index.record
    names = {call.op for call in record.aten} | {op.op for op in record.ops}
    blocklists = (e for e in record.options.items() if e[0].endswith(".operator_blocklist"))
    # A fix adds to the list too, and has its own finding.
    kept = ",".join(fix for fix in record.fixes if fix.startswith("keep_on_cpu:"))
    for option, listed in blocklists if record.ops else ():
        backend = option.partition(".")[0]
        for name in (each for each in json.loads(listed) or () if each not in kept):
            taken = tuple(e.id for e in record.ops if e.op == name and index.place(e.id) == backend)
            if taken:
                message = f"{name} in {option} is still delegated, as part of another op's group."
                advice = f"The fix `keep_on_cpu:{name}` keeps it off the delegate."
            elif name not in names:
                near = difflib.get_close_matches(name, sorted(names), 1, cutoff=0.85)
                message = f"{name} in {option} had no effect: the model has no such op."
                advice = f"Did you mean {near[0]}?" if near else _WHERE_OPS_ARE
            else:
                continue
            yield Finding(
                kind="idle_option",
                severity="warning",
                message=message,
                advice=Advice(advice),
                op_ids=taken,
                ranks_first=True,
            )


def ignored_arguments(index: Index) -> Iterator[Finding]:
    """Options that change nothing, and passes to skip that do not exist."""
    record = index.record
    for option, why in record.idle_options.items():
        yield Finding(
            kind="idle_option",
            severity="info",
            message=f"The option {option} does not change the lowering: {why}.",
            advice=Advice(),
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
                advice=Advice(f"Did you mean {near[0]}?" if near else "`run.passes` lists them."),
                ranks_first=True,
            )
