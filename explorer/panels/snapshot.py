"""A result's static summary, as an output of its own before the widget's.

A front end that knows widgets never falls back on another form of the same output. After a restart
it would show only "model not found".
"""

import uuid
from typing import Any

from explorer.panels import kernel
from explorer.panels.channel import PlotlyCarrier

_WIDGET = "application/vnd.jupyter.widget-view+json"
# The first rule hides the summary while its widget is drawn. The second hides JupyterLab's error
# in the next output, which is the only kind of widget output with no element inside.
_STYLE = (
    "<style>body:has(.{live}) .{live}-snapshot {{display: none}} "
    ".jp-OutputArea-child:has(.{live}-snapshot) + * .jupyter-widgets.jp-OutputArea-output"
    ":not(:has(*)) {{display: none}}</style>"
)
_REMARK = "<p><small>A saved summary. Run this cell to explore it.</small></p>"


class Snapshot:
    """It is hidden while an element with the class `live_class` is on the page."""

    def __init__(self, live_class: str) -> None:
        self._live_class = live_class
        self._display_id: str | None = None

    def display(self, widget: Any, html: str, text: str) -> None:
        if not kernel.present():
            print(text)
            return
        from IPython.display import display

        self._display_id = self._display_id or uuid.uuid4().hex
        display(self._bundle(html, text), raw=True, display_id=self._display_id)
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        display({_WIDGET: view, "text/plain": ""}, raw=True)
        PlotlyCarrier.shared().fill()

    def update(self, html: str, text: str) -> None:
        if self._display_id:
            from IPython.display import update_display

            update_display(self._bundle(html, text), raw=True, display_id=self._display_id)

    def _bundle(self, html: str, text: str) -> dict[str, str]:
        style = _STYLE.format(live=self._live_class)
        summary = f'<div class="{self._live_class}-snapshot">{html}{_REMARK}</div>'
        return {"text/html": style + summary, "text/plain": text}
