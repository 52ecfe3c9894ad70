"""The files that a command writes. A default name replaces only a file that the explorer wrote."""

import argparse
import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from explorer import report
from explorer.cli.flags import Given
from explorer.errors import WrongCall, WrongValue
from explorer.record import etrun
from explorer.util.files import check_writable, is_stream, real_path


@dataclass(frozen=True)
class Output:
    """A file that a command will write.

    Attributes:
        is_typed: Whether the user gave the name. It then replaces any file that is not `taken`.
        is_ours: Whether the explorer wrote the file at a path, so that a re-run may replace it.
        taken: The command's inputs and other outputs.
    """

    flag: str
    path: Path
    is_typed: bool
    is_ours: Callable[[Path], bool]
    taken: tuple[Path, ...]

    def checked(self) -> Path:
        """The path to write now. The user's code may have made files since the command began."""
        if self.is_typed:
            return check_writable(self.path, self.flag, self.taken)
        others = (self.path.with_stem(f"{self.path.stem}.{n}") for n in itertools.count(1))
        free = next(filter(self._is_free, itertools.chain([self.path], others)))
        return check_writable(free, self.flag, self.taken)

    def numbered(self, number: int) -> "Output":
        """The output of a later lowering. A pipe or a device takes every lowering's in turn."""
        if number == 1 or (self.is_typed and is_stream(self.path)):
            return self
        path = self.path.with_stem(f"{self.path.stem}-{number}")
        return dataclasses.replace(self, flag=f"lowering {number}", path=path, is_typed=False)

    def write(self, save: Callable[[Path], Path]) -> Path:
        """Call `save` with the checked path, and say on standard error where the file went."""
        path = self.checked()
        try:
            save(path)
        except OSError as error:
            raise WrongValue(f"{path} could not be written: {error.strerror or error}") from None
        why = (
            "" if path == self.path else f", since {self.path.name} is not as the explorer wrote it"
        )
        print(f"Wrote {path}{why}", file=sys.stderr)
        return path

    def _is_free(self, path: Path) -> bool:
        is_readable = path.is_file() and os.access(path, os.R_OK)
        return not os.path.lexists(path) or (is_readable and self.is_ours(path))


def output(
    flag: str,
    typed: str | None,
    default: str | None,
    is_ours: Callable[[Path], bool],
    taken: Iterable[Path],
) -> Output | None:
    """A flag's output, checked before any slow work."""
    if not (name := typed or default):
        return None
    found = Output(flag, Path(os.path.expanduser(name)).absolute(), bool(typed), is_ours, (*taken,))
    found.checked()
    return found


def destinations(
    flags: argparse.Namespace, default: str | None, inputs: Iterable[Path] = ()
) -> tuple[Output | None, Output | None]:
    """The report's and the saved run's outputs."""
    save = getattr(flags, "save", None)
    taken = [*inputs, *_scripts_among(flags.output, save)]
    page = output("--output", flags.output, default, report.is_report, taken)
    return page, output("--save", save, None, _is_saved_run, [*taken, *paths_of(page)])


def with_pte_checked(given: Given, taken: Iterable[Path]) -> Given:
    """The arguments with `--pte`, if it was typed, as an absolute path that may be written."""
    if not (typed := given.get("pte")):
        return given
    path = check_writable(typed, "--pte", [*taken, *_scripts_among(typed)])
    return given | {"pte": path.absolute()}


def paths_of(*outputs: Output | None) -> list[Path]:
    """The paths that these outputs would be written to now."""
    return [each.checked() for each in outputs if each]


def _scripts_among(*names: str | None) -> list[Path]:
    """The names that are existing Python files, any of which the model may turn out to import."""
    paths = map(real_path, filter(None, names))
    return [path for path in paths if path.suffix == ".py" and path.exists()]


def _is_saved_run(path: Path) -> bool:
    try:
        etrun.read(path)
    except WrongCall:
        return False
    return True
