"""Decides whether two values agree, given the arithmetic that made them.

An element may be off by a small share of its own size, and of the size of the terms that it was
computed from. `sensitivity.py` measures the second, and the output's RMS only caps it: the RMS
alone would let a mask's -1e9 excuse any error in the values beside it.
"""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from explorer.fx.nodes import as_real
from explorer.record.measurements import Check


@dataclass(frozen=True)
class Arithmetic:
    """The error to expect of a floating-point format, relative to a value's size.

    Attributes:
        rtol: What a deep model's rounding and a backend's approximate functions add up to.
        rounding: What rounding alone can cost in one op, a long sum included.
        smallest: The magnitude below which a backend may flush to zero.
    """

    rtol: float
    rounding: float
    smallest: float

    @property
    def perturbation(self) -> float:
        """The relative change made to each op's inputs, to measure the outputs' sensitivity."""
        return self.rtol / _GAIN


# From the most precise to the least.
ARITHMETIC = {
    "float32": Arithmetic(rtol=1e-3, rounding=2e-6, smallest=2.0**-126),
    "float16": Arithmetic(rtol=5e-2, rounding=2e-3, smallest=2.0**-14),
    "bfloat16": Arithmetic(rtol=1.5e-1, rounding=1.6e-2, smallest=2.0**-126),
}
# An element may be off by this many times what the perturbations moved it.
_GAIN = 8
# One rounding that falls the other way moves a quantised element by a whole step, so a relative
# limit suits only the total error: this signal-to-quantisation-noise ratio.
_QUANTISED_SQNR_DB = 20.0
# Coarse scales magnify such roundings, so the total error may also be the perturbations' over this.
# They flip far more roundings than a backend does.
_TOTAL_GAIN = 2
# If quantisation excuses an error of this share of the signal, a wrong program would pass too.
_SWAMPED = 0.5
_SMALLEST_SCALE = 1e-6
# A value that was seen to jump may be off by this many such jumps.
_JUMPS = 2
_QUANTISED_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.uint16)


@dataclass(frozen=True)
class Verdict:
    """The result of comparing one value. The fields mean the same as those of a `Check`.

    Attributes:
        relative_error: The largest error over the value's RMS.
    """

    ok: bool | None
    max_abs_error: float | None = None
    sqnr_db: float | None = None
    nan_mismatches: int = 0
    relative_error: float | None = None
    detail: str = ""
    tolerance: str = ""
    vacuous: str = ""
    rounding: float | None = None

    def as_check(self, blank: Check, output: int) -> Check:
        """This verdict as the `Check` of one output. `blank` identifies the call."""
        own = {name: value for name, value in vars(self).items() if name != "relative_error"}
        return dataclasses.replace(blank, output=output, **own)


@dataclass(frozen=True)
class Movement:
    """How far a value moves in eager when each op before it is slightly inexact.

    Attributes:
        distance: The furthest that each element moved.
        jumps: A rounding or a comparison before it gave another result.
        reorders: An `argmax`, a `topk` or a `sort` before it chose other elements.
    """

    distance: torch.Tensor
    jumps: bool = False
    reorders: bool = False


def least_precise(dtypes: Collection[str | None]) -> Arithmetic:
    """The arithmetic of the least precise float format among these dtypes; float32 if none."""
    narrow = (each for name, each in reversed(ARITHMETIC.items()) if name in dtypes)
    return next(narrow, ARITHMETIC["float32"])


