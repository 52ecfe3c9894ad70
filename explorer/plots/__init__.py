"""Each function takes a run, and returns a plotly `Figure` that suits a light or a dark theme."""

from typing import TYPE_CHECKING, Any, Protocol

from explorer.analysis import memory as plans
from explorer.analysis.index import Index
from explorer.analysis.quantization import placed_layers
from explorer.plots import style
from explorer.plots.figures.breakdown import MEASURES, breakdown_figure
from explorer.plots.figures.errors import errors_figure, layer_errors_figure, span_figure
from explorer.plots.figures.lowering import flow_figure, passes_figure
from explorer.plots.figures.profile import roofline_figure, timeline_figure
from explorer.plots.figures.program import arena_figure, file_size_figure
from explorer.plots.figures.times import (
    GROUPINGS,
    latency_figure,
    time_by_figure,
    token_times_figure,
)

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

__all__ = [
    "breakdown",
    "decompositions",
    "errors",
    "file_size",
    "latency",
    "memory",
    "passes",
    "quantization",
    "roofline",
    "timeline",
    "timings",
    "token_times",
]


class _HasIndex(Protocol):
    @property
    def _index(self) -> Index: ...


def _index_of(run: Any) -> Index:
    if not isinstance(index := getattr(run, "_index", None), Index):
        raise TypeError(f"a plot takes a Run, not {type(run).__name__}")
    return index


def decompositions(run: _HasIndex) -> "Figure":
    """A Sankey diagram from ATen ops to the edge ops that they became, and on to the backends."""
    return style.as_figure(flow_figure(_index_of(run)), "No op was decomposed.")


def passes(run: _HasIndex, stage: str = "preprocess") -> "Figure":
    """Each pass's time and the op count after it, summed over the partitions.

    `stage` is `decompose`, `preprocess` or `emit`.
    """
    if stage not in ("decompose", "preprocess", "emit"):
        raise ValueError(f"stage must be 'decompose', 'preprocess' or 'emit', not {stage!r}")
    return style.as_figure(passes_figure(_index_of(run), stage), "No pass ran.")


def file_size(run: _HasIndex) -> "Figure":
    """The bytes of each section of the program's files, down to the tensor."""
    return style.as_figure(file_size_figure(_index_of(run)), "No program was emitted.")


def memory(run: _HasIndex, method: str | None = None) -> "Figure":
    """The memory plan of the largest arena: each tensor's offset against its lifetime."""
    index = _index_of(run)
    peaks = [peak for peak in plans.peaks(index) if method in (None, peak.arena.method)]
    largest = max(peaks, key=lambda peak: peak.arena.bytes, default=None)
    return style.as_figure(
        arena_figure(index, largest) if largest else None, "No memory was planned."
    )


def errors(run: _HasIndex) -> "Figure":
    """Error along the graph, from the search for the first wrong op."""
    return style.as_figure(
        errors_figure(_index_of(run)), "No op was checked: the search for a wrong op did not run."
    )


def latency(run: _HasIndex) -> "Figure":
    """The distribution of latency of each contender, such as the program and eager."""
    return style.as_figure(latency_figure(_index_of(run)), "Nothing was timed.")


def token_times(run: _HasIndex) -> "Figure":
    """The time that a language model takes for a token, against its position in the cache."""
    return style.as_figure(token_times_figure(_index_of(run)), "No decode step was timed.")


def timings(run: _HasIndex, by: str = "op") -> "Figure":
    """Time by `op`, `module` or `backend`, with the time that no op accounts for."""
    if by not in GROUPINGS:
        raise ValueError(f"by must be 'op', 'module' or 'backend', not {by!r}")
    return style.as_figure(time_by_figure(_index_of(run), by), "No op was timed.")


def breakdown(run: _HasIndex, of: str = "time") -> "Figure":
    """A treemap of the `time`, `file`, planned `memory` or `cycles`, from module down to op."""
    if of not in MEASURES:
        raise ValueError(f"of must be 'time', 'file', 'memory' or 'cycles', not {of!r}")
    return style.as_figure(
        breakdown_figure(_index_of(run), MEASURES[of]), f"The run has no {of} to break down."
    )


def quantization(run: _HasIndex, layer: int | None = None) -> "Figure":
    """Each layer's signal-to-quantisation-noise ratio (SQNR); higher is better.

    With `layer`, a row number of `run.quantization`, it is a histogram of that layer's input
    against the quantised range.
    """
    if layer is None:
        why = "No layer was compared with its float form."
        return style.as_figure(layer_errors_figure(_index_of(run)), why)
    layers = placed_layers(_index_of(run))
    if not 0 <= layer < len(layers):
        raise ValueError(f"there is no layer {layer}: this run has {len(layers)}")
    spans = layers[layer].layer.spans
    return style.as_figure(
        span_figure(spans[0]) if spans else None, "This layer's input is not quantised."
    )


def timeline(run: _HasIndex) -> "Figure":
    """A timeline of one profiled call, instruction by instruction."""
    return style.as_figure(timeline_figure(_index_of(run)), "No op was timed.")


def roofline(run: _HasIndex) -> "Figure":
    """A roofline plot of AOTI kernels against this machine's measured peaks."""
    return style.as_figure(roofline_figure(_index_of(run)), "No AOTI kernel was timed.")
