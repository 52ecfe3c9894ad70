"""What changed between two runs. Ops are matched by where they came from, never by name."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from explorer.analysis import summary, timing
from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.record import units
from explorer.record.graph import AtenCall
from explorer.record.run import STAGES

Outcome = Literal["better", "worse", "mixed", "same"]
Rows = Iterator[tuple[Any, ...]]
# Two runs share no rounds, and a machine drifts by about this much between them.
_DRIFT = 0.10
_NOTABLE_BYTES = 0.02
COLUMNS = {
    "summary": ("figure", "a", "b", "change", "note"),
    "options": ("option", "a", "b"),
    "ops": (
        "origin_op",
        "method",
        "module",
        "file",
        "line",
        "change",
        "a_placement",
        "b_placement",
        "a_into",
        "b_into",
        "a_time_ms",
        "b_time_ms",
        "a_op_ids",
        "b_op_ids",
    ),
    "partitions": ("change", "backend", "a", "b", "origins", "a_time_ms", "b_time_ms"),
    "kernels": ("change", "kind", "origins", "a", "b", "a_time_ms", "b_time_ms"),
    "timings": (
        "method",
        "a_median_ms",
        "b_median_ms",
        "speedup",
        "speedup_low",
        "speedup_high",
        "within_noise",
        "same_machine",
        "note",
    ),
}


@dataclass(frozen=True)
class Change:
    """`direction` is 1 where b is better, and -1 where it is worse."""

    figure: str
    a: Any
    b: Any
    direction: int
    text: str


class Difference:
    def __init__(self, a: Index, b: Index) -> None:
        self.a, self.b = a, b

    @cached_property
    def pairs(self) -> list[tuple[AtenCall | None, AtenCall | None]]:
        """Calls pair off in order among those alike, by keys that are less and less strict."""
        keys: list[Callable[[Index, AtenCall], Any]] = [
            lambda index, c: (c.method, c.op, c.site.module, index.source_text(c.site)),
            lambda index, c: (c.method, c.op, c.site.module),
            lambda index, c: (
                c.method,
                c.op,
                c.site.module_type,
                index.source_text(c.site),
                c.out_shape,
            ),
        ]
        matched: dict[int, AtenCall] = {}
        left = {call.id: call for call in self.a.record.aten}
        for key in keys:
            waiting = defaultdict(list)
            for call in reversed(left.values()):
                waiting[key(self.a, call)].append(call.id)
            for call in self.b.record.aten:
                if call.id not in matched and (candidates := waiting.get(key(self.b, call))):
                    matched[call.id] = left.pop(candidates.pop())
        return [
            *((matched.get(c.id), c) for c in self.b.record.aten),
            *((c, None) for c in left.values()),
        ]

    def ops(self) -> Rows:
        for old, new in self.pairs:
            sides = [(i, i.pieces_of[c.id] if c else []) for i, c in ((self.a, old), (self.b, new))]
            places = [Counter(i.place(op.id) or "untagged" for op in pieces) for i, pieces in sides]
            into = [tally(op.op for op in pieces) for _, pieces in sides]
            ids = [[op.id for op in pieces] for _, pieces in sides]
            change = "same" if into[0] == into[1] else "decomposed differently"
            if (places[0] != places[1] and change == "same") or set(places[0]) != set(places[1]):
                change = "moved" if all(ids) else "gained ops" if ids[1] else "optimised away"
            call = new or old
            assert call is not None
            yield (
                call.op,
                call.method,
                call.site.module,
                call.site.file,
                call.site.line,
                "added" if old is None else "removed" if new is None else change,
                *(
                    ", ".join(n if len(p) == 1 else f"{n} {k}" for n, k in sorted(p.items()))
                    or None
                    for p in places
                ),
                *into,
                self.a.ms(ids[0]),
                self.b.ms(ids[1]),
                *ids,
            )

    def _origins(self, index: Index, op_ids: tuple[int, ...]) -> frozenset[int]:
        numbers = self._pair_numbers[index is self.b]
        origins = (index.record.ops[op_id].origin for op_id in op_ids)
        return frozenset(numbers[origin] for origin in origins if origin is not None)

    @cached_property
    def _pair_numbers(self) -> list[dict[int, int]]:
        return [
            {call.id: at for at, pair in enumerate(self.pairs) if (call := pair[side])}
            for side in (0, 1)
        ]

    def _matched(
        self, items: Callable[[Index], Iterator[tuple[str, str, tuple[int, ...], float | None]]]
    ) -> Rows:
        """Each item is a kind, a name, its ops and its time."""
        sides: list[dict[Any, list[Any]]] = [defaultdict(list), defaultdict(list)]
        for side, index in zip(sides, (self.a, self.b), strict=True):
            for kind, name, op_ids, ms in items(index):
                side[kind, self._origins(index, op_ids)].append((name, ms))
        for key in dict.fromkeys([*sides[1], *sides[0]]):
            olds, news = sides[0][key], sides[1][key]
            origins = tally(
                call.op for at in sorted(key[1]) if (call := self.pairs[at][1] or self.pairs[at][0])
            )
            for at in range(max(len(olds), len(news))):
                old, new = (side[at] if at < len(side) else (None, None) for side in (olds, news))
                yield (
                    "added" if not old[0] else "removed" if not new[0] else "same",
                    key[0],
                    old[0],
                    new[0],
                    origins,
                    old[1],
                    new[1],
                )

    def partitions(self) -> Rows:
        return self._matched(
            lambda i: (
                (p.backend, p.id, p.op_ids, i.partition_ms.get(p.id)) for p in i.record.partitions
            )
        )

    def kernels(self) -> Rows:
        def launches(index: Index) -> Iterator[Any]:
            for codegen in index.record.codegen:
                for at, k in enumerate(codegen.kernels):
                    yield k.kind, k.name, k.op_ids, index.kernel_ms.get((codegen.partition, at))

        return (
            (c, kind, origins, a, b, *ms) for c, kind, a, b, origins, *ms in self._matched(launches)
        )

    def options(self) -> Rows:
        a, b = (
            {
                "backend": r.contender,
                "fixes": ", ".join(r.fixes) or None,
                **r.options,
                **r.versions,
                **{f"machine {k}": v for k, v in r.machine.items()},
            }
            for r in (self.a.record, self.b.record)
        )
        return (
            (name, a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)
        )

    def timings(self) -> Rows:
        a, b = self.a.record, self.b.record
        olds = {t.method: t for t in a.timings if t.contender == a.contender}
        for new in (t for t in b.timings if t.contender == b.contender and t.method in olds):
            old = olds[new.method]
            gain = timing.ratio(old, new)
            within = gain.low <= 1 + _DRIFT and gain.high >= 1 / (1 + _DRIFT)
            notes = {
                "from different machines": a.machine != b.machine,
                "with different thread counts": old.threads != new.threads,
                "within noise": within,
            }
            note = ", ".join(text for text, holds in notes.items() if holds)
            yield (
                new.method,
                timing.median(old),
                timing.median(new),
                gain.value,
                gain.low,
                gain.high,
                within,
                a.machine == b.machine,
                note,
            )

    @cached_property
    def changes(self) -> list[Change]:
        old, new = summary.figures(self.a), summary.figures(self.b)
        found = [self._outcome_change()]
        for method, before, after, gain, _, _, within, same_machine, note in self.timings():
            pace = f"{gain:.3g}x faster" if gain >= 1 else f"{1 / gain:.3g}x slower"
            direction = 0 if within or not same_machine else 1 if gain > 1 else -1
            figure = "median_ms" if len(found) == 1 else f"median_ms of {method}"
            found.append(
                Change(figure, before, after, direction, f"{pace}, {note}" if note else pace)
            )
        for figure in (
            "cpu_ops",
            "partitions",
            "file_bytes",
            "arena_bytes",
            "max_abs_error",
            "ops",
        ):
            before, after = getattr(old, figure), getattr(new, figure)
            text, direction = "", 0
            if before is not None and after is not None and before != after:
                change = after - before
                amount = units.size(change) if "bytes" in figure else f"{change:.4g}"
                text = f"+{amount}" if change > 0 else amount
                notable = (
                    abs(change) > max(4096, _NOTABLE_BYTES * before)
                    if "bytes" in figure
                    else figure == "cpu_ops"
                )
                direction = (-1 if change > 0 else 1) * notable
            found.append(Change(figure, before, after, direction, text))
        return found

    def _outcome_change(self) -> Change:
        def reach(index: Index) -> tuple[float, str]:
            failure = index.record.failure
            if failure is None:
                return len(STAGES), "correct" if summary.figures(index).correct else "no failure"
            wrong = failure.kind == "wrong_numbers"
            return STAGES.index(
                failure.stage
            ), "wrong numbers" if wrong else f"{failure.stage} failed"

        (before, was), (after, now) = reach(self.a), reach(self.b)
        direction = (after > before) - (after < before)
        return Change(
            "result",
            was,
            now,
            direction,
            {1: "gets further", -1: "fails earlier", 0: ""}[direction],
        )

    def summary(self) -> Rows:
        words = {1: "better", -1: "worse", 0: ""}
        return ((c.figure, c.a, c.b, words[c.direction], c.text) for c in self.changes)

    @cached_property
    def outcome(self) -> Outcome:
        """Running and being right come first. Counts of ops decide only where nothing was timed."""
        timed = any(change.figure == "median_ms" for change in self.changes)
        directions = {
            c.direction for c in self.changes[1:] if not (timed and c.figure == "cpu_ops")
        } - {0}
        if self.changes[0].direction:
            directions = {self.changes[0].direction}
        return (
            "mixed"
            if len(directions) > 1
            else "same"
            if not directions
            else "better"
            if 1 in directions
            else "worse"
        )

    def verdict(self) -> str:
        names = {"cpu_ops": "CPU ops", "file_bytes": "file", "arena_bytes": "arena"}
        first, parts = self.changes[0], []
        if first.a != first.b:
            parts.append(f"{first.a} → {first.b}")
        for c in self.changes[1:]:
            if c.figure.startswith("median_ms"):
                parts.append(f"{units.duration(c.a)} → {units.duration(c.b)} ({c.text})")
            elif c.direction:
                parts.append(f"{names[c.figure]} {c.text}")
        lead = {
            "better": "Better",
            "worse": "Worse",
            "mixed": "Better in some ways and worse in others",
            "same": "No clear change",
        }
        return lead[self.outcome] + (f": {'; '.join(parts)}." if parts else ".")
