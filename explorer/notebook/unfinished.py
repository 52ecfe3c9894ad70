"""Shows a long run's finished stages in a notebook, while the rest runs."""

from typing import Any

from explorer.analysis.index import Index
from explorer.notebook import kernel
from explorer.notebook.widget import PageWidget, PlotlyCarrier, view_of
from explorer.record.run import Record
from explorer.views.run import run_page


class UnfinishedPage:
    """A page of the stages so far. Its output is emptied when it is closed."""

    def __init__(self) -> None:
        from IPython.display import display

        self._widget, self._statuses = PageWidget(None), list[str]()
        self._handle: Any = display(view_of(self._widget), raw=True, display_id=True)
        PlotlyCarrier.shared().fill()

    def show(self, record: Record) -> None:
        """Draw the run again, if a stage has begun or ended since it was last drawn."""
        if (statuses := [str(each.status) for each in record.stages.values()]) != self._statuses:
            self._statuses = statuses
            self._widget.show(run_page(Index(record.copy())))

    def close(self) -> None:
        """Remove the page, so that the notebook saves nothing of it."""
        self._handle.update({"text/plain": ""}, raw=True)
        kernel.close_whole(self._widget)
