"""A model's Python attributes, which export freezes: which of them a call changes, and where."""

import contextlib
import copy
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import numpy
import torch

from explorer.fx.model_state import is_the_models
from explorer.fx.tensor_copies import bytes_of
from explorer.record.graph import Frame

# Torch's own entries, among which are the buffers that export follows.
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_ABSENT = "absent"


class Attributes:
    """Those of a model, of its modules and of the objects that they hold, by dotted name."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._registered = {id(each) for each in (*model.parameters(), *model.buffers())}
        self._at_first = self._fingerprints()

    def changed(self) -> list[str]:
        now = self._fingerprints()
        return [name for name in now if now[name] != self._at_first.get(name, _ABSENT)]

    def resetter(self, name: str) -> Callable[[], None]:
        """A function that gives an attribute the value that it has now."""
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
        """Fills a dictionary with the first line of the block, by file, that changes each."""
        found: dict[str, Frame] = {}
        before = {name: self._fingerprint_of(name) for name in names}

        def on_call(frame: FrameType, *_: Any) -> Any:
            code, line = frame.f_code, frame.f_lineno

            def on_line(frame: FrameType, *_: Any) -> Any:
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
        """Something that is equal for as long as the value is. A NaN equals itself as text."""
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
        if isinstance(value, dict):
            value = [each for pair in value.items() for each in pair]
        if isinstance(value, list | tuple | set | deque):
            return [self._fingerprint(each, seen) for each in value]
        return type(value)


def _has_own_attributes(value: Any) -> bool:
    is_plain = not (callable(value) or isinstance(value, torch.Tensor | list | dict | tuple))
    return is_plain and is_the_models(value) and hasattr(value, "__dict__")
