"""Temporary wrappers around upstream functions.

A hook takes the original function first, then its arguments. Every hook is removed when its
`Hooks` block ends, and one whose target is gone is reported as a gap instead of raising.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from explorer.record.run import Gap, Record

Hook = Callable[..., Any]
_ABSENT = object()


class Stop(BaseException):
    """Ends a lowering early from inside upstream's call, which catches only `Exception`."""


class Hooks(contextlib.ExitStack):
    def __init__(self, record: Record | None = None, stage: str = "") -> None:
        super().__init__()
        self._record = record
        self._stage = stage

    def wrap(self, owner: Any, name: str, hook: Hook) -> None:
        """Wrap a module's function, or a method of any kind, inherited or not."""
        static = inspect.getattr_static(owner, name, _ABSENT)
        if static is _ABSENT:
            self.missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
        elif isinstance(static, classmethod | staticmethod):
            self.set(owner, name, type(static)(_around(static.__func__, hook)))
        elif inspect.isclass(owner):
            self.set(owner, name, _around(static, hook))
        else:
            self.set(owner, name, _around(getattr(owner, name), hook))

    def wrap_decorated(self, function: Any, hook: Hook) -> None:
        """Wrap the function inside ExecuTorch's `et_logger` decorator.

        Swapping the decorator's closure reaches callers that imported the name long before.
        """
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if (cell := cells.get("func")) is None:
            raise RuntimeError(
                f"this ExecuTorch defines {function.__qualname__} in a way that the explorer "
                "cannot observe; run `et-explorer doctor` for the supported versions"
            )
        original = cell.cell_contents
        self.callback(setattr, cell, "cell_contents", original)
        cell.cell_contents = _around(original, hook)

    def set(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if own is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, own)

    def missing(self, target: str) -> None:
        if self._record is not None:
            gap = Gap(self._stage, f"What {target} does", "this version does not have it.")
            self._record.note_gap(gap)


def _around(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return hooked


@contextlib.contextmanager
def observing(record: Record, stage: str, what: str) -> Iterator[None]:
    """A fault in the explorer's own reading of upstream data must not fail the user's lowering."""
    try:
        yield
    except Exception as error:
        record.note_gap(Gap(stage, what, f"{type(error).__name__}: {error}"))
