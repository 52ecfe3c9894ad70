"""The tables of what differs between two runs. Which run is better is for `judgement` to say."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from explorer.analysis import timing
from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.analysis.pairing import Pair, Pairing
from explorer.analysis.tables.compiling import kernel_rows
from explorer.analysis.tables.graph import partition_rows
from explorer.analysis.tables.rows import Private
from explorer.record.graph import AtenCall
from explorer.record.measurements import Timing
from explorer.record.run import HARDWARE, Record
from explorer.util.ratios import Ratio

# Two runs share no rounds, and a machine drifts by about this much between them.
_DRIFT = 0.10
_DRIFT_IN_TURN = 0.01
# The change of an op that one of the runs stopped too early to tell.
NOT_REACHED = "not reached"
_UNTAGGED = "untagged"


@dataclass(frozen=True, kw_only=True)
class OptionChangeRow:
    """An option, a version, or a property of the machine or the device, that differs."""

    option: str
    a: str | None
    b: str | None


def option_change_rows(pairing: Pairing) -> Iterator[OptionChangeRow]:
    """The rows of a comparison's `options`."""
    a, b = _settings(pairing.a.record), _settings(pairing.b.record)
    for name in a | b:
        if a.get(name) != b.get(name):
            yield OptionChangeRow(option=name, a=a.get(name), b=b.get(name))


def _settings(record: Record) -> dict[str, str | None]:
    return {
        "backend": record.contender,
        "fixes": ", ".join(record.fixes) or None,
        **record.options,
        **record.environment,
    }


@dataclass(frozen=True, kw_only=True)
class OpChangeRow:
    """An ATen call of either run, and what it became in each."""

    origin_op: str
    method: str
    module: str
    file: str | None
    line: int | None
    change: str
    a_placement: str | None
    b_placement: str | None
    a_into: str
    b_into: str
    a_time_ms: float | None
    b_time_ms: float | None
    a_op_ids: list[int]
    b_op_ids: list[int]


@dataclass(frozen=True, kw_only=True)
class _Pieces:
    """The edge ops that an ATen call became in one run."""

    op_ids: list[int]
    into: str
    places: Counter[str]

    @property
    def placement(self) -> str | None:
        if len(self.places) == 1:
            return next(iter(self.places))
        return ", ".join(f"{name} {count}" for name, count in sorted(self.places.items())) or None


def op_change_rows(pairing: Pairing) -> Iterator[OpChangeRow]:
    """The rows of a comparison's `ops`: run b's calls, then those that only run a has."""
    runs = (pairing.a.record, pairing.b.record)
    exported = all(each.aten for each in runs)
    decomposed = set.intersection(*({op.method for op in each.ops} for each in runs))
    if all(each.stage("decompose").status == "ok" for each in runs):
        decomposed = {pair.call.method for pair in pairing.pairs}
    for pair in pairing.pairs:
        call = pair.call
        is_known = call.method in decomposed if pair.a and pair.b else exported
        a, b = _pieces(pairing.a, pair.a), _pieces(pairing.b, pair.b)
        yield OpChangeRow(
            origin_op=call.op,
            method=call.method,
            module=call.site.module,
            file=call.site.file,
            line=call.site.line,
            change=_op_change(pair, a, b) if is_known else NOT_REACHED,
            a_placement=a.placement,
            b_placement=b.placement,
            a_into=a.into,
            b_into=b.into,
            a_time_ms=pairing.op_time(pairing.a.ms(a.op_ids)),
            b_time_ms=pairing.op_time(pairing.b.ms(b.op_ids)),
            a_op_ids=a.op_ids,
            b_op_ids=b.op_ids,
        )


def _pieces(index: Index, call: AtenCall | None) -> _Pieces:
    ops = index.pieces_of[call.id] if call else []
    return _Pieces(
        op_ids=[op.id for op in ops],
        into=tally(op.op for op in ops),
        places=Counter(index.place(op.id) or _UNTAGGED for op in ops),
    )


def _op_change(pair: Pair, a: _Pieces, b: _Pieces) -> str:
    if pair.a is None:
        return "added"
    if pair.b is None:
        return "removed"
    if b.op_ids and not a.op_ids:
        return "gained ops"
    if a.op_ids and not b.op_ids:
        return "optimised away"
    if (_UNTAGGED in a.places) != (_UNTAGGED in b.places):
        return NOT_REACHED if a.into == b.into else "decomposed differently"
    if a.places.keys() != b.places.keys():
        return "moved"
    if a.into != b.into:
        return "decomposed differently"
    return "same" if a.places == b.places else "moved"


