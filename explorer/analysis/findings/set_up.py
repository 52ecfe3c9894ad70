"""Findings about what the caller asked for, and did not get."""

import difflib
from collections.abc import Iterator

from explorer.analysis import evidence
from explorer.analysis.findings.finding import Finding
from explorer.analysis.findings.remedy import Remedy
from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.graph import Site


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


def find(index: Index) -> Iterator[Finding]:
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
