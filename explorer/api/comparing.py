"""`compare`: two runs side by side."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.analysis import differences
from explorer.analysis.judgement import Judgement, Outcome, SummaryRow
from explorer.analysis.pairing import Pair, Pairing
from explorer.analysis.tables import comparison as tables
from explorer.analysis.tables.requirements import RequirementChangeRow, requirement_change_rows
from explorer.analysis.tables.rows import as_frame, lists_columns
from explorer.api.run import Run, load
from explorer.api.shown import Shown
from explorer.errors import WrongType
from explorer.record.optimization import InTurn
from explorer.util.files import StrPath
from explorer.views.comparison import brief_comparison_page, comparison_page
from explorer.views.schema import Page
from explorer.views.static import printable

if TYPE_CHECKING:
    from pandas import DataFrame


def compare(a: Run | StrPath, b: Run | StrPath) -> "Comparison":
    """Say what changed from run `a` to run `b`, and whether `b` is better.

    Either may be the path of an `.etrun` or a `.pte`. A `.pte` is run, so pass only one that you
    trust.
    """
    for name, run in (("a", a), ("b", b)):
        if not isinstance(run, Run | str | os.PathLike):
            raise WrongType(
                f"{name} must be a Run or the path of an .etrun or a .pte, not {type(run).__name__}"
            )
    return Comparison(_as_run(a), _as_run(b))


def _as_run(given: Run | StrPath) -> Run:
    if isinstance(given, Run):
        return given
    if Path(given).suffix.lower() != ".pte":
        return load(given)
    from explorer.api.exploring import explore

    return explore(given)


class Comparison(Shown):
    """The result of `compare`: the differences between the runs `a` and `b`."""

    def __init__(self, a: Run, b: Run, _in_turn: Sequence[InTurn] = ()) -> None:
        self.a, self.b = a, b
        self._inputs = (*a._inputs, *b._inputs)
        self._pairing = Pairing(a._index, b._index, _in_turn)
        self._judgement = Judgement(self._pairing)

    @property
    def outcome(self) -> Outcome:
        """Whether b is `better`, `worse`, `mixed` or the `same`; or `unknown`, if not checked."""
        return self._judgement.outcome

    @property
    def verdict(self) -> str:
        """The outcome in a sentence, with the figures that decided it."""
        return self._judgement.verdict()

    @property
    @lists_columns(SummaryRow)
    def summary(self) -> "DataFrame":
        """Each run's result, latency, ops not delegated, partitions, bytes and error."""
        return as_frame(SummaryRow, self._judgement.summary_rows())

    @property
    @lists_columns(tables.OptionChangeRow)
    def options(self) -> "DataFrame":
        """The options, fixes, versions, and facts of the machine and the device that differ."""
        return as_frame(tables.OptionChangeRow, tables.option_change_rows(self._pairing))

    @property
    @lists_columns(tables.OpChangeRow)
    def ops(self) -> "DataFrame":
        """One row for each ATen call of either run, with where its edge ops run."""
        return as_frame(tables.OpChangeRow, tables.op_change_rows(self._pairing))

    @property
    @lists_columns(tables.PartitionChangeRow)
    def partitions(self) -> "DataFrame":
        """One row for each partition of either run, matched by the ATen calls that it holds."""
        return as_frame(tables.PartitionChangeRow, tables.partition_change_rows(self._pairing))

    @property
    @lists_columns(tables.KernelChangeRow)
    def kernels(self) -> "DataFrame":
        """One row for each kernel of either run, matched by the ATen calls that it computes."""
        return as_frame(tables.KernelChangeRow, tables.kernel_change_rows(self._pairing))

    @property
    @lists_columns(tables.CallChangeRow)
    def calls(self) -> "DataFrame":
        """One row for each kind of call inside the delegates, with its count in each run."""
        return as_frame(tables.CallChangeRow, tables.call_change_rows(self._pairing))

    @property
    @lists_columns(differences.ByteChangeRow)
    def bytes(self) -> "DataFrame":
        """One row for each section of the files and each kind of op that reads it."""
        return as_frame(differences.ByteChangeRow, differences.byte_change_rows(self._pairing))

    @property
    @lists_columns(differences.KindChangeRow)
    def kinds(self) -> "DataFrame":
        """One row for each kind of op and where it runs, with its count and time."""
        return as_frame(differences.KindChangeRow, differences.kind_change_rows(self._pairing))

    @property
    @lists_columns(RequirementChangeRow)
    def requirements(self) -> "DataFrame":
        """One row for each thing that an app must do for only one of the programs."""
        rows = requirement_change_rows(self._pairing.a, self._pairing.b)
        return as_frame(RequirementChangeRow, rows)

    @property
    @lists_columns(tables.TimingChangeRow)
    def timings(self) -> "DataFrame":
        """One row for each method that both runs timed."""
        return as_frame(tables.TimingChangeRow, tables.timing_change_rows(self._pairing))

    def _for_sharing(self, source: bool) -> "Comparison":
        if source:
            return self
        shown, pairing = copy.copy(self), self._pairing.without_source()
        # The pairs were made by source text, and still hold the calls of the whole records.
        in_a, in_b = pairing.a.record.aten, pairing.b.record.aten
        pairing.pairs = [
            Pair(a=each.a and in_a[each.a.id], b=each.b and in_b[each.b.id])
            for each in pairing.pairs
        ]
        shown._pairing, shown._judgement = pairing, Judgement(pairing)
        return shown

    def _page(self) -> Page:
        return comparison_page(self._judgement)

    def __repr__(self) -> str:
        return "\n".join((super().__repr__(), *map(printable, self._judgement.reasons())))

    def _brief_page(self) -> Page:
        return brief_comparison_page(self._judgement)

    def _widget(self) -> Any:
        widget = super()._widget()
        widget.share_selection(self.b._shared)
        return widget