@dataclass(frozen=True, kw_only=True)
class PartitionChangeRow:
    """A partition of either run, matched with one that holds the same ATen calls."""

    change: str
    backend: str
    a: str | None
    b: str | None
    origins: str
    a_time_ms: float | None
    b_time_ms: float | None
    b_op_ids: Private[list[int]]


def partition_change_rows(pairing: Pairing) -> Iterator[PartitionChangeRow]:
    """The rows of a comparison's `partitions`."""
    for match in _matches(pairing, _partitions, "tag"):
        yield PartitionChangeRow(
            change=match.change,
            backend=match.kind,
            a=match.a.name if match.a else None,
            b=match.b.name if match.b else None,
            origins=match.origins,
            a_time_ms=pairing.op_time(match.a.time_ms) if match.a else None,
            b_time_ms=pairing.op_time(match.b.time_ms) if match.b else None,
            b_op_ids=match.b.op_ids if match.b else [],
        )


@dataclass(frozen=True, kw_only=True)
class KernelChangeRow:
    """An AOTI kernel of either run, matched with one that computes the same ATen calls."""

    change: str
    kind: str
    origins: str
    a: str | None
    b: str | None
    a_time_ms: float | None
    b_time_ms: float | None


def kernel_change_rows(pairing: Pairing) -> Iterator[KernelChangeRow]:
    """The rows of a comparison's `kernels`."""
    for match in _matches(pairing, _kernels, "codegen"):
        yield KernelChangeRow(
            change=match.change,
            kind=match.kind,
            origins=match.origins,
            a=match.a.name if match.a else None,
            b=match.b.name if match.b else None,
            a_time_ms=pairing.op_time(match.a.time_ms) if match.a else None,
            b_time_ms=pairing.op_time(match.b.time_ms) if match.b else None,
        )


@dataclass(frozen=True, kw_only=True)
class CallChangeRow:
    """How many calls of one kind the delegates' serialised graphs hold, with run b's ops."""

    call: str
    a: int
    b: int
    b_op_ids: list[int]


def call_change_rows(pairing: Pairing) -> Iterator[CallChangeRow]:
    """The rows of a comparison's `calls`, changed counts first.

    There are none unless both runs got as far as serialising.
    """
    in_a, in_b = pairing.a.record.delegate_nodes, pairing.b.record.delegate_nodes
    if not in_a or not in_b:
        return
    a, b = (Counter(node.kind for node in each) for each in (in_a, in_b))
    for call in sorted(a | b, key=lambda call: (a[call] == b[call], call)):
        op_ids = dict.fromkeys(op for node in in_b if node.kind == call for op in node.op_ids)
        yield CallChangeRow(call=call, a=a[call], b=b[call], b_op_ids=list(op_ids))


@dataclass(frozen=True, kw_only=True)
class _OpGroup:
    """A partition or a kernel. A partition's kind is its backend."""

    kind: str
    name: str
    op_ids: list[int]
    time_ms: float | None


@dataclass(frozen=True, kw_only=True)
class _Match:
    kind: str
    origins: str
    a: _OpGroup | None
    b: _OpGroup | None

    @property
    def change(self) -> str:
        if self.a is None:
            return "added"
        return "removed" if self.b is None else "same"


def _partitions(index: Index) -> Iterator[_OpGroup]:
    for row in partition_rows(index):
        yield _OpGroup(kind=row.backend, name=row.partition, op_ids=row.op_ids, time_ms=row.time_ms)


def _kernels(index: Index) -> Iterator[_OpGroup]:
    for row in kernel_rows(index):
        yield _OpGroup(kind=row.kind, name=row.name, op_ids=row.op_ids, time_ms=row.time_ms)


def _got_through(record: Record, stage: str) -> bool:
    """Whether a run has what this stage makes, or rightly has none."""
    own = record.stage(stage)
    made = record.partitions if stage == "tag" else any(each.kernels for each in record.codegen)
    return bool(made) or (own.reached and own.status in ("ok", "skipped", "unavailable"))


