"""Where two programs differ in size and in time. It needs no pairing of their ops."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis.index import CPU, Index
from explorer.analysis.pairing import Pairing
from explorer.util import units

_MOST_NAMED = 3
# A part of a change that is smaller than this share of the largest is not named.
_LEAST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class ByteChangeRow:
    """The bytes in one section of the file that one kind of op reads, in each run."""

    section: str
    read_by: str
    a_bytes: int
    b_bytes: int
    growth: int


def byte_change_rows(pairing: Pairing) -> Iterator[ByteChangeRow]:
    """The file's bytes by section and by the op that reads them, the largest change first."""
    if not (pairing.a.record.program and pairing.b.record.program):
        return
    a, b = (_bytes(each, by_op=_name_ops_alike(pairing)) for each in (pairing.a, pairing.b))
    for key in sorted(a | b, key=lambda key: -abs(b[key] - a[key])):
        yield ByteChangeRow(
            section=key[0], read_by=key[1], a_bytes=a[key], b_bytes=b[key], growth=b[key] - a[key]
        )


def _name_ops_alike(pairing: Pairing) -> bool:
    """Whether both runs name ops alike. A bare `.pte` uses the backend's names, and not ATen's."""
    return pairing.a.record.is_bare == pairing.b.record.is_bare


def _bytes(index: Index, *, by_op: bool) -> Counter[tuple[str, str]]:
    found: Counter[tuple[str, str]] = Counter()
    for part in index.record.program.parts if index.record.program else ():
        place = index.place(part.op_ids[0]) or "" if part.op_ids else ""
        reader = "non-delegated ops" if place == CPU else place
        if by_op and part.op_ids and part.section != "delegate blobs":
            reader = _op_at(units.short_op(index.record.ops[part.op_ids[0]].op), place)
        found[part.section, reader] += part.bytes
    return found


def _op_at(op: str, place: str) -> str:
    return f"non-delegated {op}" if place == CPU else f"{op} on {place}"


@dataclass(frozen=True, kw_only=True)
class KindChangeRow:
    """The ops of one kind that run in one place. Times are None unless both runs have them."""

    op: str
    runs_on: str
    a_ops: int
    b_ops: int
    a_time_ms: float | None
    b_time_ms: float | None

    @property
    def growth_ms(self) -> float:
        """How much longer these ops take in run b."""
        return (self.b_time_ms or 0) - (self.a_time_ms or 0)


def kind_change_rows(pairing: Pairing) -> list[KindChangeRow]:
    """The ops by kind and place, the largest change in time first, and then in number."""
    if not _name_ops_alike(pairing):
        return []
    a, b = _kinds(pairing.a), _kinds(pairing.b)
    is_timed = bool(pairing.a.op_ms and pairing.b.op_ms) and pairing.compares_op_times
    rows = (
        KindChangeRow(
            op=key[0],
            runs_on=key[1],
            a_ops=len(a.get(key, ())),
            b_ops=len(b.get(key, ())),
            a_time_ms=(pairing.a.ms(a.get(key, ())) or 0.0) if is_timed else None,
            b_time_ms=(pairing.b.ms(b.get(key, ())) or 0.0) if is_timed else None,
        )
        for key in a | b
    )
    return sorted(rows, key=lambda row: (-abs(row.growth_ms), -abs(row.b_ops - row.a_ops)))


def _kinds(index: Index) -> dict[tuple[str, str], list[int]]:
    found: dict[tuple[str, str], list[int]] = {}
    for op in index.record.ops:
        if place := index.place(op.id):
            found.setdefault((units.short_op(op.op), place), []).append(op.id)
    return found


def of_bytes(pairing: Pairing) -> str:
    """A sentence on where the files' sizes differ most, or an empty string."""
    rows = list(byte_change_rows(pairing))[:_MOST_NAMED]
    named = [
        f"{row.section}{f' for {row.read_by}' if row.read_by else ''}, "
        f"{units.size(row.a_bytes)} → {units.size(row.b_bytes)}"
        for row in rows
        if abs(row.growth) > _LEAST_SHARE * abs(rows[0].growth)
    ]
    return f"The bytes differ most in: {'; '.join(named)}." if named else ""


def of_time(pairing: Pairing) -> str:
    """A sentence on which kinds of op differ most in time, or an empty string."""
    steps = zip(pairing.b.by_label or [""], pairing.by_step, strict=True)
    return " ".join(filter(None, (_of_time_in(name, step) for name, step in steps)))


def _of_time_in(step: str, pairing: Pairing) -> str:
    rows = kind_change_rows(pairing)[:_MOST_NAMED]
    named = [
        f"{_op_at(row.op, row.runs_on)}, {_time_in(row.a_time_ms, row.a_ops)} → "
        f"{_time_in(row.b_time_ms, row.b_ops)}"
        for row in rows
        if abs(row.growth_ms) > _LEAST_SHARE * abs(rows[0].growth_ms)
    ]
    return f"The {step and f'{step} '}time differs most in: {'; '.join(named)}." if named else ""


def _time_in(ms: float | None, ops: int) -> str:
    return f"{units.duration(ms or 0)} in {units.count(ops, 'op')}" if ops else "none"
