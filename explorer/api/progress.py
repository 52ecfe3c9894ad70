"""Shows what a lowering is doing, on standard error or in a notebook's output."""

import sys
import time
from typing import Any

from explorer.record.run import Record

# Seconds between updates within one stage: of a line that is rewritten, and of a log.
_FASTEST_UPDATE, _FASTEST_IN_A_LOG = 0.2, 10.0
# Seconds after which a run's finished stages are shown.
_WORTH_A_PAGE = 10.0


class ProgressLine:
    """A progress callback that keeps one line up to date. Leaving its block clears the line."""

    def __init__(self, enabled: bool) -> None:
        # Held from the start, since `sys.stderr` is redirected while ExecuTorch runs.
        self._stream = sys.stderr if enabled else None
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._in_notebook = hasattr(shell, "kernel")
        self._handle: Any = None
        self._is_shown = False
        self._stage, self._shown_at = "", 0.0

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            self.show("")

    def __call__(self, record: Record, activity: str) -> None:
        # While a failure is diagnosed, its stage is marked as failed and none as running.
        stages = record.stages_that_are("running") or record.stages_that_are("failed")
        running = [stage.stage for stage in stages]
        if not self._stream or not running or not activity:
            return
        rewrites = self._in_notebook or self._stream.isatty()
        pause = _FASTEST_UPDATE if rewrites else _FASTEST_IN_A_LOG
        if running[-1] == self._stage and time.monotonic() - self._shown_at < pause:
            return
        self._stage, self._shown_at = running[-1], time.monotonic()
        position = list(record.stages).index(self._stage) + 1
        self.show(f"[{position}/{len(record.stages)}] {self._stage}: {activity}")

    def show(self, text: str) -> None:
        """Replace the line's text. It is no widget, which a reopened notebook could not draw."""
        if not self._stream:
            return
        self._is_shown = True
        if self._in_notebook:
            from IPython.display import DisplayHandle

            show = self._handle.update if self._handle else None
            self._handle = self._handle or DisplayHandle()
            (show or self._handle.display)({"text/plain": text}, raw=True)
        elif self._stream.isatty():
            print(f"\r\x1b[K{text}", end="", file=self._stream, flush=True)
        elif text:
            print(text, file=self._stream, flush=True)


class RunProgress(ProgressLine):
    """The progress of one run. In a notebook, a long run's finished stages are shown under it."""

    def __init__(self, enabled: bool) -> None:
        super().__init__(enabled)
        self._page: Any = None
        self._page_from = time.monotonic() + _WORTH_A_PAGE

    def __exit__(self, *_: object) -> None:
        if self._page:
            self._page.close()
        super().__exit__()

    def __call__(self, record: Record, activity: str) -> None:
        super().__call__(record, activity)
        is_long = time.monotonic() > self._page_from
        is_wanted = self._in_notebook and self._is_shown and is_long and activity
        if is_wanted and record.stages_that_are("ok"):
            from explorer.notebook.unfinished import UnfinishedPage

            self._page = self._page or UnfinishedPage()
            self._page.show(record)
