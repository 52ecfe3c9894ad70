"""Temporary wrappers around upstream functions.

A hook takes an `UpstreamCall`, then the parameters that its `Target` names. Every hook is removed
when its `Hooks` block ends. A target that is gone or changed, and any error of the hook's own,
becomes a gap: upstream's call then goes on as if there were no hook.
"""

import contextlib
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from explorer.capture.targets import Target
from explorer.record.run import Gap, Record

Hook = Callable[..., Any]
# Hooks are process-wide and must be undone in order, so threads take turns at holding any.
ONE_AT_A_TIME = threading.RLock()
_ABSENT: Any = object()
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class _Parameters:
    """Finds a target's parameters in a call: by name, or else by their place."""

    def __init__(self, function: Callable[..., Any], names: tuple[str, ...], skipped: int) -> None:
        self.signature = inspect.signature(function)
        declared = self.signature.parameters
        positional = [name for name, each in declared.items() if each.kind in _POSITIONAL]
        self.places: dict[str, tuple[int | None, str]] = {}
        for at, name in enumerate(names, skipped):
            if name in declared:
                self.places[name] = (positional.index(name) if name in positional else None, name)
            else:
                self.places[name] = (at, positional[at] if at < len(positional) else name)

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
        for at, keyword in self.places.values():
            if at is not None and at < len(args):
                yield args[at]
            elif keyword in kwargs:
                yield kwargs[keyword]
            elif (declared := self.signature.parameters.get(keyword)) is None:
                raise TypeError(f"it no longer takes `{keyword}`")
            else:
                yield declared.default

    def replaced(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], values: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        new_args, new_kwargs = list(args), dict(kwargs)
        for name, value in values.items():
            at, keyword = self.places[name]
            if at is not None and at < len(args):
                new_args[at] = value
            else:
                new_kwargs[keyword] = value
        return new_args, new_kwargs


class UpstreamCall:
    """A call that a hook has caught. Calling it runs upstream's function as it was called.

    Attributes:
        result, error: What upstream's function returned or raised, once it has.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: _Parameters,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.function, self._parameters = function, parameters
        self.args, self.kwargs = args, kwargs
        self.result: Any = _ABSENT
        self.error: Exception | None = None

    @property
    def receiver(self) -> Any:
        """A method's `self` or `cls`."""
        return self.args[0]

    def arguments(self) -> dict[str, Any]:
        """The arguments that were passed, by parameter name."""
        return dict(self._parameters.signature.bind(*self.args, **self.kwargs).arguments)

    def __call__(self, **replacements: Any) -> Any:
        """Run upstream's function. `replacements` override parameters that the target names."""
        args, kwargs = self._parameters.replaced(self.args, self.kwargs, replacements)
        return self.instead(lambda: self.function(*args, **kwargs))

    def instead(self, other: Callable[[], Any]) -> Any:
        """Run other upstream code in this call's place. Its error is upstream's, not a gap."""
        try:
            self.result = other()
        except Exception as error:
            self.error = error
            raise
        return self.result


class Hooks(contextlib.ExitStack):
    """A set of hooks that are removed together. Their faults are gaps in `record`'s `stage`."""

    def __init__(self, record: Record | None = None, stage: str = "") -> None:
        super().__init__()
        self.record = record
        self.stage = stage

    def wrap(self, target: Target, hook: Hook, *, on: Any = None) -> None:
        """Hook a target; with `on`, that subclass's or that instance's version of it."""
        try:
            if target.decorated:
                self._wrap_decorated(target, hook)
            elif target.overload:
                self._wrap_overload(target, hook)
            else:
                self._wrap_attribute(target, hook, target.owner() if on is None else on)
        except (ImportError, AttributeError):
            self.note_gap(
                Gap(self.stage, _what(target), "the installed version lacks that function.")
            )

    def check(self, target: Target, what: str) -> bool:
        """Whether a target is as assumed, locals included. If not, `what` is noted as a gap."""
        if problem := target.problem():
            self.note_gap(Gap(self.stage, what, f"{problem}."))
        return problem is None

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Give an attribute another value until the block ends."""
        own = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if own is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, own)

    def note_gap(self, gap: Gap) -> None:
        """Add a gap to the record, if there is a record."""
        if self.record is not None:
            self.record.note_gap(gap)

    def _wrap_decorated(self, target: Target, hook: Hook) -> None:
        cell = target.closure_cell()
        original = cell.cell_contents
        self.callback(setattr, cell, "cell_contents", original)
        cell.cell_contents = self._hooked(original, target, hook, inspect.isclass(target.owner()))

    def _wrap_overload(self, target: Target, hook: Hook) -> None:
        kind, original = target.registration()
        register = getattr(target.owner(), target.attribute).register
        self.callback(register, kind, original)
        register(kind, self._hooked(original, target, hook, False))

    def _wrap_attribute(self, target: Target, hook: Hook, owner: Any) -> None:
        name = target.attribute
        static = inspect.getattr_static(owner, name)
        if not inspect.isclass(owner):
            self.set(owner, name, self._hooked(getattr(owner, name), target, hook, False))
        elif isinstance(static, classmethod | staticmethod):
            hooked = self._hooked(static.__func__, target, hook, isinstance(static, classmethod))
            self.set(owner, name, type(static)(hooked))
        else:
            self.set(owner, name, self._hooked(static, target, hook, True))

    def _hooked(
        self, original: Callable[..., Any], target: Target, hook: Hook, has_receiver: bool
    ) -> Callable[..., Any]:
        # Most hooks are never called, and reading a signature is slow.
        parameters: _Parameters | None = None

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            nonlocal parameters
            parameters = parameters or _Parameters(original, target.parameters, int(has_receiver))
            call = UpstreamCall(original, parameters, args, kwargs)
            try:
                return hook(call, *parameters.read(args, kwargs))
            except Exception as error:
                if error is call.error:
                    raise
                self.note_gap(gap_from(self.stage, _what(target), error))
            if call.error:
                raise call.error
            return call() if call.result is _ABSENT else call.result

        return hooked


def _what(target: Target) -> str:
    return f"What {target.name} does"


def gap_from(stage: str, what: str, error: BaseException) -> Gap:
    """A gap for an exception in the explorer's own code, with its traceback."""
    detail = f"{type(error).__name__}: {error}"
    return Gap(stage, what, detail, "".join(traceback.format_exception(error)))


@contextlib.contextmanager
def observing(record: Record, stage: str, what: str) -> Iterator[None]:
    """Turn a fault in the explorer's own work into a gap, so that the lowering goes on."""
    try:
        yield
    except Exception as error:
        record.note_gap(gap_from(stage, what, error))
