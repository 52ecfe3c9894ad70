"""Checks of one argument each, which need neither torch nor ExecuTorch.

Each takes the argument's name and value, and returns the value in its one form.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from explorer.arguments.address import Address
from explorer.errors import MissingFile, WrongType, WrongValue, matching
from explorer.record.quantization import TOP1
from explorer.record.run import ALL_STAGES

_EXTRA_CONTENDERS = ("portable", "torch.compile")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_amount(value: Any) -> bool:
    return _is_number(value) and value >= 0


def _require(holds: bool, name: str, what: str, value: Any) -> Any:
    if not holds:
        raise WrongValue(f"{name} must be {what}, not {value!r}")
    return value


def _require_type(holds: bool, name: str, what: str, value: Any) -> Any:
    if not holds:
        raise WrongType(f"{name} must be {what}, not {value!r}")
    return value


def boolean(name: str, value: Any) -> Any:
    """Accept True or False."""
    return _require_type(isinstance(value, bool), name, "True or False", value)


def text(name: str, value: Any) -> Any:
    """Accept a string."""
    return _require_type(isinstance(value, str), name, "a string", value)


def count(name: str, value: Any) -> Any:
    """Accept an integer from 0 up."""
    return _require(type(value) is int and value >= 0, name, "a count", value)


def positive_integer(name: str, value: Any) -> Any:
    """Accept an integer from 1 up."""
    return _require(type(value) is int and value >= 1, name, "a positive integer", value)


def number(name: str, value: Any) -> Any:
    """Accept any finite number."""
    return _require(_is_number(value), name, "a number", value)


def amount(name: str, value: Any) -> Any:
    """Accept a finite number from 0 up."""
    return _require(_is_amount(value), name, "a number from 0 up", value)


def decibels(name: str, value: Any) -> Any:
    """Accept a finite number of decibels from 0 up."""
    return _require(_is_amount(value), name, "a number of decibels", value)


def seconds(name: str, value: Any) -> Any:
    """Accept a finite time from 0 up."""
    return _require(_is_amount(value), name, "a number of seconds", value)


def positive_seconds(name: str, value: Any) -> Any:
    """Accept a finite time above 0."""
    return _require(_is_amount(value) and value > 0, name, "a positive number of seconds", value)


def seconds_or_infinity(name: str, value: Any) -> Any:
    """Accept a time from 0 up, or `math.inf` for no limit."""
    return value if isinstance(value, float) and value == math.inf else seconds(name, value)


def tolerance(name: str, value: Any) -> tuple[float, ...]:
    """Accept `(rtol, atol)`."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_amount, value))
    return tuple(_require(is_pair, name, "a pair (rtol, atol) of numbers", value))


def stage(name: str, value: Any) -> str:
    """Accept a stage's name, in any letter case."""
    return matching(f"stage for {name}:", value, ALL_STAGES)


def metric(name: str, value: Any) -> Any:
    """Accept a built-in metric's name, or a function."""
    if isinstance(value, str):
        return matching(name, value, [TOP1])
    what = f"{TOP1!r} or a function of two sets of outputs"
    return _require_type(callable(value), name, what, value)


def one_or_several(name: str, value: Any) -> tuple[Any, ...]:
    """Accept None, one item or an iterable of items, and make a tuple of them."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def contenders(name: str, value: Any) -> tuple[str, ...]:
    """Accept names of the contenders that are timed only on request."""
    names = one_or_several(name, value)
    return tuple(matching("contender", each, _EXTRA_CONTENDERS) for each in names)


def pass_names(name: str, value: Any) -> tuple[str, ...]:
    """Accept passes by name, class or function, and give each name once."""
    passes = (each for each in one_or_several(name, value) if each is not None)
    names: list[Any] = [getattr(each, "__name__", each) for each in passes]
    are_names = all(isinstance(each, str) and each.strip() for each in names)
    _require_type(are_names, name, "names from `run.passes`", value)
    return tuple(dict.fromkeys(each.strip() for each in names))


def transform_passes(name: str, value: Any) -> Any:
    """Accept the forms that `to_edge_transform_and_lower` takes its passes in."""
    if not (hasattr(value, "passes") or isinstance(value, list | tuple | dict)):
        raise WrongType(
            f"{name} must be a list of passes, a dict of lists or a pass manager, not "
            f"{type(value).__name__}"
        )
    return value


def values_by_name(name: str, value: Any) -> Any:
    """Accept a mapping whose keys are strings."""
    is_by_name = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return _require_type(is_by_name, name, "a dict of values by name", value)


def data_files(name: str, value: Any) -> tuple[Any, ...]:
    """Accept one path or several."""
    paths = one_or_several(name, value)
    are_paths = all(isinstance(each, str | os.PathLike) for each in paths)
    _require_type(are_paths, name, "the path of a .ptd, or a list of them", value)
    return paths


def device(name: str, value: Any) -> str | None:
    """A device's address, in its one spelling."""
    return None if text(name, value) is None else str(Address.of(value))


def file(name: str, value: Any) -> Path | None:
    """The absolute path of a file that exists."""
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise WrongType(f"{name} must be a path, not {value!r}")
    if not (path := Path(value).expanduser().absolute()).is_file():
        raise MissingFile(f"{name}: there is no file at {path}")
    return path


def text_or_file(name: str, value: Any) -> Any:
    """Accept a string, or a `Path` to a UTF-8 file, which is read."""
    if not isinstance(value, os.PathLike):
        return text(name, value)
    try:
        return Path(file(name, value) or "").read_text("utf-8-sig")
    except UnicodeError:
        raise WrongValue(f"{name}: {os.fspath(value)} is not saved as UTF-8") from None


def files(name: str, value: Any) -> tuple[Path, ...]:
    """The absolute paths of files that exist, from one path or a list."""
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(filter(None, (file(name, each) for each in listed))))


def has_generator(given: Any) -> bool:
    """Whether an iterable, or one of those in a dict by method, can be read only once."""
    parts = given.values() if isinstance(given, Mapping) else [given]
    return any(isinstance(each, Iterator) for each in parts)