@dataclass(frozen=True)
class Tolerance:
    """The rule for how far one value may be from eager's.

    Attributes:
        quantised: Activations are rounded to integers on the way to the value.
        given: The user's `(rtol, atol)`, which replaces the rule for floats.
    """

    arithmetic: Arithmetic
    quantised: bool = False
    given: tuple[float, float] | None = None

    @property
    def is_float32(self) -> bool:
        """Whether the value is computed in full precision, with no quantised activation."""
        return self.arithmetic == ARITHMETIC["float32"] and not self.quantised

    def __str__(self) -> str:
        if self.given:
            return f"{self.given[1]:g} + {self.given[0]:g} x |value|"
        if self.quantised:
            return "a few quantisation steps, in each value and in the total error"
        return f"{self.arithmetic.rtol:g} x (|value| + the size of its terms)"

    def judge(self, actual: Any, expected: Any, moved: Movement | None = None) -> Verdict:
        """Compare one value. Without `moved`, the RMS stands in for the size of its terms."""
        if not all(isinstance(each, torch.Tensor | int | float) for each in (actual, expected)):
            if actual is expected or (type(actual) is type(expected) and actual == expected):
                return Verdict(True)
            return Verdict(False, detail=f"{actual!r} where eager gives {expected!r}")
        got, wanted = as_real(actual), as_real(expected)
        if got.shape != wanted.shape:
            shapes = f"shape {list(got.shape)} where eager gives {list(wanted.shape)}"
            return Verdict(False, detail=shapes)
        if self.quantised and getattr(expected, "dtype", None) in _QUANTISED_DTYPES:
            got, wanted = got.float(), wanted.float()
        # A movement of another shape is of no use, as after a pass that broke the graph.
        if moved and moved.distance.shape not in ((), wanted.shape):
            moved = None
        judge = self._judge_floats if wanted.is_floating_point() else _judge_integers
        verdict = judge(got, wanted, moved)
        if verdict.ok or not (moved and moved.jumps):
            return verdict
        return self._but_for_jumps(verdict, got, wanted, moved)

    def _but_for_jumps(
        self, verdict: Verdict, got: torch.Tensor, wanted: torch.Tensor, moved: Movement
    ) -> Verdict:
        """Judge again, excusing elements at a rounding edge or a tie, where eager's jump too."""
        exact, distance = wanted.double(), moved.distance.double()
        errors, is_float = (got.double() - exact).abs(), wanted.is_floating_point()
        smooth = self.arithmetic.rtol * _rms(exact.nan_to_num(0, 0, 0).abs()) if is_float else 0
        unstable = distance > smooth
        excused = unstable & errors.isfinite()
        if not moved.reorders:
            excused &= errors <= _JUMPS * distance
        judge = self._judge_floats if is_float else _judge_integers
        rest = judge(torch.where(excused, wanted, got.to(wanted.dtype)), wanted, moved)
        if not rest.ok:
            return verdict
        place = "a tie" if moved.reorders else "a rounding edge"
        differing = f"{int((errors > smooth).sum()):,} of {wanted.numel():,} values differ"
        is_mostly_unstable = 2 * int(unstable.sum()) > unstable.numel()
        return dataclasses.replace(
            rest,
            detail=f"{differing}, each at {place}",
            vacuous=f"mostly at {place}" if is_mostly_unstable else "",
            rounding=None,
        )

    def _judge_floats(
        self, got: torch.Tensor, wanted: torch.Tensor, moved: Movement | None
    ) -> Verdict:
        # A mask filled with the format's lowest number means infinity, and may overflow to it.
        huge = torch.finfo(wanted.dtype).max / 2
        pair = (got.double(), wanted.double())
        got, wanted = (torch.where(each.abs() > huge, each * math.inf, each) for each in pair)
        finite = got.isfinite() & wanted.isfinite()
        special = int((~finite & (got != wanted) & ~(got.isnan() & wanted.isnan())).sum())
        detail = f"{special:,} NaN or infinite values do not match" if special else ""
        errors, values = (got - wanted)[finite].abs(), wanted[finite].abs()
        if not errors.numel():
            return Verdict(not special, None if special else 0.0, None, special, None, detail)
        signal, noise, worst = _rms(values), _rms(errors), float(errors.max())
        distance = None if moved is None else moved.distance.expand(finite.shape)[finite].double()
        within = self._allows(errors, values, distance)
        is_swamped = self.quantised and not self.given and noise > _SWAMPED * signal
        return Verdict(
            ok=within and not special,
            max_abs_error=worst,
            sqnr_db=20 * math.log10(signal / noise) if signal and noise else None,
            nan_mismatches=special,
            relative_error=min(worst / max(signal, _SMALLEST_SCALE), 1e300),
            detail=detail,
            vacuous="swamped by its quantisation steps" if within and is_swamped else "",
            rounding=None if self.quantised else self.arithmetic.rounding,
        )

    def _allows(
        self, errors: torch.Tensor, values: torch.Tensor, moved: torch.Tensor | None
    ) -> bool:
        if self.given:
            rtol, atol = self.given
            return bool((errors <= atol + rtol * values).all())
        arithmetic, scale = self.arithmetic, max(_rms(values), _SMALLEST_SCALE)
        own_share = arithmetic.rtol * values + arithmetic.smallest
        if self.quantised:
            total_allowed = scale * 10 ** (-_QUANTISED_SQNR_DB / 20)
            if moved is None:
                return _rms(errors) <= total_allowed
            # A few draws leave some elements unmoved, as behind a ReLU, that a step would move.
            typical = _rms(moved.nan_to_num(posinf=0))
            each_is_near = bool((errors <= own_share + _GAIN * moved.clamp(min=typical)).all())
            return each_is_near and _rms(errors) <= max(total_allowed, typical / _TOTAL_GAIN)
        cap = arithmetic.rtol * scale
        if moved is None:
            return bool((errors <= own_share + cap).all())
        # Where large terms cancel, rounding alone can be more than any share of the result.
        rounding = moved.nan_to_num(posinf=0) * (arithmetic.rounding / arithmetic.perturbation)
        return bool((errors <= own_share + (_GAIN * moved).clamp(max=cap).maximum(rounding)).all())


def why_vacuous(value: Any) -> str:
    """Why matching this value would prove nothing, such as `all zero`; or an empty string."""
    if not isinstance(value, torch.Tensor):
        return ""
    values = as_real(value)
    if not values.numel():
        return "empty"
    if values.nan_to_num(0, 0, 0).any():
        return ""
    return "all zero" if values.isfinite().all() else "all NaN, infinite or zero"


def _judge_integers(got: torch.Tensor, wanted: torch.Tensor, _: Movement | None) -> Verdict:
    wrong = int((got != wanted).sum())
    if not wrong:
        return Verdict(True, 0.0, relative_error=0.0)
    return Verdict(
        ok=False,
        max_abs_error=float((got.double() - wanted.double()).abs().nan_to_num().max()),
        relative_error=wrong / wanted.numel(),
        detail=f"{wrong:,} of {wanted.numel():,} values differ",
    )


def _rms(values: torch.Tensor) -> float:
    peak = float(values.max())
    return peak and peak * float((values / peak).square().mean().sqrt())
