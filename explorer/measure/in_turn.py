"""Times several programs in alternate calls. Imported in the child, so it stays light.

Separate runs of one program differ by up to half. Successive calls meet the same machine.
"""

import statistics
import time
from typing import TYPE_CHECKING

from explorer.measure.contenders import Host, Lowered, MethodCall

if TYPE_CHECKING:
    from explorer.backends.runtime import Runner

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 300
# A quick program is called for this long in each round, since one call is lost in the timer.
_TURN_SECONDS, _MOST_CALLS_A_TURN = 0.002, 50


class Rivals:
    def __init__(self, host: Host, runners: list["Runner"]) -> None:
        self._programs = [Lowered(host, runner) for runner in runners]

    def race(self, cycles: list[list[MethodCall]], seconds: float) -> list[list[list[float]]]:
        """For each program, each round and each call of its cycle, the median in milliseconds."""
        for program, own in zip(self._programs, cycles, strict=True):
            program.prepare(own, 0)
        rounds: list[list[list[float]]] = [[] for _ in self._programs]
        deadline = time.perf_counter() + seconds
        for number in range(_MOST_ROUNDS):
            if number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for place in range(len(rounds)):
                at = (number + place) % len(rounds)
                samples = self._programs[at].sample(_TURN_SECONDS, _MOST_CALLS_A_TURN)
                by_call = zip(*samples, strict=True)
                rounds[at].append([statistics.median_high(each) for each in by_call])
        return rounds
