"""Findings about calls on which a delegate's runtime is known to fail."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis import evidence
from explorer.analysis.findings.finding import Finding, Severity, advice_for
from explorer.analysis.index import Index
from explorer.record.delegates import DelegateFault
from explorer.util import units

_EXPECTATIONS = {
    "execute": "fail when it is called",
    "wrong_numbers": "give wrong numbers",
    "approximation": "differ a little from eager",
}
_KINDS = {"missing_op": "missing_delegate_op", "approximation": "delegate_approximation"}


def known_faults(index: Index) -> Iterator[Finding]:
    """A finding for each kind of known fault, except one that is the run's own failure."""
    kinds: dict[tuple[str, str], list[DelegateFault]] = defaultdict(list)
    for fault in evidence.standing_faults(index):
        kinds[fault.rule, fault.call].append(fault)
    failure = index.record.failure
    for faults in kinds.values():
        if not (failure and failure.explanation and faults[0].reason in failure.explanation):
            yield _finding(index, faults)


def _finding(index: Index, faults: list[DelegateFault]) -> Finding:
    record, fault = index.record, faults[0]
    op_ids = tuple(dict.fromkeys(op_id for each in faults for op_id in each.op_ids))
    ops = [record.ops[op_id] for op_id in op_ids]
    op = next((each for each in ops if each.site.file), ops[0] if ops else None)
    place = fault.partition
    if op:
        place = f"{units.short_op(fault.call or op.op)} at {op.site.describe()}"
    if len(faults) > 1:
        place += f", and {len(faults) - 1} more"
    verb = "is expected to" if fault.stops_the_program else "may"
    severity: Severity = "error" if fault.stops_the_program else "warning"
    seen = f"This was seen on {fault.seen_on}."
    if not fault.is_this_release:
        seen += " The runtime of your release may differ."
    return Finding(
        kind=_KINDS.get(fault.effect, "delegate_fault"),
        severity="info" if fault.effect == "approximation" else severity,
        message=(
            f"The program {verb} {_EXPECTATIONS.get(fault.effect, 'fail to load')}: "
            f"{fault.reason} ({place}). {seen}"
        ),
        advice=advice_for(index, fault.suggestion_among(record.delegate_faults)),
        op_ids=op_ids,
        file=op.site.file if op else None,
        line=op.site.line if op else None,
        named_op_id=op.id if op else None,
        evidence=f"{fault.partition} calls {fault.call}." if fault.call else "",
        ranks_first=True,
    )
