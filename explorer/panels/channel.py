"""Plain widgets with no view, which carry all that passes between the kernel and a page.

anywidget ignores the kernel for good if its module takes 2 s to start, as on a busy machine. A
plain widget has no such limit, so nothing that changes is kept in the anywidget itself.
"""

import base64
from typing import ClassVar

import ipywidgets as widgets
import traitlets

from explorer.report import assets


def as_text(data: bytes) -> str:
    """A notebook that saves a plain widget's state loses its bytes, and keeps its text."""
    return base64.b64encode(data).decode()


class Channel(widgets.Widget):
    """One page's state. `tries` says whether findings have a button for their fix, and it works."""

    page = traitlets.Unicode().tag(sync=True)
    selection = traitlets.List(traitlets.Int()).tag(sync=True)
    tries = traitlets.Enum(["none", "allowed", "waiting"], "none").tag(sync=True)


class PlotlyCarrier(widgets.Widget):
    """plotly.js, once for all pages. A notebook that saves its widgets' state then draws plots."""

    # Always the same, so that a restarted kernel's carrier replaces the saved one.
    ID = "executorch-explorer-plotly"
    script = traitlets.Unicode().tag(sync=True)
    _shared: ClassVar["PlotlyCarrier | None"] = None

    @classmethod
    def shared(cls) -> "PlotlyCarrier":
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(model_id=cls.ID)
        return cls._shared

    def fill(self) -> None:
        """Called after the first page is shown, so that the page does not wait for it."""
        self.script = as_text(assets.plotly())
