"""Writes to the path that a user names, with no harm to what is there or to any input."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from explorer.errors import FolderGiven, MissingFile, NotPermitted, WrongType, WrongValue
from explorer.util.tempfiles import temporary

StrPath = str | os.PathLike[str]
# A file's bytes, or a function that writes them.
Contents = bytes | Callable[[BinaryIO], object]


def real_path(path: StrPath) -> Path:
    """The absolute path, with `~` and links resolved."""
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


def write_atomically(path: StrPath, data: Contents) -> Path:
    """Write a file so that a failure leaves the old one whole.

    A link is followed, and a pipe or a device is written to. A file keeps its mode and owner.
    """
    target = check_writable(path)
    write_together({target: data})
    return target


def write_together(files: Mapping[Path, Contents]) -> None:
    """As `write_atomically`, for files that belong together: a failed write replaces none."""
    drafts: dict[Path, Path] = {}
    with contextlib.ExitStack() as stack:
        for path, data in files.items():
            target = check_writable(path)
            if is_stream(target):
                with target.open("wb") as stream:
                    write_to(stream, data)
                continue
            final = real_path(target)
            draft = stack.enter_context(temporary(final.with_name(f".{uuid.uuid4().hex}.part")))
            with draft.open("xb") as file:
                if final.exists():
                    _copy_permissions(final, draft)
                write_to(file, data)
            drafts[draft] = final
        for draft, final in drafts.items():
            draft.replace(final)


def write_to(file: BinaryIO, data: Contents) -> None:
    """Write bytes to an open file, or call the function that writes them."""
    if isinstance(data, bytes):
        file.write(data)
    else:
        data(file)


def is_stream(path: Path) -> bool:
    """Whether a destination is a pipe or a device, which is written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def with_checksum(script: str) -> str:
    """A Python script with a checksum as its last line, for `is_unedited` to check."""
    return script + _checksum_line(script.encode()).decode()


def is_unedited(path: Path) -> bool:
    """Whether a file is still exactly what `with_checksum` returned."""
    *body, last = path.read_bytes().splitlines(keepends=True) or [b""]
    return last == _checksum_line(b"".join(body))


def _checksum_line(body: bytes) -> bytes:
    hashed = hashlib.sha256(body).hexdigest()[:16]
    return f"# Generated with checksum {hashed}. Once edited, it is not replaced.\n".encode()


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


def digest(path: Path) -> str:
    """A short hash of a file's bytes."""
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            hashed.update(chunk)
    return hashed.hexdigest()[:16]
