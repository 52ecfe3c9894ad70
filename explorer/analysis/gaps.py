"""What could not be observed in a run, or could not be worked out from it."""

from explorer.analysis.findings import broken_rules
from explorer.analysis.index import Index
from explorer.record.run import Gap, Record


def gaps(index: Index) -> list[Gap]:
    """Those that capture noted; then any stage that finished and left nothing, without one."""
    record = index.record
    noted = {gap.stage for gap in record.gaps}
    silent = [
        Gap(stage, what, "the stage finished, and the record does not hold it.")
        for stage, what in _missing(index).items()
        if record.stage(stage).status == "ok" and stage not in noted
    ]
    return [*record.gaps, *silent, *broken_rules(index)]


def _missing(index: Index) -> dict[str, str]:
    record = index.record
    missing = {}
    if _lost_its_ops(record):
        missing["decompose"] = "The edge graph"
    if record.ops and not index.tagging_is_known:
        missing["tag"] = "The tagging"
    if record.program is None:
        missing["emit"] = "The program's contents"
    if not record.checks:
        missing["verify"] = "The comparison with eager"
    return missing


def _lost_its_ops(record: Record) -> bool:
    """A model can have no ops, but then its program has no call either."""
    instructions = record.program.instructions if record.program else ()
    return not record.ops and any(each.kind == "delegate" for each in instructions)
