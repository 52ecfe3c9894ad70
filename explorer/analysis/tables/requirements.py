"""The tables of what an app needs: for one run's program, and what differs between two."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.analysis.requirements import Requirement, requirements
from explorer.analysis.selective_build import kernel_calls
from explorer.analysis.tables.rows import run_table

# A bare `.pte` says less than a model's run of its state, its inputs and its outputs.
_KNOWN_OF_ANY_FILE = ("backend", "kernels", "library", "data", "load")


@run_table("requirements", Requirement)
def requirement_rows(index: Index) -> Iterator[Requirement]:
    """The rows of `run.requirements`."""
    return requirements(index)


@dataclass(frozen=True, kw_only=True)
class RequirementChangeRow:
    """A requirement that differs between two runs.

    `change` is `added`, `removed` or `changed` in run b. `a` and `b` are each run's `need`.
    """

    change: str
    kind: str
    name: str
    method: str | None
    a: str | None
    b: str | None
    fix: str | None


def requirement_change_rows(a: Index, b: Index) -> Iterator[RequirementChangeRow]:
    """The rows of a comparison's `requirements`.

    Kernels count one by one, since a selective build has only those that it lists. Where run a has
    no program, only what run b's further fixes add is known.
    """
    if b.record.program is None:
        return
    in_a, in_b = _by_subject(a, b, "a"), _by_subject(b, a, "b")
    for key, row in (in_a | in_b).items():
        old, new = (side[key].need if key in side else None for side in (in_a, in_b))
        fix = row.fix if new and row.fix not in a.record.fixes else None
        if old != new and (fix or a.record.program):
            yield RequirementChangeRow(
                change=_change(old, new),
                kind=row.kind,
                name=row.name,
                method=row.method,
                a=old,
                b=new,
                fix=fix,
            )


def _change(old: str | None, new: str | None) -> str:
    if not new:
        return "removed"
    return "changed" if old else "added"


def _by_subject(index: Index, other: Index, side: str) -> dict[Hashable, Requirement]:
    """The requirements to compare with the other run's, each under a key that pairs them."""

    def subject(row: Requirement) -> Hashable:
        if row.kind == "kernels":
            return side, row.name, row.fix
        # An app passes inputs by position, so their names do not matter.
        return row.kind, row.method, row.position if row.kind == "input" else row.name

    are_alike = index.record.is_bare == other.record.is_bare
    rows = requirements(index, but_kernels=kernel_calls(other))
    return {subject(row): row for row in rows if are_alike or row.kind in _KNOWN_OF_ANY_FILE}
