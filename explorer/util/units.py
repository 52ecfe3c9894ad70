"""Numbers and names as a person reads them."""

import functools
import math
from collections.abc import Sequence


def size(count: float) -> str:
    """A number of bytes in decimal units, such as `26.4 kB`."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def duration(ms: float) -> str:
    """A time in milliseconds, written in seconds, milliseconds or microseconds."""
    if ms == 0:
        return "<1 µs"  # Profilers count in microseconds, or finer.
    if abs(ms) >= 999.5:
        return f"{ms / 1000:.1f} s"
    return f"{ms:.3g} ms" if abs(ms) >= 0.1 else f"{ms * 1000:.3g} µs"


def number(value: float) -> str:
    """A number to three digits, as `0.0188`, `1,880` or `1.88e-7`, like `frontend/format.ts`."""
    rounded = float(f"{value:.3g}")
    if 1000 <= abs(rounded) < 1e9:
        return f"{rounded:,.0f}"
    if 0 < abs(rounded) < 1e-3 or 1e9 <= abs(rounded) < math.inf:
        digits, _, exponent = f"{rounded:.2e}".partition("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{rounded:g}"


def decibels(value: float) -> str:
    """A level to one decimal, such as `32.6 dB`."""
    return f"{round(value, 1) + 0:g} dB"


def percent(share: float) -> str:
    """A share as a whole percentage. A tiny share is `<1%`, and not `0%`."""
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def count(number: int, noun: str, plural: str = "") -> str:
    """A number with its noun, such as `1 op` or `1,200 ops`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


@functools.lru_cache(maxsize=4096)
def tensor(dtype: str | None, shape: Sequence[int | str] | None) -> str:
    """A tensor's type, such as `float32[1, 8]`."""
    if shape is None:
        return dtype or ""
    return f"{dtype}[{', '.join(map(str, shape))}]"


@functools.lru_cache(maxsize=4096)
def short_op(op: str) -> str:
    """An op's name without its namespace and overload: `mm` for `aten.mm.default`."""
    parts = op.split(".")
    return parts[1] if len(parts) == 3 else parts[-1]


def listing(names: list[str], limit: int = 4) -> str:
    """Names as a phrase: `a, b and c`, or `a, b, c, d and 3 more` beyond `limit`."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
