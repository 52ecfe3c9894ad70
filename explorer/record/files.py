"""Writes to the path that a user names, with no harm to what is there or to any input."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from explorer.errors import FolderGiven, MissingFile, NotPermitted, WrongType, WrongValue
from explorer.record.leftovers import temporary

StrPath = str | os.PathLike[str]


def real_path(path: StrPath) -> Path:
    """Absolute, with `~` and links resolved."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def check_writable(path: StrPath, argument: str = "path", inputs: Iterable[StrPath] = ()) -> Path:
    """Refuse a bad destination, or one that is among `inputs`, before any slow work is done."""
    if not isinstance(path, str | os.PathLike):
        raise WrongType(f"{argument} must be a file path, not {type(path).__name__}")
    target, folder = Path(os.path.expanduser(path)), real_path(path).parent
    if os.path.isdir(target):
        raise FolderGiven(f"{argument}: {target} is a folder; give a file name")
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise NotPermitted(f"{argument}: {target} is not writable")
    if is_stream(target):
        return target
    if any(_is_same_file(target, each) for each in inputs):
        raise WrongValue(f"{argument}: {target.name} is already used; writing to it would lose it")
    if not folder.is_dir():
        raise MissingFile(f"{argument}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise NotPermitted(f"{argument}: the folder {folder} is not writable")
    return target


def write_atomically(path: StrPath, data: bytes | Callable[[BinaryIO], object]) -> Path:
    """Write so that a failure leaves the old file whole. `data` may be a function that writes.

    A link is followed, and a pipe or a device is written to. A file keeps its mode and owner.
    """
    target = check_writable(path)
    write = (lambda file: file.write(data)) if isinstance(data, bytes) else data
    if is_stream(target):
        with target.open("wb") as stream:
            write(stream)
        return target
    final = real_path(target)
    with temporary(final.with_name(f".{uuid.uuid4().hex}.part")) as draft:
        with draft.open("xb") as file:
            if final.exists():
                _copy_permissions(final, draft)
            write(file)
        draft.replace(final)
    return target


def is_stream(path: Path) -> bool:
    """Whether a destination is a pipe or a device, which is written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _is_same_file(one: StrPath, other: StrPath) -> bool:
    first, second = real_path(one), real_path(other)
    both_exist = os.path.exists(first) and os.path.exists(second)
    return first.samefile(second) if both_exist else first == second


def _copy_permissions(old: Path, new: Path) -> None:
    # Only root may give a file away, and some file systems have no owners or modes.
    with contextlib.suppress(OSError):
        os.chown(new, old.stat().st_uid, old.stat().st_gid)
    with contextlib.suppress(PermissionError):
        shutil.copymode(old, new)
