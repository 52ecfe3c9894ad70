"""Lets the user's model run, and leaves it and the random generators as they were."""

import contextlib
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy
import torch

_CONTAINERS = (list, dict, set, deque)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "executorch"}
_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType)


class ModelState:
    """What a model holds now, in its attributes and in theirs.

    Attributes:
        is_tied_to_original: It holds a function that refers to something that can change, as a
            hook that stores features does. A deep copy would share that function, and so would
            write to the original while it read from itself.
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
        """Keep what it holds, and return that."""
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
        return [getattr(item, "__dict__", None)] if is_the_models(item) else []

    @contextlib.contextmanager
    def restored(self, *, values: bool = False) -> Iterator[None]:
        """Undo the block's changes. With `values`, its writes to tensors too, at a copy's cost."""
        copies = [(each, each.detach().clone()) for each in self._tensors] if values else []
        try:
            yield
        finally:
            for container, held in self._contents:
                _refill(container, held)
            for tensor, copy in copies:
                if tensor.shape != copy.shape:
                    tensor.data = copy
                elif not tensor.equal(copy):
                    tensor.data.copy_(copy)


def is_the_models(item: Any) -> bool:
    """A logger or a lock is shared with the rest of the program, and is not the model's."""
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
    """Its items; for a dictionary, each key and then its value."""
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
