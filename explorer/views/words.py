"""The words that the page uses for ops, source lines, backends and results."""

import functools
from collections import Counter
from collections.abc import Iterable

from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.analysis.quantization import what_kl_passes
from explorer.plots.style import place_label
from explorer.record.graph import Site, short_path
from explorer.record.run import Record
from explorer.util import units
from explorer.views.schema import Ops


@functools.lru_cache(maxsize=4096)
def op_label(op: str) -> str:
    """An op's name without `aten.` and `.default`."""
    return op.removeprefix("aten.").removesuffix(".default")


def op_tally(index: Index, op_ids: Iterable[int]) -> str:
    """These ops' names with their counts."""
    return tally(index.record.ops[op_id].op for op_id in op_ids)


def count_by_place(index: Index, op_ids: Iterable[int]) -> dict[str, int]:
    """How many of these ops run on each backend, or are not delegated. Empty before tagging."""
    return _counted(tuple(map(index.place, op_ids)))


@functools.lru_cache(maxsize=64)
def _counted(places: tuple[str | None, ...]) -> dict[str, int]:
    return Counter(place_label(place) for place in places if place)


def places_text(counts: dict[str, int]) -> str:
    """The only place in these counts; or if there are several, each with its count."""
    if len(counts) == 1:
        return next(iter(counts))
    return ", ".join(f"{name} ×{count}" for name, count in counts.items())


def kl_legend(max_kl: float | None) -> str:
    """The sentence that spells out KL, and says what passes."""
    return (
        "KL is the divergence of the next token's probabilities from the float model's, in nats a "
        f"token: {what_kl_passes(max_kl)}."
    )


def sqnr_legend(min_sqnr_db: float | None = None) -> str:
    """The sentence that spells out SQNR, with the level that passes if there is one."""
    required = "" if min_sqnr_db is None else f", and {units.decibels(min_sqnr_db)} is required"
    return f"SQNR is the signal-to-quantisation-noise ratio: higher is better{required}."


@functools.lru_cache(maxsize=4096)
def file_and_line(file: str | None, line: int | None) -> str | None:
    """`model.py:42`, or None with no file."""
    return f"{short_path(file)}:{line}" if file else None


def location(site: Site) -> str:
    """A site's line, or its module where it has none."""
    if line := file_and_line(site.file, site.line):
        return line
    if site.instruction is not None:
        return site.describe()
    return f"module {site.module}" if site.module else "top module"


def first_location(index: Index, op_ids: Ops) -> str | None:
    """The `location` of the first of these ops, or None if there are none."""
    return location(index.first_site(op_ids)) if op_ids else None


def module_name(path: str) -> str:
    """A module's path, or a label for the top module, whose path is empty."""
    return path or "(top module)"


def recipe_name(record: Record) -> str:
    """The backends and the fixes, such as `xnnpack, with fold_constants`."""
    fixes = (f"with {fix}" for fix in record.fixes)
    skipped = (f"without {name}" for name in record.skipped_passes)
    scheme = [record.quantization.scheme] if record.quantization else []
    return ", ".join(filter(None, (record.contender, *scheme, *fixes, *skipped)))


def has_several_methods(index: Index) -> bool:
    """Whether the model has several methods, so that tables need a column for the method."""
    calls = index.record.aten or index.record.ops
    return bool(calls) and calls[0].method != calls[-1].method


def yes_no(value: bool | None) -> str | None:
    """A boolean as a table's cell."""
    if value is None:
        return None
    return "yes" if value else "no"


def match_or_wrong(ok: bool | None) -> str | None:
    """The result of a comparison with eager, as a table's cell."""
    if ok is None:
        return None
    return "matches" if ok else "wrong"
