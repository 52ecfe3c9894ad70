"""Runs a target's code as `python` would, and keeps its output off the command's own."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle

from explorer.util.files import real_path

_STDOUT, _STDERR = 1, 2
# The modules first imported while each folder's target ran.
_imported_for: dict[Path, set[str]] = {}


def module_files(name: str) -> list[Path]:
    """The files of a module and of the packages above it, without importing any."""
    top, *rest = name.split(".")
    if not top.isidentifier():
        return []
    specs = [PathFinder.find_spec(top, [os.getcwd()]) or _installed(top)]
    for part in rest:
        folders = specs[-1].submodule_search_locations if specs[-1] else None
        specs.append(PathFinder.find_spec(part, list(folders or ())))
    return [real_path(spec.origin) for spec in specs if spec and spec.origin]


def _installed(name: str) -> ModuleSpec | None:
    return None if name == "__main__" else importlib.util.find_spec(name)


@contextlib.contextmanager
def as_under_python(where: str) -> Iterator[None]:
    """Give a file or a module the `sys.argv` and `sys.path` that it would have as a script."""
    folder = real_path(where).parent if where.endswith(".py") else Path.cwd()
    # The second target of a comparison may have other files of the same names.
    for other in [each for each in _imported_for if each != folder]:
        _forget(_imported_for.pop(other), other)
    argv, known = sys.argv, set(sys.modules)
    sys.argv = [where]
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.argv = argv
        _imported_for.setdefault(folder, set()).update(set(sys.modules) - known)
        with contextlib.suppress(ValueError):  # The target may have taken it off.
            sys.path.remove(str(folder))


def _forget(names: set[str], folder: Path) -> None:
    """Unload those of these modules that are directly in the folder, and not in a venv below it."""
    own = {name for name in names if "." not in name and _is_in(sys.modules.get(name), folder)}
    for name in names:
        if name.partition(".")[0] in own:
            sys.modules.pop(name, None)


def _is_in(module: ModuleType | None, folder: Path) -> bool:
    attributes = getattr(module, "__dict__", {})
    places = attributes.get("__path__") or [attributes.get("__file__")]
    return any(Path(place).parent == folder for place in places if isinstance(place, str))


@contextlib.contextmanager
def loaded_as_main(where: str) -> Iterator[ModuleType]:
    """Import a file or a module. In the block, pickles made by `python FILE` find its classes."""
    real_main = sys.modules["__main__"]
    try:
        module = _run_file(where) if where.endswith(".py") else importlib.import_module(where)
        sys.modules["__main__"] = module
        yield module
    finally:
        sys.modules["__main__"] = real_main


def _run_file(where: str) -> ModuleType:
    """Run a file as a module of its own name, so that its `__main__` block does not run."""
    path = real_path(where)
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    spec = ModuleSpec(name, None, origin=str(path))
    module = importlib.util.module_from_spec(spec)
    module.__file__ = str(path)
    sys.modules[name] = sys.modules["__main__"] = module
    # Its classes go to the timing process whole, so that it is not run again there.
    cloudpickle.register_pickle_by_value(module)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextlib.contextmanager
def output_on_stderr() -> Iterator[None]:
    """Send all output in the block to standard error, even that of subprocesses and native code."""
    _flush()
    real_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(real_stdout, _STDOUT)
        os.close(real_stdout)


def end_output() -> None:
    """Send what is printed from now on, as by an exit handler, to standard error."""
    _flush()
    os.dup2(_STDERR, _STDOUT)


def _flush() -> None:
    sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)
