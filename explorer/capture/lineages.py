"""Tracks which lowering each edge program belongs to, across a script's calls.

Every call on a manager returns a new one, and a script may use any of them again, copy one, or
take its programs out. So each edge graph gets a token in its metadata, which copies keep. A call on
a lowering's newest graphs carries that lowering on. A call on older ones forks the lowering as it
stood then.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from explorer.capture.observation import Edge, Observation
from explorer.fx.programs import Programs

_TOKEN = "explorer_graph"
_tokens = itertools.count()


@dataclass(frozen=True)
class State:
    """A lowering between two of the script's calls.

    Attributes:
        as_it_stood: A fork of the observation, made at that moment.
        tokens: The token of each method's edge graph.
        unnumbered: Its edge programs, if their ops had no ids yet.
        blob: The bytes of the delegate that its whole program became, if it did.
    """

    observation: Observation
    as_it_stood: Observation
    tokens: Mapping[str, int]
    unnumbered: Edge | None
    blob: bytes | None = None


@dataclass
class _Lineage:
    """The progress of one lowering.

    Attributes:
        newest: Its latest state. None during a call, and once it has been emitted or has failed.
        rounds_when_left: Set when the script went back to an earlier state: how many rounds of
            tagging the lowering had in that state.
    """

    newest: State | None = None
    rounds_when_left: int | None = None


def _token_of(program: Any) -> int | None:
    token: int | None = program.graph_module.meta.get(_TOKEN)
    return token


class Lineages:
    """The lowerings that a watcher has seen."""

    def __init__(self) -> None:
        self._lineages: dict[Observation, _Lineage] = {}
        self._states: list[State] = []
        self._with_tokens: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin(self, observation: Observation, *, incidental: bool = False) -> None:
        """Follow a new lowering. An `incidental` one counts only if it is later tagged."""
        self._lineages[observation] = _Lineage(rounds_when_left=0 if incidental else None)

    def reached(self, observation: Observation, edge: Edge, earlier: State | None = None) -> None:
        """Note the programs that a call returned. Other methods are as they were `earlier`."""
        for program in edge.programs.values():
            # A method that the call left alone keeps its graph, and so its token.
            if program.graph_module not in self._with_tokens:
                self._with_tokens.add(program.graph_module)
                program.graph_module.meta[_TOKEN] = next(_tokens)
        tokens = {name: each.graph_module.meta[_TOKEN] for name, each in edge.programs.items()}
        if earlier:
            tokens = {**earlier.tokens, **tokens}
        unnumbered = None if observation.artefacts.edge else edge
        self._add(State(observation, observation.fork(), tokens, unnumbered))

    def delegated_whole(self, observation: Observation, method: str, blob: bytes) -> None:
        """Note that a method's whole program became the delegate with these bytes."""
        self._add(State(observation, observation.fork(), {method: next(_tokens)}, None, blob))

    def _add(self, state: State) -> None:
        self._states.append(state)
        self._lineages[state.observation].newest = state

    def state_of(self, programs: Programs, *, whole: bool) -> State | None:
        """The latest state that holds these programs; with `whole`, one that holds no others."""
        tokens = {name: _token_of(program) for name, program in programs.items()}
        if whole:
            return self._last(lambda state: state.tokens == tokens)
        return self._last(lambda state: tokens.items() <= state.tokens.items())

    def method_of(self, program: Any) -> str | None:
        """The name of the method that this edge program is, if it has been seen."""
        token = _token_of(program)
        names = (name for s in self._states for name, each in s.tokens.items() if each == token)
        return next(names, None)

    def state_with_blob(self, blob: bytes) -> State | None:
        """The latest state in which a whole program became the delegate with these bytes."""
        return self._last(lambda state: state.blob == blob)

    def _last(self, fits: Callable[[State], bool]) -> State | None:
        return next(filter(fits, reversed(self._states)), None)

    def resume(self, state: State) -> Observation:
        """The lowering that a call on this state continues: its own, or a fork if it moved on."""
        lineage = self._lineages[state.observation]
        if lineage.newest is state:
            lineage.newest = None
            return state.observation
        lineage.rounds_when_left = len(state.as_it_stood.artefacts.rounds)
        self.begin(fork := state.as_it_stood.fork())
        return fork

    def unnumbered(self) -> list[tuple[Observation, Edge]]:
        """Each lowering that stopped at the edge dialect, with its programs. Forgets all states."""
        newest = [line.newest for line in self._lineages.values() if line.newest]
        self._states.clear()
        for lineage in self._lineages.values():
            lineage.newest = None
        return [(state.observation, state.unnumbered) for state in newest if state.unnumbered]

    def worth_reporting(self) -> list[Observation]:
        """The lowerings in order, without pattern traces or unused `transform` results."""
        return [each for each, line in self._lineages.items() if not _is_dead_end(each, line)]


def _is_dead_end(observation: Observation, lineage: _Lineage) -> bool:
    artefacts = observation.artefacts
    if lineage.rounds_when_left is None or artefacts.emitted or observation.record.failure:
        return False
    return len(artefacts.rounds) <= lineage.rounds_when_left
