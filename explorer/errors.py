"""The errors for a wrong call and for a fault of the machine. Any other is the explorer's bug."""

import difflib
from collections.abc import Iterable


class WrongCall(Exception):
    """The caller asked for something that cannot be done. Each kind is a built-in error too."""


class WrongValue(WrongCall, ValueError):
    """An argument has a value that cannot be used."""


class WrongType(WrongCall, TypeError):
    """An argument has a type that cannot be used."""


class UnknownArgument(WrongType, WrongValue):
    """A function was given a keyword that it does not have."""


class MissingFile(WrongCall, FileNotFoundError):
    """A file to read, or the folder to write in, does not exist."""


class FolderGiven(WrongCall, IsADirectoryError):
    """A path names a folder where a file is needed."""


class NotPermitted(WrongCall, PermissionError):
    """The user has no permission for a path."""


class MachineFault(Exception):
    """This machine cannot do the work now. A caller sees it only as a gap in the run."""


def matching(what: str, given: object, choices: Iterable[str]) -> str:
    """The choice that `given` names, in any letter case. Raises `WrongValue` if it names none."""
    names = list(choices)
    if given in names:
        return str(given)
    for name in names:
        if isinstance(given, str) and name.lower() == given.strip().lower():
            return name
    raise unknown(what, given, names)


def unknown(what: str, given: object, choices: Iterable[str]) -> WrongValue:
    """The error for a name that is not one of `choices`. Its message offers the nearest choice."""
    names = list(choices)
    close = difflib.get_close_matches(str(given).lower(), names, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    valid = f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
    return WrongValue(f"unknown {what} {given!r}.{hint} {valid}")
