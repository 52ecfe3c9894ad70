"""The widget that mounts the front end on a page, with a static summary beside it.

anywidget stops listening to the kernel for good if its module takes 2 s to start, as on a busy
machine. A plain widget has no such limit, so all state that changes is kept in a plain `Channel`.

JupyterLab never falls back from a widget to the HTML in the same output: after a restart it shows
only "model not found". So the static summary is a separate output, a `Snapshot`.
"""

import base64
import uuid
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import anywidget
import ipywidgets as widgets
import traitlets

from explorer import report
from explorer.notebook import kernel
from explorer.notebook.selection import OpIds
from explorer.views import static
from explorer.views.schema import Page, packed

_WIDGET = "application/vnd.jupyter.widget-view+json"
# The first rule hides the summary while its widget is drawn. The second hides JupyterLab's error
# in the next output, which is the only kind of widget output with no element inside.
_STYLE = (
    "<style>body:has(.{live}) .{live}-snapshot {{display: none}} "
    ".jp-OutputArea-child:has(.{live}-snapshot) + * .jupyter-widgets.jp-OutputArea-output"
    ":not(:has(*)) {{display: none}}</style>"
)
_REMARK = "A saved summary. Run this cell to explore it."


def _as_text(data: bytes) -> str:
    """Bytes as base64, since a notebook saves a plain widget's text and drops its bytes."""
    return base64.b64encode(data).decode()


def view_of(widget: Any) -> dict[str, Any]:
    """The output that draws a widget, and nothing in its place."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {_WIDGET: view, "text/plain": ""}


class Channel(widgets.Widget):
    """The state of one page that is synced with the front end.

    Attributes:
        tries: Whether the findings' **Try it** buttons are absent, enabled, disabled while a run is
            under way, or disabled since the controls no longer describe the run on show.
        snapshot: The latest output of an `Explorer`'s `Snapshot`, and the class that marks it.
    """

    page = traitlets.Unicode().tag(sync=True)
    selection = traitlets.List(traitlets.Int()).tag(sync=True)
    tries = traitlets.Enum(["none", "allowed", "waiting", "stale"], "none").tag(sync=True)
    snapshot = traitlets.Dict().tag(sync=True)


class PlotlyCarrier(widgets.Widget):
    """A widget that holds plotly.js once for all pages, so that a saved notebook can draw plots."""

    # Always the same, so that a restarted kernel's carrier replaces the saved one.
    ID = "executorch-explorer-plotly"
    script = traitlets.Unicode().tag(sync=True)
    _shared: ClassVar["PlotlyCarrier | None"] = None

    @classmethod
    def shared(cls) -> "PlotlyCarrier":
        """The kernel's one carrier, made again if it was closed."""
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(model_id=cls.ID)
        return cls._shared

    def fill(self) -> None:
        """Send plotly.js. It is called after the first page is shown, which then need not wait."""
        self.script = _as_text(report.plotly_js())


class Snapshot:
    """A widget's static summary, hidden while an element of class `live_class` is on the page."""

    def __init__(self, live_class: str, remark: str = _REMARK) -> None:
        self._live_class, self._remark = live_class, remark
        self._display_id: str | None = None

    def display(self, widget: Any, html: str, text: str) -> None:
        """Display the summary and then the widget; with no kernel, print `text`."""
        if not kernel.present():
            print(text)
            return
        from IPython.display import display

        self._display_id = self._display_id or uuid.uuid4().hex
        display(self._bundle(html, text), raw=True, display_id=self._display_id)
        display(view_of(widget), raw=True)
        PlotlyCarrier.shared().fill()

    def update(self, html: str, text: str, through: "PageWidget") -> None:
        """Replace the summary wherever it was displayed.

        A reload makes JupyterLab forget the display's id, so the front end of a page is told too.
        """
        if self._display_id:
            from IPython.display import update_display

            bundle = self._bundle(html, text)
            update_display(bundle, raw=True, display_id=self._display_id)
            through._channel.snapshot = {"mark": f"{self._live_class}-snapshot", "data": bundle}

    def _bundle(self, html: str, text: str) -> dict[str, str]:
        style, remark = (
            _STYLE.format(live=self._live_class),
            f"<p><small>{self._remark}</small></p>",
        )
        summary = f'<div class="{self._live_class}-snapshot">{html}{remark}</div>'
        return {"text/html": style + summary, "text/plain": text}


class PageWidget(anywidget.AnyWidget):
    """A widget that shows a page, or nothing for None.

    Attributes:
        selection: The ids of the selected ops.
        on_try: Called with a finding's fix. With None, findings have no button for it.
    """

    _esm = report.bundled("main.js")
    _css = report.bundled("main.css")
    _channel_id = traitlets.Unicode().tag(sync=True)
    _plotly_id = traitlets.Unicode(PlotlyCarrier.ID).tag(sync=True)
    # The front end gives its element this class once it has drawn, which hides the snapshot.
    _live_class = traitlets.Unicode().tag(sync=True)
    _page = traitlets.Bytes()
    selection = OpIds()

    op_count = 0
    on_try: Callable[[str], None] | None = None

    def __init__(self, page: Page | None) -> None:
        PlotlyCarrier.shared()
        self._link: Any = None
        first = self._pack(page)
        self._channel = Channel(page=_as_text(first))
        super().__init__(
            _channel_id=self._channel.model_id,
            _live_class=f"etx-live-{uuid.uuid4().hex}",
            _page=first,
            layout={"width": "100%"},
        )
        traitlets.dlink((self, "_page"), (self._channel, "page"), _as_text)
        traitlets.link((self, "selection"), (self._channel, "selection"))
        self._channel.on_msg(lambda _, content, buffers: self._heard(content))
        kernel.close_when_its_cell_reruns(self)

    def _heard(self, request: dict[str, str]) -> None:
        if "plotly" in request:
            PlotlyCarrier.shared().fill()
        elif self.on_try:
            self.on_try(request["fix"])

    def _pack(self, page: Page | None) -> bytes:
        self.op_count = page.op_count if page else 0
        self.summary_html = static.as_html(page) if page else ""
        return packed(page) if page else b""

    def show(self, page: Page | None) -> None:
        """Replace the page."""
        self._page = self._pack(page)

    def set_tries(self, state: Literal["allowed", "waiting", "stale"]) -> None:
        """Give findings a **Try it** button, and enable or disable it."""
        self._channel.tries = state

    def share_selection(self, shared: Any) -> None:
        """Link `selection` to a run's `SharedSelection`, or unlink it for None."""
        if self._link:
            self._link.unlink()
        self._link = shared and traitlets.link((shared, "selection"), (self, "selection"))

    def close(self) -> None:
        """Close the widget and its channel."""
        self.share_selection(None)
        self._channel.close()
        super().close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return {**data, "text/html": self.summary_html}, metadata

    def _ipython_display_(self, text: str = "") -> None:
        Snapshot(self._live_class).display(self, self.summary_html, text or repr(self))
