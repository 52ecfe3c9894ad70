"""Loads the user's `libraries` into the runtime. Only a child process calls these functions."""

import ctypes
import platform
import re
from pathlib import Path

from explorer.devices import elf

_UNDEFINED = re.compile(r"undefined symbol: (\S+)")
_NOT_FOUND = re.compile(r"(.+?): cannot open shared object file: No such file")


def load(path: Path) -> str | None:
    """Load a shared library, which registers what it holds. Returns why it does not load, if so."""
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        return _explained(path, str(error))
    return None


def _explained(path: Path, message: str) -> str:
    try:
        header = elf.header(path)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    if platform.system() == "Linux" and not header.startswith(elf.MAGIC):
        return "it is not a shared library"
    # The loader reports a library for another architecture as a file that does not exist.
    if (built_for := elf.architecture(header)) and not platform.machine().startswith(built_for):
        return f"it was built for {built_for}, and this machine is {platform.machine()}"
    if symbol := _UNDEFINED.search(message):
        return (
            f"it needs the symbol {symbol[1]}, which nothing defines. Build it against the headers "
            "of the installed ExecuTorch, and link it with that `libexecutorch.so`"
        )
    if (needed := _NOT_FOUND.match(message)) and needed[1] != str(path):
        return f"it needs {needed[1]}, which was not found"
    return message.removeprefix(f"{path}: ")
