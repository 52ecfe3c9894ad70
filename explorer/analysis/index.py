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

# The place of an op that is not delegated.
CPU = "cpu"
_Result = TypeVar("_Result")
_Key = TypeVar("_Key")


class Index:
    """A record, with look-ups that are built on first use. The record must not change."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.results: dict[Callable[..., Any], Any] = {}

    @cached_property
    def partition_of(self) -> dict[int, Partition]:
        """The partition of each delegated op, by op id."""
        return self.record.partitions_by_op()

    @cached_property
    def refusals_of(self) -> dict[int, list[Refusal]]:
        """The partitioners' refusals of each op, by op id."""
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
        """The ids of the ops that each Python stack produced."""
        found: dict[tuple[Frame, ...], list[int]] = {}
        for op in self.record.ops:
            found.setdefault(op.site.frames, []).append(op.id)
        return found

    @cached_property
    def cpu_ops(self) -> list[Op]:
        """The ops that are not delegated. It is empty before tagging."""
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
        """The checks of the program itself, without those of a search's non-delegated one."""
        return [each for each in self.record.checks if each.contender == self.record.contender]

    @cached_property
    def generated(self) -> dict[tuple[str, int], GeneratedInput]:
        """The generated inputs, by method and number."""
        return {(each.method, each.number): each for each in self.record.generated}

    @cached_property
    def replayed_passes(self) -> dict[tuple[str, str, int], ReplayedPass]:
        """The results in eager after each pass, by partition, pass name and turn."""
        steps = self.record.replay.passes if self.record.replay else ()
        return {(each.partition, each.name, each.turn): each for each in steps}

    @cached_property
    def _places(self) -> dict[int, str]:
        delegated = {op_id: partition.backend for op_id, partition in self.partition_of.items()}
        return dict.fromkeys(self.refusals_of, CPU) | delegated

    def place(self, op_id: int) -> str | None:
        """The backend that runs an op, `CPU` if it is not delegated, or None before tagging."""
        return self._places.get(op_id)

    def origin_op(self, op: Op) -> str | None:
        """The name of the ATen op that an edge op came from, if it is known."""
        return None if op.origin is None else self.record.aten[op.origin].op

    def reason(self, op_id: int) -> str | None:
        """Why the op is not delegated: each partitioner's reason, in order."""
        refusals = [] if op_id in self.partition_of else self.refusals_of.get(op_id, [])
        if len(refusals) > 1:
            return " | ".join(f"{each.partitioner}: {each.reason}" for each in refusals)
        return refusals[0].reason if refusals else None

    def reason_kind(self, op_id: int) -> str | None:
        """The best basis among the op's reasons: `reported`, `derived` or `unknown`."""
        refusals = [] if op_id in self.partition_of else self.refusals_of.get(op_id, [])
        kinds = {each.kind for each in refusals}
        return next((kind for kind in ("reported", "derived", "unknown") if kind in kinds), None)

    def first_site(self, op_ids: Sequence[int]) -> Site:
        """The site of the first of these ops, or an empty one."""
        return self.record.ops[op_ids[0]].site if op_ids else Site()

    def site_of(self, method: str, work: Event | Instruction) -> Site:
        """The site of an event or an instruction. A write-back has the site of the write."""
        if work.writes_back and not work.op_ids:
            return self.record.site_of_write(method, work.writes_back, None)
        return self.first_site(work.op_ids)

    def source_text(self, site: Site) -> str:
        """The text of a site's source line, or an empty string."""
        return self.record.sources.get(site.file or "", {}).get(site.line or 0, "").strip()

    @property
    def timed_wrong_outputs(self) -> bool:
        """Whether the timings are of a program that gets the example wrong."""
        wrong = any(check.ok is False and check.input == 0 for check in self.record.checks)
        return wrong and bool(self.record.timings)

    @cached_property
    def profiles(self) -> list[Profile]:
        """The latest profile of each method or label. A joined ETDump replaces the run's own."""
        joined = {each.method for each in self.record.profiles if not each.on_host}
        kept = (p for p in self.record.profiles if not (p.on_host and p.method in joined))
        latest = {(profile.method, profile.label): profile for profile in kept}
        order = [profile.method for profile in self.record.profiles]
        return sorted(latest.values(), key=lambda profile: order.index(profile.method))

    @cached_property
    def by_label(self) -> dict[str, "Index"]:
        """An index for each labelled profile, with only its times. Empty if there are none."""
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
        """The comparisons with eager along the sequence of calls."""
        return self.record.calls.checks if self.record.calls else ()

    @cached_property
    def total_ms(self) -> float:
        """The time of one call, summed over the profiles. It is 0 if there are none."""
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
        """The time of each profiled op, by op id. A kernel's ops share its time equally."""
        return self._op_times[0]

    def time_kind(self, op_id: int) -> str | None:
        """How an op's time is known: `measured`, `shared` with a kernel's other ops, or None."""
        if op_id not in self.op_ms:
            return None
        return "shared" if op_id in self._op_times[1] else "measured"

    def ms(self, op_ids: Iterable[int]) -> float | None:
        """The summed time of these ops, or None if none was profiled."""
        known = self.op_ms
        times = [known[op_id] for op_id in op_ids if op_id in known]
        return sum(times) if times else None

    @cached_property
    def partition_ms(self) -> dict[str, float]:
        """The time of each partition's delegate call, by partition id."""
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
        """The time of each AOTI kernel, by partition id and position in the partition."""
        events = (event for profile in self.profiles for event in profile.events)
        return _summed(((e.partition, e.kernel), e.ms) for e in events if e.kind == "kernel")


def _summed(times: Iterable[tuple[_Key, float]]) -> dict[_Key, float]:
    totals: dict[_Key, float] = {}
    for key, ms in times:
        totals[key] = totals.get(key, 0.0) + ms
    return totals


def once_for_each_run(function: Callable[[Index], _Result]) -> Callable[[Index], _Result]:
    """Cache a function's result on the index, for the several views that ask for it."""

    @wraps(function)
    def cached(index: Index) -> _Result:
        if function not in index.results:
            index.results[function] = function(index)
        result: _Result = index.results[function]
        return result

    return cached
