"""A run, or one stage of it, as a widget."""

from typing import Any, ClassVar

from explorer.analysis.index import Index
from explorer.panels.widget import PageWidget
from explorer.views.run import run_page, stage_page


class Stepper(PageWidget):
    """The summary and every stage."""

    stage: ClassVar[str | None] = None

    def __init__(self, run: Any) -> None:
        if not isinstance(index := getattr(run, "_index", None), Index):
            raise TypeError(f"a panel takes a Run, not {type(run).__name__}")
        super().__init__(stage_page(index, self.stage) if self.stage else run_page(index))
        self.share_selection(run._shared)


class Export(Stepper):
    """The ATen graph, the inputs and their bounds, the modules and the source."""

    stage = "export"


class Quantization(Stepper):
    """What each layer lost, and the outputs against the float model's."""

    stage = "quantize"


class Decomposition(Stepper):
    """What each ATen op became, and on whose request."""

    stage = "decompose"


class Tagging(Stepper):
    """The partitions, and why each other op stays on the CPU."""

    stage = "tag"


class Preprocess(Stepper):
    """A diff for each of the backend's passes, and what it serialised."""

    stage = "preprocess"


class Codegen(Stepper):
    """AOTInductor's kernels, linked to the source."""

    stage = "codegen"


class Emit(Stepper):
    """The file's bytes and the memory plan."""

    stage = "emit"


class Verify(Stepper):
    """Each output against eager, and the first wrong op."""

    stage = "verify"


class Benchmark(Stepper):
    """Time end to end, and by op, module and kernel."""

    stage = "benchmark"
