"""The widget that mounts the front end on a page."""

import uuid
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from explorer.panels import kernel
from explorer.panels.channel import Channel, PlotlyCarrier, as_text
from explorer.panels.selection import OpIds
from explorer.panels.snapshot import Snapshot
from explorer.report import assets
from explorer.views import static
from explorer.views.page import packed
from explorer.views.schema import Page


class PageWidget(anywidget.AnyWidget):
    """Shows a page, or nothing for None. `selection` holds the ids of its selected ops.

    Attributes:
        on_try: Called with a finding's fix. With None, findings have no button for it.
    """

    _esm = assets.text("main.js")
    _css = assets.text("main.css")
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