def _matches(
    pairing: Pairing, groups: Callable[[Index], Iterator[_OpGroup]], stage: str
) -> Iterator[_Match]:
    """Pairs off, in order, the groups of one kind that hold pieces of the same ATen calls.

    There are none if a run stopped before the `stage` that makes them.
    """
    runs = (pairing.a.record, pairing.b.record)
    if not (pairing.has_calls and all(_got_through(each, stage) for each in runs)):
        return
    in_a, in_b = defaultdict(list), defaultdict(list)
    for group in groups(pairing.a):
        in_a[group.kind, pairing.origins_in_a(group.op_ids)].append(group)
    for group in groups(pairing.b):
        in_b[group.kind, pairing.origins_in_b(group.op_ids)].append(group)
    for kind, origins in dict.fromkeys([*in_b, *in_a]):
        calls = tally(pairing.pairs[at].call.op for at in sorted(origins))
        for a, b in itertools.zip_longest(in_a[kind, origins], in_b[kind, origins]):
            yield _Match(kind=kind, origins=calls, a=a, b=b)


@dataclass(frozen=True, kw_only=True)
class TimingChangeRow:
    """The latency of one method or label in both runs.

    `speedup` is run b's over run a, with its 95% interval. Times from different devices have none.
    """

    method: str
    a_median_ms: float
    b_median_ms: float
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None
    within_noise: bool
    same_machine: bool
    note: str
    label: str | None
    same_device: bool
    ratio: Private[Ratio | None]
    a_busy: Private[bool]
    b_busy: Private[bool]


def timing_change_rows(pairing: Pairing) -> Iterator[TimingChangeRow]:
    """The rows of a comparison's `timings`: one for each method or label that both runs timed."""
    if pairing.in_turn and pairing.same_device:
        for timed in pairing.in_turn:
            yield _timing_change(timed.before, timed.after, same_machine=True, in_turn=True)
        return
    a, b = pairing.a.record, pairing.b.record
    in_a = a.timings_of(a.contender)
    # The machine that lowered a program has no bearing on its time on a device.
    same_machine = bool(b.device) or all(a.machine.get(e) == b.machine.get(e) for e in HARDWARE)
    is_presumed = pairing.lacks_an_address
    for each in b.timings:
        if each.contender != b.contender or (old := in_a.get(each.subject)) is None:
            continue
        if pairing.same_device:
            yield _timing_change(old, each, same_machine=same_machine, is_presumed=is_presumed)
        else:
            yield _on_different_devices(old, each)


def _on_different_devices(a: Timing, b: Timing) -> TimingChangeRow:
    return TimingChangeRow(
        method=b.method,
        a_median_ms=timing.median(a),
        b_median_ms=timing.median(b),
        speedup=None,
        speedup_low=None,
        speedup_high=None,
        within_noise=False,
        same_machine=False,
        note="the devices differ, so the times are not compared",
        label=b.label,
        same_device=False,
        ratio=None,
        a_busy=a.busy,
        b_busy=b.busy,
    )


def _timing_change(
    a: Timing, b: Timing, *, same_machine: bool, in_turn: bool = False, is_presumed: bool = False
) -> TimingChangeRow:
    ratio, drift = (timing.paired_ratio(a, b), _DRIFT_IN_TURN) if in_turn else (a.over(b), _DRIFT)
    # Paired rounds give the interval, but the figure must be that of the two medians beside it.
    value = timing.median(a) / timing.median(b)
    ratio = Ratio(value, min(value, ratio.low), max(value, ratio.high))
    within_noise = ratio.low <= 1 + drift and ratio.high >= 1 / (1 + drift)
    notes = {
        "timed in turn": in_turn,
        "from different machines": not same_machine,
        "on devices of the same hardware, of which an address is not known": is_presumed,
        "with different thread counts": a.threads != b.threads,
        "with run a timed on a busy machine": a.busy and not b.busy,
        "with run b timed on a busy machine": b.busy and not a.busy,
        "on a busy machine": a.busy and b.busy,
        "within noise": within_noise,
    }
    return TimingChangeRow(
        method=b.method,
        a_median_ms=timing.median(a),
        b_median_ms=timing.median(b),
        speedup=ratio.value,
        speedup_low=ratio.low,
        speedup_high=ratio.high,
        within_noise=within_noise,
        same_machine=same_machine,
        note=", ".join(text for text, holds in notes.items() if holds),
        label=b.label,
        same_device=True,
        ratio=ratio,
        # Other programs slow both alike, where they were timed in turn.
        a_busy=a.busy and not in_turn,
        b_busy=b.busy and not in_turn,
    )
