"""What could not be observed in a run, or could not be worked out from it."""

from explorer.analysis.findings import broken_rules
from explorer.analysis.index import Index
from explorer.record.run import Gap, Record


def gaps(index: Index) -> list[Gap]:
    """All the run's gaps: those recorded, stages that finished with no data, and broken rules."""
    record = index.record
    noted = {gap.stage for gap in record.gaps}
    silent = [
        Gap(stage, what, "the stage finished, but this was not recorded.")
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
    """Whether the program calls a delegate though no op was recorded. A model may have no ops."""
    instructions = record.program.instructions if record.program else ()
    return not record.ops and any(each.kind == "delegate" for each in instructions)
