"""Errors, by whose fault they are. Any other that leaves the explorer is its own."""

import difflib
from collections.abc import Iterable


class WrongCall(Exception):
    """The caller asked for something that cannot be done. Each kind is a built-in error too."""


class WrongValue(WrongCall, ValueError):
    pass


class WrongType(WrongCall, TypeError):
    pass


class MissingFile(WrongCall, FileNotFoundError):
    pass


class FolderGiven(WrongCall, IsADirectoryError):
    pass


class NotPermitted(WrongCall, PermissionError):
    pass


class MachineFault(Exception):
    """This machine cannot do the work now. A caller sees it only as a gap in the run."""


def matching(what: str, given: object, choices: Iterable[str]) -> str:
    """The one of `choices` that was meant, in any letter case."""
    names = list(choices)
    if given in names:
        return str(given)
    for name in names:
        if isinstance(given, str) and name.lower() == given.strip().lower():
            return name
    raise unknown(what, given, names)


def unknown(what: str, given: object, choices: Iterable[str]) -> WrongValue:
    """The error for a name that is not one of `choices`, with the nearest that is."""
    names = list(choices)
    close = difflib.get_close_matches(str(given).lower(), names, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    valid = f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
    return WrongValue(f"unknown {what} {given!r}.{hint} {valid}")
