"""One thing worth acting on."""

from dataclasses import dataclass
from typing import Literal

from explorer.analysis.causes import work
from explorer.analysis.index import Index
from explorer.record import units

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Cost:
    """`ms` is None for an estimate, which is only a share of the model's work."""

    share: float
    ms: float | None = None

    def __str__(self) -> str:
        percent = f"{self.share:.0%}" if self.share >= 0.01 else "under 1%"
        if self.ms is None:
            return f"{percent} of the arithmetic and memory traffic (estimated)"
        return f"{units.duration(self.ms)}, {percent} of the time (measured)"


@dataclass(frozen=True)
class Finding:
    """`advice` says what the fix does, or what to change in the model where there is none."""

    kind: str
    severity: Severity
    message: str
    advice: str = ""
    op_ids: tuple[int, ...] = ()
    file: str | None = None
    line: int | None = None
    fix: str | None = None
    cost: Cost | None = None


class Costs:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.all_work = sum(map(work, index.record.ops)) or 1.0

    def measured(self, ms: float) -> Cost:
        return Cost(min(1.0, ms / self._index.total_ms), ms)

    def of(self, op_ids: tuple[int, ...]) -> Cost:
        if self._index.total_ms > 0:
            return self.measured(self._index.ms(op_ids) or 0.0)
        return Cost(sum(work(self._index.record.ops[op_id]) for op_id in op_ids) / self.all_work)
