"""Ratios of timings, with their confidence intervals."""

import functools
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from explorer.util import units

_RESAMPLES = 1000
# Even when timed in turn, two processes that run one program differ by a few percent.
_MARGIN = 1.05
# With fewer rounds, one of two equally fast programs too often wins them all by chance.
FEWEST_ROUNDS = 5


@dataclass(frozen=True)
class Ratio:
    """One median divided by another, with a 95% interval. As a speed-up, over 1 is faster."""

    value: float
    low: float
    high: float

    @property
    def is_slower(self) -> bool:
        """Whether the whole interval shows a slow-down of over 5%."""
        return self.high * _MARGIN < 1

    @property
    def is_no_slower(self) -> bool:
        """Whether the whole interval rules out a slow-down of over 5%."""
        return self.low * _MARGIN >= 1

    @property
    def is_faster(self) -> bool:
        """Whether the whole interval shows a speed-up of over 5%."""
        return self.low > _MARGIN

    @property
    def may_hide_a_gain(self) -> bool:
        """Whether the interval holds both no gain and one that is worth having."""
        return self.low <= 1 and self.high > _MARGIN

    def __str__(self) -> str:
        """As a speed-up or a slow-down, so that the figures shown are about 1 or more."""
        if self.value >= 1:
            return self.times("faster")
        inverse = Ratio(value=1 / self.value, low=1 / self.high, high=1 / self.low)
        return inverse.times("slower")

    def times(self, pace: str) -> str:
        """The ratio in words, such as `2x faster (95% interval 1.9 to 2.2)` for `faster`."""
        factor = f"{units.number(self.value)}x {pace}"
        return f"{factor} (95% interval {units.number(self.low)} to {units.number(self.high)})"


@functools.lru_cache(maxsize=64)
def of_rounds(value: float, tops: tuple[float, ...], bottoms: tuple[float, ...]) -> Ratio:
    """The ratio `value`, with a bootstrap interval from the round medians of both sides.

    Samples within a round share the machine's conditions, so whole rounds are resampled.
    """
    low, high = _interval(lambda median: median(tops) / median(bottoms))
    return Ratio(value, min(value, low), max(value, high))


@functools.lru_cache(maxsize=64)
def of_pairs(tops: tuple[float, ...], bottoms: tuple[float, ...]) -> Ratio:
    """The median of the ratios of paired rounds, with its interval, for timings made in turn."""
    own = tuple(top / bottom for top, bottom in zip(tops, bottoms, strict=True))
    return Ratio(statistics.median(own), *_interval(lambda median: median(own)))


def _interval(
    figure: Callable[[Callable[[tuple[float, ...]], float]], float],
) -> tuple[float, float]:
    chance = random.Random(0)

    def resampled_median(values: tuple[float, ...]) -> float:
        return statistics.median(chance.choices(values, k=len(values)))

    draws, tail = sorted(figure(resampled_median) for _ in range(_RESAMPLES)), _RESAMPLES // 40
    return draws[tail], draws[-tail - 1]
