"""The widget that mounts the front end on a page."""

import operator
from typing import Any, ClassVar

import anywidget
import traitlets

from explorer.panels import kernel
from explorer.report import assets
from explorer.views import static
from explorer.views.page import packed
from explorer.views.schema import Page


class OpIds(traitlets.List):  # type: ignore[type-arg]
    """A list of op ids. One id, an array or a DataFrame's column will do."""

    def validate(self, owner: Any, value: Any) -> Any:
        given = value if hasattr(value, "__iter__") else [value]
        try:
            ids = [operator.index(each) for each in given]
        except TypeError:
            raise traitlets.TraitError(f"selection must be op ids, not {value!r}") from None
        if outside := [each for each in ids if not 0 <= each < owner.op_count]:
            raise traitlets.TraitError(
                f"there is no op {outside[0]}: this run has {owner.op_count}"
            )
        return ids


class SharedSelection(traitlets.HasTraits):
    """The one selection that all the widgets of a run link to."""

    selection = OpIds()

    def __init__(self, op_count: int) -> None:
        super().__init__()
        self.op_count = op_count


class PageWidget(anywidget.AnyWidget):
    """Shows a page, or nothing for None. `selection` holds the ids of its selected ops."""

    _esm = assets.text("main.js")
    _css = assets.text("main.css")
    _page = traitlets.Bytes().tag(sync=True)
    # A busy kernel could not answer a request for plotly.js, so the first widget carries it.
    _plotly = traitlets.Bytes(None, allow_none=True).tag(sync=True)
    selection = OpIds().tag(sync=True)

    _plotly_pushed: ClassVar[bool] = False
    op_count = 0

    def __init__(self, page: Page | None) -> None:
        push = kernel.has_live_front_end() and not PageWidget._plotly_pushed
        PageWidget._plotly_pushed |= push
        self._link: Any = None
        super().__init__(_page=self._pack(page), _plotly=assets.plotly() if push else None)
        self.layout.width = "100%"
        self.on_msg(lambda *_: self.send("plotly", [assets.plotly()]))
        kernel.close_when_its_cell_reruns(self)

    def _pack(self, page: Page | None) -> bytes:
        self.op_count = page.op_count if page else 0
        self.summary_html = static.as_html(page) if page else ""
        return packed(page) if page else b""

    def show(self, page: Page | None) -> None:
        self._page = self._pack(page)

    def share_selection(self, shared: Any) -> None:
        """Keep `selection` equal to `shared.selection`, or to nothing for None."""
        if self._link:
            self._link.unlink()
        self._link = shared and traitlets.link((shared, "selection"), (self, "selection"))

    def close(self) -> None:
        self.share_selection(None)
        super().close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return {**data, "text/html": self.summary_html}, metadata
