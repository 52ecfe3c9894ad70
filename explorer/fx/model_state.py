"""The Python state of a user's model: finds what a call changes in it, and undoes that.

`ModelState` keeps every object that the model can reach, torch's own dictionaries included, in
order to restore them. `Attributes` compares only the user's attributes, by name and by value.
"""

import contextlib
import copy
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy
import torch

from explorer.fx.fingerprints import bytes_of
from explorer.record.graph import Frame

_CONTAINERS = (list, dict, set, deque)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "executorch"}
_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType)
# Torch's own attributes of every module. They include the buffers, which export does follow.
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_ABSENT = "absent"


class ModelState:
    """A snapshot of what a model holds, in its attributes and in theirs, that can be restored.

    Attributes:
        is_tied_to_original: The model holds a function that refers to something mutable, as a hook
            that stores features does. A deep copy would share that function, and so would write
            to the original model while it read from itself.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.is_tied_to_original = False
        self._contents: list[tuple[Any, list[Any]]] = []
        self._tensors: list[torch.Tensor] = []
        seen: dict[int, Any] = {}
        waiting: list[Any] = [model]
        while waiting:
            item = waiting.pop()
            if not isinstance(item, _ATOMS) and id(item) not in seen:
                seen[id(item)] = item
                waiting += self._note(item)

    def _note(self, item: Any) -> list[Any]:
        """Remember an object's contents, and return the objects to visit next."""
        if isinstance(item, torch.Tensor):
            if type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided:
                self._tensors.append(item)
            return []
        if isinstance(item, types.FunctionType):
            self.is_tied_to_original |= not all(isinstance(v, _ATOMS) for v in _variables(item))
            return []
        if isinstance(item, types.MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, functools.partial):
            return [item.func, *item.args, *item.keywords.values()]
        if isinstance(item, tuple):
            return list(item)
        if isinstance(item, _CONTAINERS):
            self._contents.append((item, held := _held_by(item)))
            return held
        return [getattr(item, "__dict__", None)] if _belongs_to_model(item) else []

    @contextlib.contextmanager
    def restored(self, *, values: bool = False) -> Iterator[None]:
        """Undo the block's changes. With `values`, its writes to tensors too, at a copy's cost."""
        copies = [(each, each.detach().clone()) for each in self._tensors] if values else []
        try:
            yield
        finally:
            for container, held in self._contents:
                _refill(container, held)
            for tensor, before in copies:
                if tensor.shape != before.shape:
                    tensor.data = before
                elif not tensor.equal(before):
                    tensor.data.copy_(before)


class Attributes:
    """Finds which Python attributes of a model change in a call. Export freezes their values.

    It covers the model, its submodules and the plain objects that they hold, by dotted name.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._registered = {id(each) for each in (*model.parameters(), *model.buffers())}
        self._at_first = self._fingerprints()

    def changed(self) -> list[str]:
        """The names of the attributes that were added or changed since this object was made."""
        now = self._fingerprints()
        return [name for name in now if now[name] != self._at_first.get(name, _ABSENT)]

    def resetter(self, name: str) -> Callable[[], None]:
        """A function that sets an attribute back to the value that it has at this call."""
        holder, key = self._place(name)
        kept = {key: holder[key]} if key in holder else {}
        kept = copy.deepcopy(kept)

        def reset() -> None:
            holder.pop(key, None)
            holder.update(copy.deepcopy(kept))

        return reset

    @contextlib.contextmanager
    def lines_that_change(
        self, names: Collection[str], is_hidden: Callable[[str], bool]
    ) -> Iterator[dict[str, Frame]]:
        """Trace the block, and fill a dictionary with the first line that changes each attribute.

        Files for which `is_hidden` is true are not traced.
        """
        found: dict[str, Frame] = {}
        before = {name: self._fingerprint_of(name) for name in names}

        def on_call(frame: types.FrameType, *_: Any) -> Any:
            code, line = frame.f_code, frame.f_lineno

            def on_line(frame: types.FrameType, *_: Any) -> Any:
                nonlocal line
                for name in before.keys() - found.keys():
                    if self._fingerprint_of(name) != before[name]:
                        found[name] = Frame(code.co_filename, line, code.co_name)
                line = frame.f_lineno
                return on_line

            return None if len(found) == len(before) or is_hidden(code.co_filename) else on_line

        debugger = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield found
        finally:
            sys.settrace(debugger)

    def _place(self, name: str) -> tuple[dict[str, Any], str]:
        *path, key = name.split(".")
        holder: Any = self._model
        for part in path:
            holder = getattr(holder, part, None)
        return getattr(holder, "__dict__", {}), key

    def _fingerprint_of(self, name: str) -> Any:
        holder, key = self._place(name)
        return self._fingerprint(holder[key], set()) if key in holder else _ABSENT

    def _fingerprints(self) -> dict[str, Any]:
        found = {}
        waiting: list[tuple[str, Any]] = list(self._model.named_modules())
        seen = {id(holder) for _, holder in waiting}
        for path, holder in waiting:
            for key, value in vars(holder).items():
                name = f"{path}.{key}" if path else key
                if key in _OF_EVERY_MODULE or id(value) in seen:
                    continue
                if _has_own_attributes(value):
                    seen.add(id(value))
                    waiting.append((name, value))
                else:
                    found[name] = self._fingerprint(value, set())
        return found

    def _fingerprint(self, value: Any, seen: set[int]) -> Any:
        """A summary that stays equal while the value does. Numbers are text, so that NaN is too."""
        if isinstance(value, str | bytes | int | float | complex | numpy.generic | None):
            return repr(value)
        if id(value) in seen or id(value) in self._registered:
            return "known"
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta:
            return value.shape, hash(bytes_of(value).cpu().numpy().tobytes())
        if isinstance(value, numpy.ndarray):
            return hash(value.tobytes())
        seen.add(id(value))
        if _has_own_attributes(value):
            value = vars(value)
        if isinstance(value, (tuple, *_CONTAINERS)):
            return [self._fingerprint(each, seen) for each in _held_by(value)]
        return type(value)


def _has_own_attributes(value: Any) -> bool:
    """Whether a value is a plain object of the user's, whose attributes are followed."""
    is_plain = not (callable(value) or isinstance(value, torch.Tensor | list | dict | tuple))
    return is_plain and _belongs_to_model(value) and hasattr(value, "__dict__")


def _belongs_to_model(item: Any) -> bool:
    """Whether an object is the model's own, unlike a logger or a lock that others share."""
    is_own = isinstance(item, torch.nn.Module | types.SimpleNamespace)
    return is_own or type(item).__module__.partition(".")[0] not in _LIBRARIES


def _variables(function: types.FunctionType) -> Iterator[Any]:
    """What a function refers to besides its arguments. Torch's own refer to no model."""
    if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return
    yield from function.__defaults__ or ()
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            yield cell.cell_contents


def _held_by(container: Any) -> list[Any]:
    """A container's items; for a dictionary, each key and then its value."""
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container)


def _refill(container: Any, held: list[Any]) -> None:
    if list(map(id, _held_by(container))) == list(map(id, held)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(held[::2], held[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(held)
    else:
        container.extend(held)


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Put Python's, numpy's and torch's global random generators back afterwards."""
    pythons, numpys = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(pythons)
        numpy.random.set_state(numpys)
