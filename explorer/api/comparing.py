"""`compare`: two runs side by side."""

import os
from typing import TYPE_CHECKING, Any

from explorer.analysis import tables
from explorer.analysis.comparison import COLUMNS, Difference, Outcome
from explorer.api.run import Run, load
from explorer.api.shown import Shown
from explorer.record.files import StrPath
from explorer.views import comparison
from explorer.views.blocks import Block

if TYPE_CHECKING:
    from pandas import DataFrame


def compare(a: Run | StrPath, b: Run | StrPath) -> "Comparison":
    """What changed from run `a` to run `b`. Either may be the path of an `.etrun`."""
    for name, run in (("a", a), ("b", b)):
        if not isinstance(run, Run | str | os.PathLike):
            raise TypeError(
                f"{name} must be a Run or the path of an .etrun, not {type(run).__name__}"
            )
    return Comparison(*(run if isinstance(run, Run) else load(run) for run in (a, b)))


class Comparison(Shown):
    def __init__(self, a: Run, b: Run) -> None:
        self.a, self.b = a, b
        self._difference = Difference(a._index, b._index)

    @property
    def outcome(self) -> Outcome:
        """Whether b is `better`, `worse`, `mixed` or the `same`."""
        return self._difference.outcome

    @property
    def verdict(self) -> str:
        return self._difference.verdict()

    def _table(self, name: str) -> "DataFrame":
        return tables.frame(COLUMNS[name], getattr(self._difference, name)())

    @property
    def summary(self) -> "DataFrame":
        """The result, latency, CPU ops, partitions, bytes and error of each."""
        return self._table("summary")

    @property
    def options(self) -> "DataFrame":
        """The options, fixes, versions and machine facts that differ."""
        return self._table("options")

    @property
    def ops(self) -> "DataFrame":
        """One row for each ATen call of either run, with where its pieces run."""
        return self._table("ops")

    @property
    def partitions(self) -> "DataFrame":
        return self._table("partitions")

    @property
    def kernels(self) -> "DataFrame":
        return self._table("kernels")

    @property
    def timings(self) -> "DataFrame":
        return self._table("timings")

    def _page(self) -> Block:
        return comparison.of(self._difference)

    def _widget(self) -> Any:
        widget = super()._widget()
        widget.share_selection(self.b._shared)
        return widget
