"""Times several things in turn. Imported in the child, so it stays light.

Separate runs of one program differ by up to half. Successive turns meet the same machine.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from explorer.measure.contenders import Host, Lowered, MethodCall
from explorer.record import ratios

if TYPE_CHECKING:
    from explorer.backends.runtime import Runner

_Turn = TypeVar("_Turn")
# An open question gets this many times the time that was spent on it, at most.
_OVERTIME = 2
# Asking after every round would settle some questions by chance.
_ROUNDS_BETWEEN_LOOKS = 5
# A quick program is called for this long in each round, since one call is lost in the timer.
_TURN_SECONDS, _MOST_CALLS_A_TURN = 0.002, 50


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
) -> list[list[_Turn]]:
    """What each turn gave in each round. More rounds follow while the result is not settled."""
    results: list[list[_Turn]] = [[] for _ in turns]
    started = time.perf_counter()

    def add_rounds(count: int) -> None:
        for number in range(len(results[0]), len(results[0]) + count):
            # Each goes first in its turn.
            for at in ((number + place) % len(turns) for place in range(len(turns))):
                results[at].append(turns[at]())

    add_rounds(rounds.fewest)
    while len(results[0]) < rounds.most and time.perf_counter() - started < rounds.seconds:
        add_rounds(1)
    allowed = (1 + _OVERTIME) * max(rounds.seconds, time.perf_counter() - started)
    while time.perf_counter() - started < allowed and not is_settled(results):
        add_rounds(min(_ROUNDS_BETWEEN_LOOKS, rounds.fewest))
    return results


class Rivals:
    """Several programs, loaded in one child. The last is the candidate."""

    def __init__(self, host: Host, runners: list["Runner"]) -> None:
        self._programs = [Lowered(host, runner) for runner in runners]

    def race(self, cycles: list[list[MethodCall]], seconds: float) -> list[list[list[float]]]:
        """For each program, each round and each call of its cycle, the median in milliseconds."""
        for program, own in zip(self._programs, cycles, strict=True):
            program.prepare(own, 0)

        def turn_of(program: Lowered) -> Callable[[], list[float]]:
            def turn() -> list[float]:
                samples = program.sample(_TURN_SECONDS, _MOST_CALLS_A_TURN)
                return [statistics.median_high(each) for each in zip(*samples, strict=True)]

            return turn

        def is_settled(results: list[list[list[float]]]) -> bool:
            before, after = (tuple(map(sum, each)) for each in results[-2:])
            return not ratios.of_pairs(before, after).may_hide_a_gain

        turns = list(map(turn_of, self._programs))
        return in_turn(turns, Rounds(seconds, fewest=7, most=300), is_settled)
