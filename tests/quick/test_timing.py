"""Statistics of timing samples."""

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
