"""Writing a file so that an interrupted write never destroys the one already there."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from explorer.errors import FolderGiven, MissingFile, NotPermitted, WrongType

StrPath = str | os.PathLike[str]


def check_writable(path: StrPath, argument: str = "path") -> Path:
    """Refuse a bad destination before any slow work is done."""
    if not isinstance(path, str | os.PathLike):
        raise WrongType(f"{argument} must be a file path, not {type(path).__name__}")
    target = Path(path).expanduser()
    if target.is_dir():
        raise FolderGiven(f"{argument}: {target} is a folder; give a file name")
    if not target.parent.is_dir():
        raise MissingFile(f"{argument}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise NotPermitted(f"{argument}: the folder {target.parent} is not writable")
    return target


def write_atomically(path: StrPath, data: bytes | Callable[[BinaryIO], object]) -> Path:
    """`data` is the bytes, or a function that writes them."""
    target = check_writable(path)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            if isinstance(data, bytes):
                file.write(data)
            else:
                data(file)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return target
