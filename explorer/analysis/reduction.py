"""The fewest ops in which a run's failure remains, in words."""

from explorer.record import units
from explorer.record.run import Record


def reduction_sentence(record: Record, *, names_ops: bool = True) -> str:
    if (found := record.reduction) is None:
        return ""
    effort = f"{units.count(found.attempts, 'lowering')}, {units.number(found.seconds)} s"
    if not found.aten_ids:
        ending = "in no part of the graph" if found.finished else "before `search_seconds` ran out"
        return f"The failure was {'' if found.finished else 'not '}found again {ending} ({effort})."
    calls = [record.aten[each] for each in found.aten_ids]
    names = units.listing([f"{units.short_op(c.op)} at {c.site.describe()}" for c in calls], 5)
    share = f"{len(calls):,} of {units.count(len(record.aten), 'op')}"
    more = "" if found.finished else " Fewer may do: `search_seconds` ran out."
    return (
        f"The same failure remains in {share} ({effort}){f': {names}' if names_ops else ''}.{more}"
    )
