"""Whether two values agree, given the least precise arithmetic in the model."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from explorer.record.run import Record

# Rounding in a deep model adds up to some tens of units in the last place of these formats; for
# float32 the margin also covers backends' approximate exp, tanh and erf.
_RELATIVE = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 1.5e-1}
# One rounding that falls the other way moves a value by a whole step, so quantised models are
# judged on their total error instead of their worst element.
_QUANTISED_SQNR_DB = 20.0
_SMALLEST_SCALE = 1e-6


@dataclass(frozen=True)
class Verdict:
    ok: bool
    max_abs_error: float | None = None
    sqnr_db: float | None = None
    nan_mismatches: int = 0
    relative_error: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |expected|`; with no `atol`, `rtol` times the RMS."""

    rtol: float
    atol: float | None = None
    min_sqnr_db: float | None = None

    def __str__(self) -> str:
        if self.min_sqnr_db is not None:
            return f"SQNR of at least {self.min_sqnr_db:g} dB"
        if self.atol is None:
            return f"{self.rtol:g} x (|value| + RMS)"
        return f"{self.atol:g} + {self.rtol:g} x |value|"

    def judge(self, actual: Any, expected: Any) -> Verdict:
        if not all(isinstance(each, torch.Tensor | int | float) for each in (actual, expected)):
            same = actual is expected or (type(actual) is type(expected) and actual == expected)
            return Verdict(
                same, detail="" if same else f"{actual!r} where eager gives {expected!r}"
            )
        got, wanted = torch.as_tensor(actual).cpu(), torch.as_tensor(expected).cpu()
        if got.shape != wanted.shape:
            return Verdict(
                False, detail=f"shape {list(got.shape)} where eager gives {list(wanted.shape)}"
            )
        if got.is_complex() and wanted.is_complex():
            got, wanted = torch.view_as_real(got), torch.view_as_real(wanted)
        if not wanted.is_floating_point():
            wrong = int((got != wanted).sum())
            error = float((got.double() - wanted.double()).abs().max()) if wrong else 0.0
            return Verdict(
                not wrong,
                error,
                relative_error=wrong / max(1, wanted.numel()),
                detail=f"{wrong:,} of {wanted.numel():,} values differ" if wrong else "",
            )
        return self._judge_floats(got.double(), wanted.double(), torch.finfo(wanted.dtype).max)

    def _judge_floats(self, got: torch.Tensor, wanted: torch.Tensor, largest: float) -> Verdict:
        # A mask filled with the format's lowest number means infinity, and would swamp the scale.
        got, wanted = (torch.where(t.abs() > largest / 2, t * math.inf, t) for t in (got, wanted))
        finite = got.isfinite() & wanted.isfinite()
        special = int((~finite & (got != wanted) & ~(got.isnan() & wanted.isnan())).sum())
        detail = f"{special:,} NaN or infinite values do not match" if special else ""
        errors, values = (got - wanted)[finite].abs(), wanted[finite].abs()
        if not errors.numel():
            return Verdict(not special, None if special else 0.0, None, special, None, detail)
        signal, noise = _rms(values), _rms(errors)
        scale, worst = max(signal, _SMALLEST_SCALE), float(errors.max())
        sqnr = 20 * math.log10(signal / noise) if signal and noise else None
        if self.min_sqnr_db is not None:
            ok = noise <= scale * 10 ** (-self.min_sqnr_db / 20)
        else:
            floor = self.rtol * scale if self.atol is None else self.atol
            ok = bool((errors <= floor + self.rtol * values).all())
        return Verdict(ok and not special, worst, sqnr, special, min(worst / scale, 1e300), detail)


def _rms(values: torch.Tensor) -> float:
    peak = float(values.max())
    return peak and peak * float((values / peak).square().mean().sqrt())


def for_record(record: Record, given: tuple[float, float] | None) -> Tolerance:
    """`given` is the user's `(rtol, atol)`."""
    if given:
        return Tolerance(*given)
    dtypes = {op.out_dtype for op in record.ops} | {each.dtype for each in record.inputs}
    dtypes |= {partition.precision for partition in record.partitions}
    return for_dtypes(dtypes, quantised=any(op.quantisation for op in record.ops))


def for_dtypes(dtypes: Collection[str | None], *, quantised: bool = False) -> Tolerance:
    rtol = max(limit for dtype, limit in _RELATIVE.items() if dtype in dtypes or dtype == "float32")
    return Tolerance(rtol, min_sqnr_db=_QUANTISED_SQNR_DB if quantised else None)
