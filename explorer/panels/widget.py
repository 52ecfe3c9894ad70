"""The widget that mounts the front end on a page, with its selection and static summary.

anywidget ignores the kernel for good if its module takes 2 s to start, as on a busy machine. A
plain widget has no such limit, so nothing that changes is kept in the anywidget itself.

A front end that knows widgets never falls back on another form of the same output. After a restart
it would show only "model not found".
"""

import base64
import operator
import uuid
from collections.abc import Callable
from typing import Any, ClassVar

import anywidget
import ipywidgets as widgets
import numpy as np
import traitlets

from explorer import report
from explorer.panels import kernel
from explorer.views import static
from explorer.views.schema import Page, packed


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
        self.script = as_text(report.plotly_js())


class OpIds(traitlets.List):  # type: ignore[type-arg]
    """A list of op ids. One id, an array, a DataFrame's column or a mask over all ops will do."""

    def validate(self, owner: Any, value: Any) -> Any:
        given = list(value) if hasattr(value, "__iter__") else [value]
        if any(isinstance(each, bool | np.bool_) for each in given):
            return _masked(given, owner.op_count)
        try:
            ids = [operator.index(each) for each in given]
        except TypeError:
            raise traitlets.TraitError(f"selection must be op ids, not {value!r}") from None
        if outside := [each for each in ids if not 0 <= each < owner.op_count]:
            raise traitlets.TraitError(
                f"there is no op {outside[0]}: this run has {owner.op_count}"
            )
        return ids


def _masked(mask: list[Any], op_count: int) -> list[int]:
    if len(mask) != op_count:
        raise traitlets.TraitError(
            f"a mask needs a value for each of the {op_count} ops, and has {len(mask)}; or give ids"
        )
    # A nullable column has NA where the question does not apply.
    return [op_id for op_id, each in enumerate(mask) if isinstance(each, bool | np.bool_) and each]


class SharedSelection(traitlets.HasTraits):
    """The one selection that all the widgets of a run link to."""

    selection = OpIds()

    def __init__(self, op_count: int) -> None:
        super().__init__()
        self.op_count = op_count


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


class PageWidget(anywidget.AnyWidget):
    """Shows a page, or nothing for None. `selection` holds the ids of its selected ops.

    Attributes:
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
        self._channel = Channel(page=as_text(first))
        super().__init__(
            _channel_id=self._channel.model_id,
            _live_class=f"etx-live-{uuid.uuid4().hex}",
            _page=first,
            layout={"width": "100%"},
        )
        traitlets.dlink((self, "_page"), (self._channel, "page"), as_text)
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
        self._page = self._pack(page)

    def allow_tries(self, allowed: bool) -> None:
        self._channel.tries = "allowed" if allowed else "waiting"

    def share_selection(self, shared: Any) -> None:
        """Keep `selection` equal to `shared.selection`, or to nothing for None."""
        if self._link:
            self._link.unlink()
        self._link = shared and traitlets.link((shared, "selection"), (self, "selection"))

    def close(self) -> None:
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
