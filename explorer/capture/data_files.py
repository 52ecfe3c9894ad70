"""Writes a program's files, and decides which `.ptd` in a folder belongs to which `.pte`.

A `.pte` names its weights by key, and never by file. Upstream gives every program's `.ptd` the same
default name, and two models often have the same keys. So where that name is another program's,
`decoder.pte` gets `decoder.pte.NAME.ptd`.
"""

import hashlib
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from explorer.capture.program_files import DataFile, Extent, open_data, open_program
from explorer.errors import WrongCall, WrongValue
from explorer.util import units
from explorer.util.files import Contents, write_to, write_together

_CHUNK = 2**20


def data_beside(pte: Path, needed: Collection[str]) -> tuple[list[DataFile], list[str]]:
    """The `.ptd` files in its folder that hold these keys, and why any other could not be read."""
    found, problems = _readable_data(pte.parent) if needed else ([], [])
    chosen: dict[Path, DataFile] = {}
    for key in needed:
        if len(holders := _holders(pte, key, found)) > 1:
            names = units.listing([each.path.name for each in holders])
            raise WrongValue(
                f"{names} each hold weights that {pte.name} could use. Name the right one with "
                "`data`, or `--data`."
            )
        chosen |= {each.path: each for each in holders}
    return list(chosen.values()), problems


def ptd_name(tag: str) -> str:
    """The name of the file that upstream writes for this external tag."""
    return tag if tag.endswith(".ptd") else f"{tag}.ptd"


def write_files(manager: Any, pte: Path) -> list[Path]:
    """Write an `ExecutorchProgramManager`'s `.pte` and `.ptd` files. Returns the `.ptd` paths."""
    data = {ptd_name(tag): cord.write_to_file for tag, cord in manager._tensor_data.items()}
    return write_program(pte, manager.write_to_file, data)


def write_program(pte: Path, program: Contents, data: Mapping[str, Contents]) -> list[Path]:
    """Write a `.pte`, and its `.ptd` files beside it. Returns the `.ptd` paths.

    They keep the names in `data`, unless that would replace weights that are not this program's.
    """
    paths = [pte.with_name(name) for name in data]
    if data and _needs_own_names(pte, data):
        paths = [pte.with_name(f"{pte.name}.{name}") for name in data]
    write_together({**dict(zip(paths, data.values(), strict=True)), pte: program})
    if renamed := [path.name for path in paths if path.name not in data]:
        warnings.warn(
            f"The weights of {pte.name} were written to {units.listing(renamed)}, to keep them "
            "apart from the other .ptd files in its folder. Load it with that, and not with "
            f"{units.listing(list(data))}.",
            stacklevel=2,
        )
    return paths


def _readable_data(folder: Path) -> tuple[list[DataFile], list[str]]:
    found, problems = [], []
    for path in sorted(folder.glob("*.ptd")):
        try:
            found.append(open_data(path))
        except WrongCall as error:
            problems.append(str(error))
    return found, problems


def _holders(pte: Path, key: str, data: list[DataFile]) -> list[DataFile]:
    """The likeliest files to hold this weight for a program. One named after the program wins."""
    holders = [each for each in data if key in each.keys]
    return (
        [each for each in holders if _is_named_after(pte, each.path)]
        or [each for each in holders if each.path == pte.with_suffix(".ptd")]
        or [each for each in holders if not _is_named_after_another(each.path)]
    )


def _is_named_after(pte: Path, ptd: Path) -> bool:
    return ptd.stem.startswith(f"{pte.name}.")


def _is_named_after_another(ptd: Path) -> bool:
    stem, suffix, _ = ptd.stem.partition(".pte.")
    return bool(suffix) and ptd.with_name(f"{stem}.pte").exists()


def _needs_own_names(pte: Path, data: Mapping[str, Contents]) -> bool:
    """Whether the `.ptd` files must be named after the `.pte`, to be found or to do no harm."""
    present = {path.name: path for path in pte.parent.glob("*.ptd")}
    # Opening the program would prefer these to any file of another name.
    has_own = any(_is_named_after(pte, path) for path in present.values())
    if has_own or pte.with_suffix(".ptd").name in present.keys() - data.keys():
        return True
    return any(
        name in present and not _holds(present[name], contents) and not _is_own(pte, present[name])
        for name, contents in data.items()
    )


def _is_own(pte: Path, ptd: Path) -> bool:
    """Whether the program at `pte` reads this `.ptd`, and no other program in the folder does."""
    others = (each for each in pte.parent.glob("*.pte") if each != pte and each.is_file())
    data = _readable_data(pte.parent)[0]
    file = next((each for each in data if each.path == ptd), None)
    if file is None or not pte.is_file():
        return False
    return _reads(pte, file, data) and not any(_reads(each, file, data) for each in others)


def _reads(pte: Path, file: DataFile, data: list[DataFile]) -> bool:
    """Whether a program takes any weight from `file`. An unreadable program is assumed to.

    A key is sought as text, since each delegate keeps its keys in a format of its own.
    """
    try:
        program = open_program(pte)
    except WrongCall:
        return True
    keys = [
        key.encode()
        for key in file.keys.keys() - program.keys.keys()
        if file in _holders(pte, key, data)
    ]
    plans = program.program.execution_plan
    blobs = (program.blob(delegate) for plan in plans for delegate in plan.delegates)
    parts = (Extent(pte, 0, program.program_size), *blobs)
    texts = (each.read(0, len(each)) if isinstance(each, Extent) else each for each in parts)
    return any(key in text for text in texts for key in keys)


def _holds(path: Path, contents: Contents) -> bool:
    """Whether a file already has exactly these bytes, as when programs share their weights."""
    if not path.is_file():
        return False
    old, new = hashlib.sha256(), hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            old.update(chunk)
    sink: Any = SimpleNamespace(write=new.update)
    write_to(sink, contents)
    return old.digest() == new.digest()
