"""The tab that divides the time and the bytes among modules and ops."""

from explorer.analysis.index import Index, once_for_each_run
from explorer.plots.figures.breakdown import MEASURES, breakdown_figure
from explorer.views.blocks import choice, note, plot, tab
from explorer.views.schema import Tab

_HOW = "Frames are modules. Ops have their backend's colour, and fused ops are one cell."


@once_for_each_run
def _by_measure(index: Index) -> dict[str, Tab | None]:
    return {
        name: tab(measure.title, plot(breakdown_figure(index, measure)))
        for name, measure in MEASURES.items()
    }


def breakdown(index: Index, first: str) -> Tab | None:
    """It opens on the measure `first`, and is left out without that."""
    tabs = _by_measure(index)
    if tabs[first] is None:
        return None
    others = (each for name, each in tabs.items() if name != first)
    return tab("Breakdown", choice("What to divide", tabs[first], *others), note(_HOW))
