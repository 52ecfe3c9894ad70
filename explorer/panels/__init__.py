"""Each stage's panel as an ipywidget of its own.

Each class takes a run, as in `panels.Tagging(run)`. All panels of a run share one selection.
"""

from explorer.panels.stages import (
    Benchmark,
    Codegen,
    Decomposition,
    Emit,
    Export,
    Preprocess,
    Quantization,
    Stepper,
    Tagging,
    Verify,
)

__all__ = [
    "Benchmark",
    "Codegen",
    "Decomposition",
    "Emit",
    "Export",
    "Preprocess",
    "Quantization",
    "Stepper",
    "Tagging",
    "Verify",
]
