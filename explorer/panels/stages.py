"""A run, or one stage of it, as a widget."""

from typing import ClassVar

from explorer.api.run import Run
from explorer.errors import WrongType
from explorer.notebook.widget import PageWidget
from explorer.views.run import run_page, stage_page


class Stepper(PageWidget):
    """The summary and every stage."""

    stage: ClassVar[str | None] = None

    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise WrongType(f"a panel takes a Run, not {type(run).__name__}")
        index = run._index
        super().__init__(stage_page(index, self.stage) if self.stage else run_page(index))
        self.share_selection(run._shared)


class Export(Stepper):
    """The ATen graph, the inputs and their bounds, the modules and the source."""

    stage = "export"


class Quantization(Stepper):
    """The accuracy that each layer lost, and the outputs against the float model's."""

    stage = "quantize"


class Decomposition(Stepper):
    """The edge ops that each ATen op became, and what decided that."""

    stage = "decompose"


class Tagging(Stepper):
    """The partitions, and why each other op is not delegated."""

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
    """The latency end to end, and by op, module and kernel."""

    stage = "benchmark"
