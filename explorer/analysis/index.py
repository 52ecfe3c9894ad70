"""A record with the look-ups that every table and view needs, each built once."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, wraps
from typing import Any, TypeVar

from explorer.record.experiments import ReplayedPass
from explorer.record.generated import GeneratedInput
from explorer.record.graph import Frame, Op, Partition, Refusal, Site
from explorer.record.measurements import Check, Event, Profile
from explorer.record.program import Instruction
from explorer.record.run import Record

CPU = "cpu"
_Result = TypeVar("_Result")
_Key = TypeVar("_Key")


class Index:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.results: dict[Callable[..., Any], Any] = {}

    @cached_property
    def partition_of(self) -> dict[int, Partition]:
        return {op_id: p for p in self.record.partitions for op_id in p.op_ids}

    @cached_property
    def refusals_of(self) -> dict[int, list[Refusal]]:
        found: dict[int, list[Refusal]] = {}
        for refusal in self.record.refusals:
            found.setdefault(refusal.op_id, []).append(refusal)
        return found

    @cached_property
    def pieces_of(self) -> dict[int, list[Op]]:
        """The edge ops that each ATen call became."""
        found: dict[int, list[Op]] = {call.id: [] for call in self.record.aten}
        for op in self.record.ops:
            if op.origin is not None:
                found[op.origin].append(op)
        return found

    @cached_property
    def ops_by_stack(self) -> dict[tuple[Frame, ...], list[int]]:
        found: dict[tuple[Frame, ...], list[int]] = {}
        for op in self.record.ops:
            found.setdefault(op.site.frames, []).append(op.id)
        return found

    @cached_property
    def cpu_ops(self) -> list[Op]:
        """Ops that were tagged for no delegate. Before tagging, none is known to be."""
        return [op for op in self.record.ops if self.place(op.id) == CPU]

    @cached_property
    def tagging_is_known(self) -> bool:
        """Whether the record says, for every method, where its ops run."""
        record = self.record
        if not record.ops:
            observed = not any(gap.stage == "decompose" for gap in record.gaps)
            tag = record.stage("tag")
            return observed and tag.reached and tag.status in ("ok", "skipped")
        placed = {op.method for op in record.ops if self.place(op.id)}
        return all(op.method in placed for op in record.ops)

    @cached_property
    def own_checks(self) -> list[Check]:
        """Of the program itself, and not of the undelegated one that a search ran."""
        return [each for each in self.record.checks if each.contender == self.record.contender]

    @cached_property
    def generated(self) -> dict[tuple[str, int], GeneratedInput]:
        """By method and number."""
        return {(each.method, each.number): each for each in self.record.generated}

    @cached_property
    def replayed_passes(self) -> dict[tuple[str, str, int], ReplayedPass]:
        """By partition, name and turn."""
        steps = self.record.replay.passes if self.record.replay else ()
        return {(each.partition, each.name, each.turn): each for each in steps}

    @cached_property
    def _places(self) -> dict[int, str]:
        delegated = {op_id: partition.backend for op_id, partition in self.partition_of.items()}
        return dict.fromkeys(self.refusals_of, CPU) | delegated

    def place(self, op_id: int) -> str | None:
        return self._places.get(op_id)

    def origin_op(self, op: Op) -> str | None:
        return None if op.origin is None else self.record.aten[op.origin].op

    def reason(self, op_id: int) -> str | None:
        """Why the op is on the CPU: each partitioner's reason, in turn."""
        refusals = [] if op_id in self.partition_of else self.refusals_of.get(op_id, [])
        if len(refusals) > 1:
            return " | ".join(f"{each.partitioner}: {each.reason}" for each in refusals)
        return refusals[0].reason if refusals else None

    def reason_kind(self, op_id: int) -> str | None:
        """The best-founded kind among the op's reasons."""
        refusals = [] if op_id in self.partition_of else self.refusals_of.get(op_id, [])
        kinds = {each.kind for each in refusals}
        return next((kind for kind in ("reported", "derived", "unknown") if kind in kinds), None)

    def first_site(self, op_ids: Sequence[int]) -> Site:
        return self.record.ops[op_ids[0]].site if op_ids else Site()

    def site_of(self, method: str, work: Event | Instruction) -> Site:
        if work.writes_back and not work.op_ids:
            return self.record.site_of_write(method, work.writes_back, None)
        return self.first_site(work.op_ids)

    def source_text(self, site: Site) -> str:
        return self.record.sources.get(site.file or "", {}).get(site.line or 0, "").strip()

    @property
    def timed_wrong_outputs(self) -> bool:
        """Whether the timings are of a program that gets the example wrong."""
        wrong = any(check.ok is False and check.input == 0 for check in self.record.checks)
        return wrong and bool(self.record.timings)

    @cached_property
    def profiles(self) -> list[Profile]:
        """One for each method or label. A device's, where one was joined, replaces the host's."""
        joined = {each.method for each in self.record.profiles if not each.on_host}
        kept = (p for p in self.record.profiles if not (p.on_host and p.method in joined))
        latest = {(profile.method, profile.label): profile for profile in kept}
        order = [profile.method for profile in self.record.profiles]
        return sorted(latest.values(), key=lambda profile: order.index(profile.method))

    @cached_property
    def by_label(self) -> dict[str, "Index"]:
        """Where labelled steps were profiled: the run, with the times of each profile alone."""
        if len(self.profiles) < 2 or not any(profile.label for profile in self.profiles):
            return {}
        names = [profile.name for profile in self.profiles]
        return {
            name if names.count(name) == 1 else f"{name} of {profile.method}": Index(
                dataclasses.replace(self.record, profiles=(profile,))
            )
            for name, profile in zip(names, self.profiles, strict=True)
        }

    @cached_property
    def step_checks(self) -> tuple[Check, ...]:
        return self.record.calls.checks if self.record.calls else ()

    @cached_property
    def total_ms(self) -> float:
        return sum(profile.total_ms for profile in self.profiles)

    @cached_property
    def finest_events(self) -> list[Event]:
        """The events that have ops, and that hold no other event with ops."""
        found = []
        for profile in self.profiles:
            parents = {event.parent for event in profile.events if event.op_ids}
            found += [e for at, e in enumerate(profile.events) if e.op_ids and at not in parents]
        return found

    @cached_property
    def _op_times(self) -> tuple[dict[int, float], set[int]]:
        times: dict[int, float] = defaultdict(float)
        shared: set[int] = set()
        for event in self.finest_events:
            for op_id in event.op_ids:
                times[op_id] += event.ms / len(event.op_ids)
            shared.update(event.op_ids if len(event.op_ids) > 1 else ())
        return dict(times), shared

    @property
    def op_ms(self) -> dict[int, float]:
        return self._op_times[0]

    def time_kind(self, op_id: int) -> str | None:
        """`shared` is an equal share of a kernel that does several ops' work."""
        if op_id not in self.op_ms:
            return None
        return "shared" if op_id in self._op_times[1] else "measured"

    def ms(self, op_ids: Iterable[int]) -> float | None:
        known = self.op_ms
        times = [known[op_id] for op_id in op_ids if op_id in known]
        return sum(times) if times else None

    @cached_property
    def partition_ms(self) -> dict[str, float]:
        events = (event for profile in self.profiles for event in profile.events)
        return _summed((e.partition, e.ms) for e in events if e.kind == "delegate" and e.partition)

    def launch_of(self, event: Event) -> int | None:
        """An AOTI kernel's number among all of the run's launches."""
        if event.kernel is None:
            return None
        earlier = itertools.takewhile(lambda c: c.partition != event.partition, self.record.codegen)
        return event.kernel + sum(len(codegen.kernels) for codegen in earlier)

    @cached_property
    def kernel_ms(self) -> dict[tuple[str | None, int | None], float]:
        events = (event for profile in self.profiles for event in profile.events)
        return _summed(((e.partition, e.kernel), e.ms) for e in events if e.kind == "kernel")


def _summed(times: Iterable[tuple[_Key, float]]) -> dict[_Key, float]:
    totals: dict[_Key, float] = {}
    for key, ms in times:
        totals[key] = totals.get(key, 0.0) + ms
    return totals


def once_for_each_run(function: Callable[[Index], _Result]) -> Callable[[Index], _Result]:
    """Keep a function's result with the index, for the several views that ask for it."""

    @wraps(function)
    def cached(index: Index) -> _Result:
        if function not in index.results:
            index.results[function] = function(index)
        result: _Result = index.results[function]
        return result

    return cached
