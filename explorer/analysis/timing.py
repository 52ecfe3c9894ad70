"""Statistics of timing samples."""

import functools
import itertools
import random
import statistics
from dataclasses import dataclass

from explorer.record import units
from explorer.record.measurements import Timing

_RESAMPLES = 1000
_NOISY_SPREAD, _NOISY_DRIFT = 0.5, 0.3


@dataclass(frozen=True)
class Ratio:
    """One median over another, with a 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        """As a speed-up or a slow-down, so that the figures shown are about 1 or more."""
        if self.value >= 1:
            return self.times("faster")
        inverse = Ratio(value=1 / self.value, low=1 / self.high, high=1 / self.low)
        return inverse.times("slower")

    def times(self, pace: str) -> str:
        """`2x faster (95% interval 1.9 to 2.2)`, for a `pace` of `faster`."""
        factor = f"{units.number(self.value)}x {pace}"
        return f"{factor} (95% interval {units.number(self.low)} to {units.number(self.high)})"


def median(timing: Timing) -> float:
    return statistics.median(timing.samples_ms)


def tokens_per_second(timing: Timing) -> float | None:
    return 1000 * timing.tokens / median(timing) if timing.tokens else None


def percentile(timing: Timing, fraction: float) -> float:
    ordered = sorted(timing.samples_ms)
    return ordered[round(fraction * (len(ordered) - 1))]


def round_medians(timing: Timing) -> list[float]:
    edges = itertools.accumulate(timing.round_sizes, initial=0)
    return [statistics.median(timing.samples_ms[a:b]) for a, b in itertools.pairwise(edges)]


def is_noisy(timing: Timing) -> bool:
    """Whether the samples are widely spread, or the rounds disagree."""
    middle = median(timing)
    spread = percentile(timing, 0.9) - percentile(timing, 0.1)
    rounds = sorted(round_medians(timing))
    trimmed = rounds[1:-1] if len(rounds) > 4 else rounds
    drift = trimmed[-1] - trimmed[0]
    return spread > _NOISY_SPREAD * middle or drift > _NOISY_DRIFT * middle


@functools.lru_cache(maxsize=64)
def ratio(above: Timing, below: Timing) -> Ratio:
    """One timing's median over another's, with a bootstrap interval.

    Samples within a round share the machine's mood, so whole rounds are resampled.
    """
    chance = random.Random(0)
    tops, bottoms = round_medians(above), round_medians(below)
    draws = sorted(
        statistics.median(chance.choices(tops, k=len(tops)))
        / statistics.median(chance.choices(bottoms, k=len(bottoms)))
        for _ in range(_RESAMPLES)
    )
    value = median(above) / median(below)
    tail = _RESAMPLES // 40
    return Ratio(value=value, low=min(value, draws[tail]), high=max(value, draws[-tail - 1]))


@functools.lru_cache(maxsize=64)
def paired_ratio(above: Timing, below: Timing) -> Ratio:
    """For timings whose rounds alternated: the median of each round's own ratio."""
    chance = random.Random(0)
    ratios = [a / b for a, b in zip(round_medians(above), round_medians(below), strict=True)]
    draws = sorted(
        statistics.median(chance.choices(ratios, k=len(ratios))) for _ in range(_RESAMPLES)
    )
    tail = _RESAMPLES // 40
    return Ratio(value=statistics.median(ratios), low=draws[tail], high=draws[-tail - 1])
