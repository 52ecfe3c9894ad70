"""Statistics of timing samples."""

import itertools
import random
import statistics
from dataclasses import dataclass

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
        """As a speed-up."""
        figures = self.value, self.low, self.high
        value, low, high = (
            figures if self.value >= 1 else (1 / self.value, 1 / self.high, 1 / self.low)
        )
        pace = "faster" if self.value >= 1 else "slower"
        return f"{value:.3g}x {pace} (95% interval {low:.3g} to {high:.3g})"


def median(timing: Timing) -> float:
    return statistics.median(timing.samples_ms)


def percentile(timing: Timing, fraction: float) -> float:
    ordered = sorted(timing.samples_ms)
    return ordered[round(fraction * (len(ordered) - 1))]


def round_medians(timing: Timing) -> list[float]:
    ends = list(itertools.accumulate(timing.round_sizes))
    return [
        statistics.median(timing.samples_ms[a:b]) for a, b in zip([0, *ends], ends, strict=False)
    ]


def is_noisy(timing: Timing) -> bool:
    """Whether the samples are widely spread, or the rounds disagree."""
    middle, rounds = median(timing), sorted(round_medians(timing))
    trimmed = rounds[1:-1] if len(rounds) > 4 else rounds
    spread = percentile(timing, 0.9) - percentile(timing, 0.1)
    return spread > _NOISY_SPREAD * middle or trimmed[-1] - trimmed[0] > _NOISY_DRIFT * middle


def ratio(above: Timing, below: Timing) -> Ratio:
    """Samples within a round share the machine's mood, so whole rounds are resampled."""
    chance, tops, bottoms = random.Random(0), round_medians(above), round_medians(below)
    draws = sorted(
        statistics.median(chance.choices(tops, k=len(tops)))
        / statistics.median(chance.choices(bottoms, k=len(bottoms)))
        for _ in range(_RESAMPLES)
    )
    value, tail = median(above) / median(below), _RESAMPLES // 40
    return Ratio(value, min(value, draws[tail]), max(value, draws[-tail - 1]))
