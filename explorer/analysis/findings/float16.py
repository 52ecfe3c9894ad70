"""What computing in float16 would cost, by the simulation in eager."""

from collections.abc import Iterator

from explorer.analysis.findings.finding import Finding
from explorer.analysis.findings.remedy import Remedy
from explorer.analysis.index import Index
from explorer.record import units

_IN_FLOAT32 = "or lower it without `force_fp16`"


def find(index: Index) -> Iterator[Finding]:
    record = index.record
    if (replay := record.replay) is None or replay.precision is None:
        return
    if replay.overflow:
        op = record.ops[replay.overflow.op_id]
        yield Finding(
            kind="float16_overflow",
            severity="warning",
            message=(
                f"{units.short_op(op.op)} at {op.site.describe()} overflows float16: it reaches "
                f"{units.number(replay.overflow.size)}, and the largest is 65,504. Simulated in "
                "eager, the outputs are then wrong."
            ),
            remedy=Remedy(f"Scale that value down before this line, {_IN_FLOAT32}."),
            op_ids=(op.id,),
            file=op.site.file,
            line=op.site.line,
        )
        return
    is_wrong = any(check.ok is False for check in replay.checks)
    known = [check.sqnr_db for check in replay.checks if check.sqnr_db is not None]
    if known or is_wrong:
        figure = f"has {units.decibels(min(known))} against eager" if known else "is wrong"
        beyond = ", which is more loss than rounding should cost" if known and is_wrong else ""
        yield Finding(
            kind="float16_loss",
            severity="warning" if is_wrong else "info",
            message=f"Simulated in float16, the worst output {figure}{beyond}.",
            remedy=Remedy(f"This is an estimate. Check it on a device, {_IN_FLOAT32}."),
        )
