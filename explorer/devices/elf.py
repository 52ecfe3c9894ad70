"""Reads which architecture a program or a shared library was built for."""

from pathlib import Path

MAGIC = b"\x7fELF"
# ELF's `e_machine`, by how `uname -m` begins there.
_MACHINES = {3: "i686", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}


def header(path: Path) -> bytes:
    """The start of a file, as far as ELF names its architecture."""
    with path.open("rb") as file:
        return file.read(20)


def architecture(start: bytes) -> str | None:
    """The architecture that a `header` names. None for an unknown one, or another kind of file."""
    return _MACHINES.get(int.from_bytes(start[18:], "little")) if start.startswith(MAGIC) else None
