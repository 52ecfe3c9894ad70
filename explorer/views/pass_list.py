"""The list of a stage's passes, with a diff for each."""

import math
import re
from collections.abc import Iterable

from msgspec.structs import replace

from explorer.analysis import passes
from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.record.experiments import ReplayedPass
from explorer.record.passes import Line, PassHistory, PassInfo, PassRun
from explorer.util import units
from explorer.views.schema import (
    ChangedDiffRow,
    DiffRow,
    Member,
    Ops,
    Pass,
    PassCounts,
    PassDoc,
    PassError,
    PassesBlock,
    PassGroup,
)

_LONGEST_LABEL = 110
# An error bar runs from 1e-8, below float32's rounding, to 1.
_DECADES = 8


def pass_list(index: Index, stage: str) -> PassesBlock | None:
    """The passes of a stage, grouped by graph, or None if no pass ran."""
    record = index.record
    histories = [each for each in record.histories if each.stage == stage and each.passes]
    if not histories:
        return None
    groups = passes.alike(histories) if stage == "preprocess" else [[each] for each in histories]
    used = {run.definition for history in histories for run in history.passes}
    return PassesBlock(
        groups=[
            PassGroup(label=_label(group), members=[_member(index, each) for each in group])
            for group in groups
        ],
        info={name: _doc(info) for name, info in record.pass_info.items() if name in used},
    )


def _doc(info: PassInfo) -> PassDoc:
    """A pass's docstring, split into the first sentence, which is shown, and the folded rest."""
    first, _, later = info.doc.strip().partition("\n\n")
    sentence, *rest = re.split(r"(?<=[a-z)`]\.) (?=[A-Z])", " ".join(first.split()), maxsplit=1)
    return PassDoc(
        summary=sentence, rest="\n\n".join([*rest, later]).strip(), location=info.location
    )


def _label(group: list[PassHistory]) -> str:
    first = group[0]
    if not first.partition:
        return first.method
    more = f" and {len(group) - 1} like it" if len(group) > 1 else ""
    ops = tally(line.target for line in first.start if line.is_op)
    return f"{first.partition}{more}: {ops}"[:_LONGEST_LABEL]


def _member(index: Index, history: PassHistory) -> Member:
    written = _Rows(index, history)
    start = list(map(written.unchanged, history.start))
    runs = []
    in_eager = passes.in_eager(index, history)
    for (run, before, after), replayed in zip(passes.replay(history), in_eager, strict=True):
        # A pass that did not finish shows the graph that it was given.
        has_rows = run.changes_graph or run.status in ("failed", "interrupted")
        rows = passes.diff(before, after) if has_rows else []
        runs.append(_pass(run, list(map(written.in_diff, rows)), replayed))
    return Member(
        name=history.partition or history.method,
        ops=_once(op_id for row in start for op_id in row.ops),
        start=start,
        passes=runs,
    )


def _pass(run: PassRun, rows: list[DiffRow], replayed: ReplayedPass | None) -> Pass:
    return Pass(
        name=run.name,
        status=run.status,
        ms=run.seconds * 1000,
        definition=run.definition,
        counts=PassCounts(added=len(run.added), removed=len(run.removed), changed=len(run.changed)),
        reordered=bool(run.order),
        rows=rows,
        error=_error(replayed) if replayed else None,
    )


def _error(step: ReplayedPass) -> PassError:
    if step.ok is None:
        words = f"The outputs after this pass were not checked: {step.detail}."
        return PassError(status="unchecked", height=0, label="not checked", words=words)
    error = step.relative_error
    # A wrong shape or a NaN has no numeric error, and gets a full bar.
    size = 1.0 if error is None and not step.ok else error or 0
    height = 1 + math.log10(min(max(size, 10**-_DECADES), 1)) / _DECADES
    label = f"{size:.0e}" if size else "0"
    verdict = "match those from before the first pass" if step.ok else "are wrong"
    figure = step.detail or (
        f"the largest error is {units.number(size)} times their RMS" if size else "they are equal"
    )
    return PassError(
        status="match" if step.ok else "wrong",
        height=height,
        label=label,
        words=f"After this pass, the partition's outputs in eager {verdict}: {figure}.",
    )


class _Rows:
    """Builds the diff rows of one graph's passes, once for each line however often it is shown."""

    def __init__(self, index: Index, history: PassHistory) -> None:
        self._index, self._history = index, history
        # Keyed by `id(line)`, which is safe because the history keeps every line alive.
        self._written: dict[int, DiffRow] = {}

    def unchanged(self, line: Line) -> DiffRow:
        if (row := self._written.get(id(line))) is None:
            row = DiffRow(sign="=", text=passes.text(line), ops=self._ops(line.ids))
            self._written[id(line)] = row
        return row

    def in_diff(self, row: passes.Row) -> DiffRow:
        before = row.before and self.unchanged(row.before)
        after = row.after and self.unchanged(row.after)
        if before and after:
            ops = before.ops if before.ops == after.ops else _once([*before.ops, *after.ops])
            if before.text != after.text:
                return ChangedDiffRow(sign="~", text=before.text, ops=ops, after=after.text)
            return before if ops is before.ops else replace(before, ops=ops)
        if before:
            return replace(before, sign="-")
        if after:
            return replace(after, sign="+")
        return DiffRow(sign="…", text=units.count(row.left_out, "unchanged line"), ops=())

    def _ops(self, ids: tuple[int, ...]) -> Ops:
        return passes.ops_of(self._index, self._history, ids) if ids else ()


def _once(op_ids: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(op_ids))
