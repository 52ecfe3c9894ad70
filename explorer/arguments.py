"""The caller's choices for measuring."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from explorer.errors import WrongType, WrongValue, matching
from explorer.record.quantization import DEFAULT_MIN_SQNR_DB, TOP1

EXTRA_CONTENDERS = ("portable", "torch.compile")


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


@dataclass(frozen=True)
class Settings:
    """`explore`'s arguments of the same names."""

    timeout: float = 120.0
    benchmark_seconds: float = 2.0
    threads: int | None = None
    contenders: tuple[str, ...] = ()
    tolerance: tuple[float, float] | None = None
    profile: bool = True
    metric: Callable[[Any, Any], Any] | str | None = None
    min_sqnr_db: float | None = None
    min_metric: float | None = None
    generated_inputs: int = 3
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
        if type(self.generated_inputs) is not int or self.generated_inputs < 0:
            raise WrongValue(f"generated_inputs must be a count, not {self.generated_inputs!r}")
        self._check_accuracy()
        pair = self.tolerance
        if pair is not None and not (
            isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_number, pair))
        ):
            raise WrongValue(f"tolerance must be a pair (rtol, atol) of numbers, not {pair!r}")

    def _check_accuracy(self) -> None:
        if isinstance(self.metric, str):
            matching("metric", self.metric, [TOP1])
        elif not (self.metric is None or callable(self.metric)):
            raise WrongType(
                f"metric must be {TOP1!r} or a function of two sets of outputs, not {self.metric!r}"
            )
        if not (self.min_sqnr_db is None or _is_number(self.min_sqnr_db)):
            raise WrongValue(f"min_sqnr_db must be a number of decibels, not {self.min_sqnr_db!r}")
        if (least := self.min_metric) is None:
            return
        if not (isinstance(least, int | float) and (_is_number(least) or _is_number(-least))):
            raise WrongValue(f"min_metric must be a number, not {least!r}")
        if self.metric is None:
            raise WrongValue(f"min_metric needs a metric, such as metric={TOP1!r}")
        if isinstance(self.metric, str) and not 0 <= least <= 1:
            raise WrongValue(f"min_metric for {TOP1} is a share from 0 to 1, not {least!r}")

    @property
    def least_sqnr_db(self) -> float | None:
        """The default applies only where no `min_metric` decides in its place."""
        is_default = self.min_sqnr_db is None and self.min_metric is None
        return DEFAULT_MIN_SQNR_DB if is_default else self.min_sqnr_db

    @property
    def has_accuracy_goal(self) -> bool:
        """Whether the caller said how much accuracy is needed, which lets `optimize` quantise."""
        return self.min_sqnr_db is not None or self.min_metric is not None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
