"""Times several things in alternating rounds. Child processes import it, so it stays light.

Separate runs of one program differ by up to half, while successive turns meet the same load.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from explorer.devices.device import Samples
from explorer.util import ratios

_Turn = TypeVar("_Turn")
# An unsettled result gets extra rounds for at most this many times the time already spent.
_OVERTIME = 2
# Testing after every round would settle some results by chance.
_ROUNDS_BETWEEN_LOOKS, _EARLY_LOOKS = 5, (ratios.FEWEST_ROUNDS, 15, 30, 60, 120)

# A quick program is repeated for this long in each round, since one call is too short to time.
_TURN_SECONDS, _MOST_CALLS_A_TURN = 0.002, 50
# More rounds are of no use once the interval's ends are this near, with a clear difference or none.
_PRECISE_IF_CLEAR, _PRECISE = 1.05, 1.01


@dataclass(frozen=True)
class Rounds:
    """How many rounds to time: those that fit in `seconds`, from `fewest` to `most`."""

    seconds: float
    fewest: int
    most: int


def in_turn(
    turns: Sequence[Callable[[], _Turn]],
    rounds: Rounds,
    is_settled: Callable[[list[list[_Turn]]], bool] = lambda _: True,
    is_clear: Callable[[list[list[_Turn]]], bool] = lambda _: False,
) -> list[list[_Turn]]:
    """Call each of `turns` once a round, and return each one's results by round.

    It stops early if `is_clear` accepts the results. Otherwise extra rounds follow, for a limited
    time, until `is_settled` does.
    """
    results: list[list[_Turn]] = [[] for _ in turns]
    started = time.perf_counter()

    def add_rounds(count: int) -> None:
        for number in range(len(results[0]), len(results[0]) + count):
            # The order rotates, so that none always goes first.
            for at in ((number + place) % len(turns) for place in range(len(turns))):
                results[at].append(turns[at]())

    add_rounds(rounds.fewest)
    while len(results[0]) < rounds.most and time.perf_counter() - started < rounds.seconds:
        if len(results[0]) in _EARLY_LOOKS and is_clear(results):
            return results
        add_rounds(1)
    allowed = (1 + _OVERTIME) * max(rounds.seconds, time.perf_counter() - started)
    while time.perf_counter() - started < allowed and not is_settled(results):
        add_rounds(min(_ROUNDS_BETWEEN_LOOKS, rounds.fewest))
    return results


def medians_in_turn(
    timers: Sequence[Callable[[float, int], Samples]], seconds: float
) -> list[Samples]:
    """Time programs in many short rounds. Returns median milliseconds by program, round and call.

    Each timer is a `Timed.time`. Rounds go on while the last two are too close to tell apart.
    """

    def turn(timer: Callable[[float, int], Samples]) -> list[float]:
        samples = timer(_TURN_SECONDS, _MOST_CALLS_A_TURN)
        return [statistics.median_high(each) for each in zip(*samples, strict=True)]

    def speedup(before: Samples, after: Samples) -> ratios.Ratio:
        return ratios.of_pairs(tuple(map(sum, before)), tuple(map(sum, after)))

    def is_settled(results: list[Samples]) -> bool:
        return not speedup(*results[-2:]).may_hide_a_gain

    def is_precise(results: list[Samples]) -> bool:
        return all(_is_precise(speedup(before, results[-1])) for before in results[:-1])

    turns = [functools.partial(turn, each) for each in timers]
    return in_turn(turns, Rounds(seconds, fewest=7, most=300), is_settled, is_precise)


def _is_precise(ratio: ratios.Ratio) -> bool:
    most = _PRECISE_IF_CLEAR if ratio.is_faster or ratio.is_slower else _PRECISE
    return ratio.high < most * ratio.low
