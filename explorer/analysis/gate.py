"""Thresholds, and regressions against a saved run, for the user's CI."""

from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis import summary
from explorer.analysis.index import Index
from explorer.analysis.judgement import Judgement
from explorer.analysis.pairing import Pairing

# Counts may not grow at all. Sizes move by a few bytes with any renaming.
_ALLOWED_GROWTH = {"cpu_ops": 0.0, "partitions": 0.0, "file_bytes": 0.01, "arena_bytes": 0.01}
_ERROR_GROWTH, _ERROR_FLOOR = 10.0, 1e-5


@dataclass(frozen=True)
class Result:
    check: str
    ok: bool
    detail: str


def results(
    index: Index, limits: dict[str, float], baseline: Index | None, *, latency: bool
) -> Iterator[Result]:
    """A figure that was asked about and could not be found fails its check."""
    record, known = index.record, summary.figures(index)
    stopped = next(
        (stage for stage in record.stages.values() if stage.status == "interrupted"), None
    )
    if failure := record.failure:
        yield Result(
            "stages", False, f"{failure.stage} failed: {failure.message.partition(chr(10))[0]}"
        )
    else:
        yield Result(
            "stages",
            not stopped,
            f"{stopped.stage} was interrupted" if stopped else "no stage failed",
        )
    for figure, limit in limits.items():
        yield _at_most(figure, getattr(known, figure), limit, f"limit {_number(limit)}")
    if baseline is None:
        return
    old = summary.figures(baseline)
    for figure, growth in _ALLOWED_GROWTH.items():
        if (before := getattr(old, figure)) is not None:
            yield _at_most(
                f"{figure} against baseline",
                getattr(known, figure),
                before * (1 + growth),
                f"baseline {before:,}",
            )
    if old.max_abs_error is not None:
        limit = max(_ERROR_FLOOR, _ERROR_GROWTH * old.max_abs_error)
        yield _at_most(
            "max_abs_error against baseline",
            known.max_abs_error,
            limit,
            f"baseline {old.max_abs_error:.3g}",
        )
    if latency:
        judgement = Judgement(Pairing(baseline, index))
        changes = [c for c in judgement.changes if c.figure.startswith("median_ms")]
        yield from (
            Result(f"{c.figure} against baseline", c.direction >= 0, c.text) for c in changes
        )
        if not changes:
            yield Result("median_ms against baseline", False, "one of the runs has no timing")


def _number(value: float) -> str:
    return f"{int(value):,}" if float(value).is_integer() else f"{value:.3g}"


def _at_most(check: str, value: float | None, limit: float, against: str) -> Result:
    if value is None:
        return Result(check, False, f"not known, since the run did not get that far ({against})")
    return Result(check, value <= limit, f"{_number(value)} ({against})")
