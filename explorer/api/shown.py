"""What every result shares: it shows in a notebook, prints, and writes itself as a report."""

from pathlib import Path
from typing import Any

from explorer import report
from explorer.record.bulk import without_collections
from explorer.record.files import StrPath, check_writable
from explorer.views import markdown, static
from explorer.views.schema import Page


class Shown:
    """A result that has a page. A subclass gives `_page`."""

    # The files that it was made from, which nothing that it writes may replace.
    _inputs: tuple[Path, ...] = ()

    def _page(self) -> Page:
        raise NotImplementedError

    def _outline(self) -> Page:
        """As much of the page as the text form needs."""
        return self._page()

    def _widget(self) -> Any:
        from explorer.panels.widget import PageWidget

        return PageWidget(self._page())

    @without_collections()
    def to_html(self, path: StrPath) -> Path:
        """Write the notebook's interface as one file that works offline."""
        check_writable(path, "path", self._inputs)
        page = self._page()
        return report.write(page, static.as_html(page), path)

    def to_markdown(self) -> str:
        """A short summary, for a pull request or a CI job."""
        return markdown.as_markdown(self._outline())

    def __repr__(self) -> str:
        return static.as_text(self._outline())

    def _ipython_display_(self) -> None:
        self._widget()._ipython_display_(repr(self))

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        data, metadata = self._widget()._repr_mimebundle_(**kwargs)
        return {**data, "text/plain": repr(self)}, metadata
