"""The errors for a wrong call. Any other exception that leaves the explorer is its own fault."""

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


def unknown(what: str, given: object, choices: Iterable[str]) -> WrongValue:
    """The error for a name that is not one of `choices`, with the nearest that is."""
    names = list(choices)
    close = difflib.get_close_matches(str(given).lower(), names, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    valid = f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
    return WrongValue(f"unknown {what} {given!r}.{hint} {valid}")
