"""Statistics of timing samples."""

import random

import pytest

from explorer.analysis import timing
from explorer.record.measurements import Timing
from explorer.util.ratios import Ratio


def test_drifting_rounds_are_noisy_and_widen_the_interval():
    def timed(*levels):
        return Timing(
            "forward",
            "x",
            1,
            tuple(level for level in levels for _ in range(5)),
            (5,) * len(levels),
        )

    steady, drifting = timed(2, 2, 2, 2), timed(1, 2, 2, 4)
    assert (timing.is_noisy(steady), timing.is_noisy(drifting)) == (False, True)
    assert timed(4, 4, 4, 4).over(steady) == Ratio(2, 2, 2)
    assert drifting.over(steady).low < 1 < drifting.over(steady).high


def in_rounds(*medians):
    return Timing("forward", "x", 1, medians, (1,) * len(medians))


def test_a_paired_ratio_cancels_a_drift_that_both_sides_share():
    drift = (1, 3, 9, 2, 5, 1, 7)
    before, after = in_rounds(*(1.25 * each for each in drift)), in_rounds(*drift)
    assert timing.paired_ratio(before, after) == Ratio(1.25, 1.25, 1.25)
    assert timing.paired_ratio(after, before).value == 0.8
    assert before.over(after).low < 1


def test_one_disturbed_round_does_not_move_a_paired_ratio():
    ratio = timing.paired_ratio(in_rounds(500, *[1] * 14), in_rounds(*[1] * 15))
    assert ratio == Ratio(1, 1, 1)


@pytest.mark.parametrize("gain", [1.0, 1.1])
def test_a_paired_ratios_interval_holds_the_true_gain_about_95_times_in_100(gain):
    chance = random.Random(0)

    def noisy(level):
        return in_rounds(*(level * chance.lognormvariate(0, 0.05) for _ in range(15)))

    ratios = [timing.paired_ratio(noisy(gain), noisy(1)) for _ in range(100)]
    assert sum(each.low <= gain <= each.high for each in ratios) >= 88
    found = sum(each.low > 1 for each in ratios)
    assert found >= 90 if gain > 1 else found <= 8
