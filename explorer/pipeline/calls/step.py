"""`Step`, which imports nothing slow."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Step:
    """One call in `explore`'s `calls`.

    Attributes:
        kwargs: They add to the example's, or take their place.
        label: The steps with one label are timed and profiled together, apart from the rest.
    """

    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    method: str = "forward"
    label: str | None = None
