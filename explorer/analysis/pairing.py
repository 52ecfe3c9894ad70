"""Matches the ATen calls of two runs, by where they came from and never by name."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from explorer.analysis.index import Index
from explorer.record.graph import AtenCall
from explorer.record.optimization import InTurn
from explorer.record.redact import is_unnamed, unnamed, without_source


@dataclass(frozen=True, kw_only=True)
class Pair:
    """One ATen call as each run has it. One side may lack it."""

    a: AtenCall | None
    b: AtenCall | None

    @property
    def call(self) -> AtenCall:
        """The call as run b has it, or else as run a does."""
        call = self.b or self.a
        assert call is not None
        return call


def _by_module_and_source(index: Index, call: AtenCall) -> Hashable:
    return call.method, call.op, call.site.module, index.source_text(call.site)


def _by_module(index: Index, call: AtenCall) -> Hashable:
    return call.method, call.op, call.site.module


def _by_source_and_shape(index: Index, call: AtenCall) -> Hashable:
    return call.method, call.op, call.site.module_type, index.source_text(call.site), call.out_shape


_STRICTEST_FIRST = (_by_module_and_source, _by_module, _by_source_and_shape)


class Pairing:
    """Two runs, with their ATen calls paired.

    `in_turn` holds the timings of any methods that were timed in turn.
    """

    def __init__(self, a: Index, b: Index, in_turn: Sequence[InTurn] = ()) -> None:
        self.a, self.b, self.in_turn = a, b, in_turn

    @property
    def has_calls(self) -> bool:
        """Whether both runs have ATen calls to pair, which a bare `.pte` does not."""
        return not (self.a.record.is_bare or self.b.record.is_bare)

    @cached_property
    def same_device(self) -> bool:
        """Whether both runs used the Python runtime, or one device with one runner.

        A run that was saved without its device's address goes by the rest.
        """
        a, b = self.a.record.device, self.b.record.device
        return unnamed(a) == unnamed(b) if a and b and self.lacks_an_address else a == b

    @cached_property
    def lacks_an_address(self) -> bool:
        """Whether either run was saved without its device's address."""
        return any(e.record.device and is_unnamed(e.record.device) for e in (self.a, self.b))

    @cached_property
    def compares_op_times(self) -> bool:
        """Whether the runs' times per op may stand side by side.

        An ETDump that was joined does not name its device, so it is set only against another.
        """
        a, b = ({profile.on_host for profile in each.profiles} for each in (self.a, self.b))
        return not (a and b) or (a == b and (self.same_device or a == {False}))

    def op_time(self, ms: float | None) -> float | None:
        """A time from either run's profile, or None if the profiles are of different devices."""
        return ms if self.compares_op_times else None

    @cached_property
    def pairs(self) -> list[Pair]:
        """Run b's calls in order, then those that only run a has.

        Calls pair off in order among those alike, by keys that are less and less strict.
        """
        if not self.has_calls:
            return []
        matched: dict[int, AtenCall] = {}
        unmatched = {call.id: call for call in self.a.record.aten}
        for key in _STRICTEST_FIRST:
            waiting = defaultdict(list)
            for call in reversed(unmatched.values()):
                waiting[key(self.a, call)].append(call.id)
            for call in self.b.record.aten:
                if call.id not in matched and (candidates := waiting.get(key(self.b, call))):
                    matched[call.id] = unmatched.pop(candidates.pop())
        in_b = [Pair(a=matched.get(call.id), b=call) for call in self.b.record.aten]
        return in_b + [Pair(a=call, b=None) for call in unmatched.values()]

    @cached_property
    def by_step(self) -> list["Pairing"]:
        """A pairing for each kind of step that run b profiled apart, with only its times."""
        found = []
        for name, b in self.b.by_label.items():
            a = self.a.by_label.get(name) or Index(replace(self.a.record, profiles=()))
            found.append(self._with(a, b))
        return found or [self]

    def without_source(self) -> "Pairing":
        """A copy with the same pairs and verdict on devices, whose records have no source text."""
        return self._with(*(Index(without_source(each.record)) for each in (self.a, self.b)))

    def _with(self, a: Index, b: Index) -> "Pairing":
        copy = Pairing(a, b, self.in_turn)
        copy.pairs = self.pairs
        copy.same_device, copy.lacks_an_address = self.same_device, self.lacks_an_address
        return copy

    def origins_in_a(self, op_ids: Iterable[int]) -> frozenset[int]:
        """The positions in `pairs` of the calls that these ops of run a came from."""
        return frozenset(self._positions_in_a[call] for call in _origins(self.a, op_ids))

    def origins_in_b(self, op_ids: Iterable[int]) -> frozenset[int]:
        """The positions in `pairs` of the calls that these ops of run b came from."""
        return frozenset(self._positions_in_b[call] for call in _origins(self.b, op_ids))

    @cached_property
    def _positions_in_a(self) -> dict[int, int]:
        return {pair.a.id: at for at, pair in enumerate(self.pairs) if pair.a}

    @cached_property
    def _positions_in_b(self) -> dict[int, int]:
        return {pair.b.id: at for at, pair in enumerate(self.pairs) if pair.b}


def _origins(index: Index, op_ids: Iterable[int]) -> list[int]:
    origins = (index.record.ops[op_id].origin for op_id in op_ids)
    return [origin for origin in origins if origin is not None]
