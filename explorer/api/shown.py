"""The base of every result, which shows it in a notebook, prints it and writes its report."""

from pathlib import Path
from typing import Any

from explorer import report
from explorer.util.collector import without_collections
from explorer.util.files import StrPath, check_writable
from explorer.util.interrupts import imports_uninterrupted
from explorer.util.paths import without_paths
from explorer.views import markdown, static
from explorer.views.schema import Page


class Shown:
    """A result that can be shown as a page. A subclass implements `_page`."""

    # The files that the result was made from. None of its outputs may replace one.
    _inputs: tuple[Path, ...] = ()

    def _page(self) -> Page:
        raise NotImplementedError

    def _outline(self) -> Page:
        """As much of the page as the text form needs."""
        return self._page()

    def _widget(self) -> Any:
        with imports_uninterrupted():
            from explorer.notebook.widget import PageWidget

        return PageWidget(self._page())

    def _for_sharing(self, source: bool) -> "Shown":
        """This result; or without `source`, a copy with no source text and no absolute path.

        A subclass whose page shows source text must override this.
        """
        return self if source else _WithoutPaths(self)

    @without_collections()
    def to_html(self, path: StrPath, *, source: bool = True) -> Path:
        """Write the whole interface as one HTML file, which makes no network request.

        With `source=False` it holds no source text and no absolute path.
        """
        check_writable(path, "path", self._inputs)
        page = self._for_sharing(source)._page()
        return report.write(page, static.as_html(page), path)

    def to_markdown(self, *, source: bool = True) -> str:
        """A short summary in Markdown, for a pull request or a CI job.

        With `source=False` it holds no source text and no absolute path.
        """
        return markdown.as_markdown(self._for_sharing(source)._outline())

    def __repr__(self) -> str:
        return static.as_text(self._outline())

    def _ipython_display_(self) -> None:
        self._widget()._ipython_display_(repr(self))

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        data, metadata = self._widget()._repr_mimebundle_(**kwargs)
        return {**data, "text/plain": repr(self)}, metadata


class _WithoutPaths(Shown):
    def __init__(self, shown: Shown) -> None:
        self._shown = shown

    def _page(self) -> Page:
        return without_paths(self._shown._page())
