"""Leaves passes out of the backends' preprocess. The result is not what ExecuTorch would build.

The code from `run.script()` imports this module by name, so it must stay where it is.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from explorer.backends import registry
from explorer.capture import pass_hooks, targets
from explorer.capture.adapter import backend_class_named
from explorer.capture.hooks import ONE_AT_A_TIME, Hooks, UpstreamCall
from explorer.capture.pass_hooks import PassCall


class _Skipper:
    """An `OnPass` that runs every pass but those with the given names."""

    def __init__(self, names: Collection[str], on_skip: Callable[[PassCall], None] | None) -> None:
        self._names, self._on_skip = {name.lower() for name in names}, on_skip
        self._in_a_pass = False

    def __call__(self, call: PassCall) -> Any:
        # A pass that another pass runs is part of the outer one, as it is in `run.passes`.
        if self._in_a_pass:
            return call.apply()
        if call.name.lower() in self._names:
            if self._on_skip:
                self._on_skip(call)
            return call.unchanged
        self._in_a_pass = True
        try:
            return call.apply()
        finally:
            self._in_a_pass = False


@contextlib.contextmanager
def passes_skipped(
    names: Collection[str], on_skip: Callable[[PassCall], None] | None = None
) -> Iterator[None]:
    """A context in which no backend's preprocess runs the passes that have these names."""
    skipper = _Skipper(names, on_skip)

    def lower(call: UpstreamCall, backend_id: str) -> Any:
        if (backend_class := backend_class_named(backend_id)) is None:
            return call()
        with Hooks() as inner:
            pass_hooks.catch_passes(inner, skipper)
            pass_hooks.catch_functions(inner, sys.modules[backend_class.__module__], skipper)
            registry.for_backend_class(backend_id).catch_passes(inner, backend_class, skipper)
            return call()

    with ONE_AT_A_TIME, Hooks() as hooks:
        hooks.wrap(targets.LOWER_PARTITIONS, lower)
        yield
