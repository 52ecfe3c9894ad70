"""The arguments of `explore` and of the functions that share them, each declared once.

To add an argument, declare it in `declared.py`, and read it where it has its effect. The
signatures, docstrings, flags, reference pages and `Explorer`'s controls follow.

Nearly every package imports this one, so it must import nothing slow.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from explorer.arguments.declared import Arguments, Settings

__all__ = ["Arguments", "Settings", "Step"]


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a method, in the sequence that `explore` is given as `calls`.

    Attributes:
        args: The call's positional inputs.
        kwargs: Keyword inputs, which add to the example's or replace them.
        method: The name of the method to call.
        label: Steps with the same label are timed and profiled together, apart from the rest.
    """

    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    method: str = "forward"
    label: str | None = None
