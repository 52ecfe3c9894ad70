"""Each plot of a run, as a plotly `Figure`."""

from typing import TYPE_CHECKING, Any, Protocol

from explorer.analysis import memory as plans
from explorer.analysis.index import Index
from explorer.plots import lowering, measurements, style

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

__all__ = [
    "decompositions",
    "errors",
    "file_size",
    "latency",
    "memory",
    "passes",
    "roofline",
    "timeline",
    "timings",
]


class _HasIndex(Protocol):
    @property
    def _index(self) -> Index: ...


def _of(run: Any) -> Index:
    if not isinstance(index := getattr(run, "_index", None), Index):
        raise TypeError(f"a plot takes a Run, not {type(run).__name__}")
    return index


def decompositions(run: _HasIndex) -> "Figure":
    """The flow from ATen ops to their pieces to the backends."""
    return style.as_figure(lowering.flow(_of(run)), "No op was decomposed.")


def passes(run: _HasIndex, stage: str = "preprocess") -> "Figure":
    """Op count and time by pass, summed over the partitions."""
    if stage not in ("decompose", "preprocess", "emit"):
        raise ValueError(f"stage must be 'decompose', 'preprocess' or 'emit', not {stage!r}")
    return style.as_figure(lowering.passes(_of(run), stage), "No pass ran.")


def file_size(run: _HasIndex) -> "Figure":
    """The bytes of each section, down to the tensor."""
    return style.as_figure(lowering.file_size(_of(run)), "No program was emitted.")


def memory(run: _HasIndex, method: str | None = None) -> "Figure":
    """The largest arena: offset against lifetime."""
    index = _of(run)
    peaks = [
        peak for peak in plans.peaks(index.record.program) if method in (None, peak.arena.method)
    ]
    largest = max(peaks, key=lambda peak: peak.arena.bytes, default=None)
    return style.as_figure(
        lowering.arena(index, largest) if largest else None, "No memory was planned."
    )


def errors(run: _HasIndex) -> "Figure":
    """Error along the graph, from the search for the first wrong op."""
    return style.as_figure(measurements.errors(_of(run)), "No op was probed.")


def latency(run: _HasIndex) -> "Figure":
    """The distribution of each contender's samples."""
    return style.as_figure(measurements.latency(_of(run)), "Nothing was timed.")


def timings(run: _HasIndex, by: str = "op") -> "Figure":
    """Time by `op`, `module` or `backend`, with the unaccounted rest."""
    if by not in ("op", "module", "backend"):
        raise ValueError(f"by must be 'op', 'module' or 'backend', not {by!r}")
    return style.as_figure(measurements.time_by(_of(run), by), "No op was timed.")


def timeline(run: _HasIndex) -> "Figure":
    """One call, instruction by instruction."""
    return style.as_figure(measurements.timeline(_of(run)), "No op was timed.")


def roofline(run: _HasIndex) -> "Figure":
    """AOTI kernels against this machine's measured peaks."""
    return style.as_figure(measurements.roofline(_of(run)), "No AOTI kernel was timed.")
