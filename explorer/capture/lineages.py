"""Which lowering each `EdgeProgramManager` belongs to.

Every call on a manager returns a new one, and a script may use any of them again. A call on a
lowering's newest manager carries that lowering on. A call on an older one forks the lowering as it
stood then.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from explorer.capture.observation import Observation


@dataclass
class _Lineage:
    """One lowering.

    Attributes:
        newest: Its newest manager. None during a call, and once it has been emitted or has failed.
        rounds_when_left: Set when the script went back to an earlier manager: how many rounds of
            tagging the lowering had at that manager.
    """

    newest: Any = None
    rounds_when_left: int | None = None


class Lineages:
    """The lowerings that a watcher has seen."""

    def __init__(self) -> None:
        self._lineages: dict[Observation, _Lineage] = {}
        # Each manager's lowering, and a fork of it as it stood when the manager was made.
        self._origins: weakref.WeakKeyDictionary[Any, tuple[Observation, Observation]] = (
            weakref.WeakKeyDictionary()
        )

    def begin(self, observation: Observation, *, incidental: bool = False) -> None:
        """Follow a new lowering. An `incidental` one counts only if it is later tagged."""
        self._lineages[observation] = _Lineage(rounds_when_left=0 if incidental else None)

    def reached(self, observation: Observation, manager: Any) -> None:
        self._origins[manager] = (observation, observation.fork())
        self._lineages[observation].newest = manager

    def resume(self, manager: Any) -> Observation | None:
        """The lowering that a call on this manager belongs to; None for a manager never seen."""
        if manager not in self._origins:
            return None
        observation, as_it_stood = self._origins[manager]
        lineage = self._lineages[observation]
        if lineage.newest is manager:
            lineage.newest = None
            return observation
        lineage.rounds_when_left = len(as_it_stood.artefacts.rounds)
        self.begin(fork := as_it_stood.fork())
        return fork

    def unfinished(self) -> list[tuple[Observation, Any]]:
        """Each lowering that was not emitted, with its newest manager, which is then let go."""
        found = [(each, line.newest) for each, line in self._lineages.items() if line.newest]
        for lineage in self._lineages.values():
            lineage.newest = None
        return found

    def worth_reporting(self) -> list[Observation]:
        """In order, without a backend's traced patterns and `transform` results never used."""
        return [each for each, line in self._lineages.items() if not _is_dead_end(each, line)]


def _is_dead_end(observation: Observation, lineage: _Lineage) -> bool:
    artefacts = observation.artefacts
    if lineage.rounds_when_left is None or artefacts.emitted or observation.record.failure:
        return False
    return len(artefacts.rounds) <= lineage.rounds_when_left
