"""Statistics of timing samples."""

import statistics

from explorer.record import ratios
from explorer.record.measurements import Timing
from explorer.record.ratios import Ratio

_NOISY_SPREAD, _NOISY_DRIFT = 0.5, 0.3


def median(timing: Timing) -> float:
    return statistics.median(timing.samples_ms)


def tokens_per_second(timing: Timing) -> float | None:
    return 1000 * timing.tokens / median(timing) if timing.tokens else None


def percentile(timing: Timing, fraction: float) -> float:
    ordered = sorted(timing.samples_ms)
    return ordered[round(fraction * (len(ordered) - 1))]


def is_noisy(timing: Timing) -> bool:
    """Whether the samples are widely spread, or the rounds disagree."""
    middle = median(timing)
    spread = percentile(timing, 0.9) - percentile(timing, 0.1)
    rounds = sorted(timing.round_medians)
    trimmed = rounds[1:-1] if len(rounds) > 4 else rounds
    drift = trimmed[-1] - trimmed[0]
    return spread > _NOISY_SPREAD * middle or drift > _NOISY_DRIFT * middle


def paired_ratio(above: Timing, below: Timing) -> Ratio:
    """For timings whose rounds alternated in one process."""
    return ratios.of_pairs(above.round_medians, below.round_medians)
