"""What to do about a finding. Advice speaks of a fix only where the run can offer that fix."""

from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.record.graph import Suggestion


@dataclass(frozen=True)
class Remedy:
    advice: str = ""
    fix: str | None = None


def remedy(index: Index, suggestion: Suggestion) -> Remedy:
    """The suggestion's fix if the run holds the code for it, and otherwise what to do by hand."""
    record = index.record
    if suggestion.fix and suggestion.fix in record.scripts:
        return Remedy(suggestion.advice, suggestion.fix)
    if suggestion.fix in record.fixes:
        return Remedy(f"{suggestion.fix} is already applied, and did not cure this.")
    return Remedy(suggestion.by_hand)


def backend_on_offer(index: Index) -> tuple[str, str] | None:
    """The fix that adds a backend to this run, and that backend's title."""
    for fix in index.record.scripts:
        name, _, backend = fix.partition(":")
        if name == "add_backend":
            label = index.record.labels.get(backend)
            return fix, label.title if label else backend
    return None
