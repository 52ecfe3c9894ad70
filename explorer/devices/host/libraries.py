"""Loads the user's `libraries` into the runtime. Only a child process calls these functions."""

import ctypes
import platform
import re
from pathlib import Path

_ELF = b"\x7fELF"
# ELF's `e_machine`, in the words of `platform.machine()`.
_MACHINES = {3: "i686", 40: "armv7l", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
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
        with path.open("rb") as file:
            header = file.read(20)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    if platform.system() == "Linux" and not header.startswith(_ELF):
        return "it is not a shared library"
    # The loader reports a library for another architecture as a file that does not exist.
    built_for = _MACHINES.get(int.from_bytes(header[18:], "little"))
    if header.startswith(_ELF) and built_for not in (None, platform.machine()):
        return f"it was built for {built_for}, and this machine is {platform.machine()}"
    if symbol := _UNDEFINED.search(message):
        return (
            f"it needs the symbol {symbol[1]}, which nothing defines. Build it against the headers "
            "of the installed ExecuTorch, and link it with that `libexecutorch.so`"
        )
    if (needed := _NOT_FOUND.match(message)) and needed[1] != str(path):
        return f"it needs {needed[1]}, which was not found"
    return message.removeprefix(f"{path}: ")
