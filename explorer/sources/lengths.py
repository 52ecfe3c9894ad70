"""Chooses the sizes at which to try each dynamic axis, and says which sizes a program serves."""

import functools
import itertools
import linecache
import re
from collections.abc import Iterator, Sequence

from explorer.capture import source
from explorer.fx.sizes import DynamicSizes, Guard, Point, Symbol, evaluated
from explorer.record.generated import SizeGuard
from explorer.util import units

# Guards are evaluated at every size this near to an end, to the example or to a number in them.
_NEAR, _CHOICES = 512, 32
# An op's own guards rarely matter, and a large model has dozens.
_MOST_FOR_TORCHS_GUARDS = 3
_STATED = ("assert ", "torch._check", "torch._assert")


def _is_from_the_model(guard: Guard) -> bool:
    """Whether a guard comes from the model's own Python, as a branch does, and not a torch op."""
    if guard.origin is None:
        # A `.pt2` keeps no origin. Torch's own guards mostly rule out one size, such as 1.
        return "!=" not in guard.code
    line = linecache.getline(guard.frame.file, guard.frame.line) if guard.frame else ""
    is_direct = "/_dynamo/variables/" in guard.origin or not source.in_library(guard.origin)
    return bool(guard.origin) and is_direct and not line.lstrip().startswith(_STATED)


class Lengths:
    """Chooses sizes at which to test one method's dynamic axes.

    A `Point` gives a size to every dynamic axis. Each axis is varied alone, with the others at the
    `example`'s sizes.
    """

    def __init__(self, sizes: DynamicSizes, example: Point) -> None:
        self.sizes, self.example = sizes, example
        self._guards = sorted(sizes.guards, key=lambda guard: not _is_from_the_model(guard))
        self._candidates = functools.cache(self._sizes_to_evaluate)

    def broken_at(self, point: Point) -> list[Guard]:
        """The guards that fail at these sizes, with the model's own first."""
        return [guard for guard in self._guards if not guard.holds(point)]

    def around_guards(self) -> Iterator[Point]:
        """For each guard, the declared size nearest to the example's at which it fails."""
        for is_own, group in itertools.groupby(self._guards, _is_from_the_model):
            found = (self._breaking(guard, symbol) for guard in group for symbol in self._in(guard))
            points = {tuple(point.items()): point for point in found if point}
            yield from itertools.islice(
                points.values(), None if is_own else _MOST_FOR_TORCHS_GUARDS
            )

    def along(self, symbol: Symbol) -> list[int]:
        """Sizes to try: the declared ends, the ends of what the guards allow, and one between."""
        own = self.example[symbol.name]
        allowed = self._served(symbol, self.sizes.guards) or [own]
        # An odd size has a remainder in any kernel that works in blocks.
        middle = (allowed[0] + allowed[-1]) // 2 | 1
        between = min(
            allowed[1:-1], key=lambda each: (each == own, abs(each - middle)), default=own
        )
        return sorted({symbol.low, allowed[0], between, allowed[-1], symbol.high} - {own})

    def corners(self) -> list[Point]:
        """The point with every axis at its smallest, and that with every axis at its largest."""
        symbols = self.sizes.symbols.values()
        ends = [{e.name: e.low for e in symbols}, {e.name: e.bound for e in symbols}]
        return ends if len(symbols) > 1 else []

    def unproven_guards(self, method: str) -> Iterator[SizeGuard]:
        """The model's own guards that fail at some size which the runtime accepts."""
        for guard in filter(_is_from_the_model, self.sizes.guards):
            symbols = self._in(guard)
            inside = next((e for e in symbols if self._breaking(guard, e)), None)
            below = (e for e in symbols if not guard.holds(self.example | {e.name: e.low - 1}))
            if symbol := inside or next(
                (e for e in below if e.low > 2 and not e.is_declared), None
            ):
                yield self.described(method, guard, symbol, is_within_range=bool(inside))

    def described(
        self, method: str, guard: Guard, symbol: Symbol, *, is_within_range: bool = True
    ) -> SizeGuard:
        """A guard as the record keeps it, with the sizes of `symbol` that the program serves."""
        served = self._served(symbol, [guard, *filter(_is_from_the_model, self.sizes.guards)])
        frame = guard.frame if guard.frame and not source.in_library(guard.frame.file) else None
        return SizeGuard(
            method=method,
            condition=self.sizes.in_words(guard.code),
            axis=symbol.axis,
            served=self._in_words(symbol, served),
            file=frame.file if frame else None,
            line=frame.line if frame else None,
            is_within_range=is_within_range,
        )

    def moved_in(self, guard: Guard, point: Point) -> Symbol:
        """The axis by which this point breaks the guard."""
        symbols = self._in(guard)
        return next((e for e in symbols if point[e.name] != self.example[e.name]), symbols[0])

    def _in(self, guard: Guard) -> list[Symbol]:
        return [each for each in self.sizes.symbols.values() if each.name in guard.symbols]

    def _sizes_to_evaluate(self, symbol: Symbol) -> list[int]:
        numbers = (re.findall(r"\b\d+\b", guard.code) for guard in self.sizes.guards)
        centres = {symbol.low, symbol.high, symbol.bound, (symbol.low + symbol.bound) // 2}
        centres |= {self.example[symbol.name], *map(int, itertools.chain(*numbers))}
        spans = (
            range(max(symbol.low, c - _NEAR), min(symbol.high, c + _NEAR) + 1) for c in centres
        )
        return sorted(set(itertools.chain(*spans)))

    def _breaking(self, guard: Guard, symbol: Symbol) -> Point | None:
        own = self.example[symbol.name]
        nearest = sorted(self._candidates(symbol), key=lambda size: (abs(size - own), size))
        points = (self.example | {symbol.name: size} for size in nearest)
        breaking = list(itertools.islice((e for e in points if not guard.holds(e)), _CHOICES))
        # Where another guard fails too, eager may refuse the input for that one's reason.
        return min(breaking, key=lambda point: len(self.broken_at(point)), default=None)

    def _served(self, symbol: Symbol, guards: Sequence[Guard]) -> list[int]:
        own = [guard for guard in guards if symbol.name in guard.symbols]
        return [
            size
            for size in self._candidates(symbol)
            if size <= symbol.bound
            and all(guard.holds(self.example | {symbol.name: size}) for guard in own)
        ]

    def _in_words(self, symbol: Symbol, served: list[int]) -> str:
        """Sizes as text, such as `16 and 17`, `9 to 32`, or `2, 4, 6, 8 and 12 more`."""
        place = {size: at for at, size in enumerate(self._candidates(symbol))}
        words = []
        for _, run in itertools.groupby(enumerate(served), lambda each: place[each[1]] - each[0]):
            lengths = [str(evaluated(symbol.length, {symbol.name: size})) for _, size in run]
            words += lengths if len(lengths) < 3 else [f"{lengths[0]} to {lengths[-1]}"]
        return units.listing(words)
