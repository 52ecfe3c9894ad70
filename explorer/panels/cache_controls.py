"""Compiles the selected op into the eager kernel cache, and takes it out again."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import ipywidgets as widgets

from explorer.api.eager import EagerCache, eager_cache
from explorer.api.run import Run
from explorer.backends.options import typed_value
from explorer.util import units

# Makes a button from its label and its action.
MakeButton = Callable[[str, Callable[[], Any]], Any]


class CacheControls:
    """The controls that compile the selected op into the eager kernel cache, and remove its kernel.

    Args:
        selected: Gives a block in which the run and the id of the selected op are held.
        show: Called with the cache, and with a sentence on what was done.

    Attributes:
        box: The widget to show.
        inputs: Every control, to disable while a run is under way.
    """

    def __init__(
        self,
        button: MakeButton,
        selected: Callable[[], AbstractContextManager[tuple[Run, int]]],
        show: Callable[[EagerCache, str], None],
    ) -> None:
        self._selected, self._show = selected, show
        self._options = widgets.Text(
            description="Compile options",
            placeholder='{"cpp.simdlen": 1}',
            tooltip="Settings of torch._inductor.config, as JSON",
            style={"description_width": "initial"},
        )
        self.inputs = [
            button("Compile the selected op", self._compile),
            button("Remove its kernel", self._remove),
            self._options,
        ]
        self.box = widgets.HBox(self.inputs, layout={"flex_flow": "row wrap"})

    @cached_property
    def _cache(self) -> EagerCache:
        """One cache object for all trials, so that its page lists each beside the earlier ones."""
        return eager_cache()

    def _compile(self) -> None:
        text = self._options.value.strip()
        with self._selected() as (run, op_id):
            trial = self._cache.compile_op(run, op_id, options=typed_value(text) if text else None)
        self._show(self._cache, str(trial))

    def _remove(self) -> None:
        with self._selected() as (run, op_id):
            removed = self._cache.remove_op(run, op_id)
        self._show(self._cache, f"Removed {units.count(removed, 'kernel')}.")
