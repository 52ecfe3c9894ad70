"""The caller's choices for measuring."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from explorer.errors import WrongType, WrongValue
from explorer.record.quantization import DEFAULT_MIN_SQNR_DB

EXTRA_CONTENDERS = ("portable", "torch.compile")


@dataclass(frozen=True)
class Settings:
    """`explore`'s arguments of the same names."""

    timeout: float = 120.0
    benchmark_seconds: float = 2.0
    threads: int | None = None
    contenders: tuple[str, ...] = ()
    tolerance: tuple[float, float] | None = None
    profile: bool = True
    metric: Callable[[Any, Any], Any] | None = None
    min_sqnr_db: float = DEFAULT_MIN_SQNR_DB
    search_seconds: float = 60.0
    # Without it, layers are ranked only where the accuracy is too low.
    always_ranks: bool = True

    def __post_init__(self) -> None:
        for name in ("timeout", "benchmark_seconds"):
            if not _is_number(value := getattr(self, name)) or value == 0:
                raise WrongValue(f"{name} must be a positive number of seconds, not {value!r}")
        if not _is_number(self.search_seconds):
            raise WrongValue(
                f"search_seconds must be a number of seconds, not {self.search_seconds!r}"
            )
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise WrongValue(f"threads must be a positive integer, not {self.threads!r}")
        for name in self.contenders:
            if name not in EXTRA_CONTENDERS:
                raise WrongValue(
                    f"unknown contender {name!r}. Choose from: {', '.join(EXTRA_CONTENDERS)}."
                )
        if not (self.metric is None or callable(self.metric)):
            raise WrongType(
                f"metric must be a function of two sets of outputs, not {self.metric!r}"
            )
        if not _is_number(self.min_sqnr_db):
            raise WrongValue(f"min_sqnr_db must be a number of decibels, not {self.min_sqnr_db!r}")
        pair = self.tolerance
        if pair is not None and not (
            isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_number, pair))
        ):
            raise WrongValue(f"tolerance must be a pair (rtol, atol) of numbers, not {pair!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
