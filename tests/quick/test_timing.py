"""Statistics of timing samples."""

from explorer.analysis import timing
from explorer.record.measurements import Timing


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
    assert timing.ratio(timed(4, 4, 4, 4), steady) == timing.Ratio(2, 2, 2)
    assert timing.ratio(drifting, steady).low < 1 < timing.ratio(drifting, steady).high
