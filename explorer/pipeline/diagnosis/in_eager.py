"""What one call of the model in eager says about an export that failed."""

import inspect
import sys
from types import FrameType
from typing import Any

from explorer.capture import export_places, source
from explorer.measure.reference import EagerModel
from explorer.pipeline.workload import Workload
from explorer.record.graph import Frame, Suggestion
from explorer.record.run import Failure, Record

_MEND_IT = Suggestion("Make the model run on the example first: check its shapes and dtypes.")


def error_on_example(workload: Workload) -> str | None:
    model = EagerModel(workload.module, {})
    try:
        model.outputs("forward", workload.examples["forward"])
    except (Exception, SystemExit) as error:
        # A model that cannot be copied was not called.
        if model.reference.kind == "model":
            return f"{type(error).__name__}: {error}".partition("\n")[0]
    return None


def own_error(failure: Failure, workload: Workload) -> Failure | None:
    """The failure as the model's own, if the model does not run on its example."""
    if (said := error_on_example(workload)) is None:
        return None
    return failure.restated(
        f"The model fails on the example in eager mode too: {said}", "fails_in_eager", _MEND_IT
    )


def at_the_models_edge(record: Record, failure: Failure, workload: Workload) -> Failure:
    """An output that cannot be flattened, at its `return`; such an input, at `forward`."""
    assert workload.module is not None
    if " in output" in failure.as_raised:
        return export_places.at_frame(record, failure, _returning_line(workload))
    code = getattr(inspect.unwrap(workload.module.forward), "__code__", None)
    if code is None or source.in_library(code.co_filename):
        return failure
    frame = Frame(code.co_filename, code.co_firstlineno, code.co_name)
    return export_places.at_frame(record, failure, frame)


def _returning_line(workload: Workload) -> Frame | None:
    """The first line to return the very object that the model's callers only pass on."""
    if sys.getprofile() is not None:  # A profiler owns the slot, and cannot be put back.
        return None
    latest: list[tuple[Any, Frame]] = []

    def returned(frame: FrameType, event: str, value: Any) -> None:
        file = frame.f_code.co_filename
        is_models = not source.in_library(file) and not file.startswith(source.PACKAGE_FOLDER)
        if event == "return" and is_models and not (latest and latest[0][0] is value):
            latest[:] = [(value, Frame(file, frame.f_lineno, frame.f_code.co_name))]

    sys.setprofile(returned)
    try:
        EagerModel(workload.module, {}).outputs("forward", workload.examples["forward"])
    finally:
        sys.setprofile(None)
    return latest[0][1] if latest else None
