"""What to do about a finding. Advice speaks of a fix only where the run can offer that fix."""

from collections.abc import Collection
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.record.graph import Suggestion

FOLD_CONSTANTS = Suggestion(
    by_hand="Compute it once, before exporting, and keep it in a buffer.",
    fix="fold_constants",
    advice="The fix computes it once, at export time.",
)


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


def rewrite_for(index: Index, op_ids: Collection[int], least_share: float = 0.5) -> Remedy | None:
    """The rewrite that does away with most of these ops, by their time or else their number."""

    def weight(ids: Collection[int]) -> float:
        return (index.ms(ids) or 0) if index.ms(op_ids) else len(ids)

    covered = {fix: set(op_ids) & set(cure.op_ids) for fix, cure in index.record.cures.items()}
    # It changes what the program returns, so only its own finding offers it.
    covered.pop("last_logits", None)
    best = max(covered, key=lambda fix: weight(covered[fix]), default=None)
    if best and covered[best] and weight(covered[best]) >= least_share * weight(op_ids):
        return Remedy(index.record.cures[best].advice, best)
    return None


def backend_on_offer(index: Index) -> tuple[str, str] | None:
    """The fix that adds a backend to this run, and that backend's title."""
    for fix in index.record.scripts:
        name, _, backend = fix.partition(":")
        if name == "add_backend":
            label = index.record.labels.get(backend)
            return fix, label.title if label else backend
    return None
