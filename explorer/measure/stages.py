"""Runs `verify` and `benchmark` on an emitted lowering."""

import contextlib
from collections.abc import Callable, Mapping

from explorer.capture.lowering import Lowering
from explorer.measure.benchmark import benchmark
from explorer.measure.reference import Inputs, Reference
from explorer.measure.session import Session
from explorer.measure.settings import Settings
from explorer.measure.verify import verify


def measure(
    lowering: Lowering,
    reference: Reference,
    inputs: Mapping[str, list[Inputs]],
    settings: Settings,
    quiet_machine: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> None:
    """`quiet_machine` is held while timing."""
    if lowering.emitted is None or not lowering.wants("verify"):
        return
    with Session(lowering, reference, inputs, settings) as session:
        with lowering.attempting("verify", "starting the runtime", watch_passes=False):
            session.worker("program")
            if lowering.wants("benchmark") and not {"vulkan", "metal"} & set(
                lowering.record.backends
            ):
                session.worker("eager")
            verify(session)
        if not lowering.wants("benchmark") or lowering.record.stage("benchmark").reached:
            return
        if not session.ran:
            lowering.end("benchmark", "the program did not run", "skipped")
            return
        with quiet_machine(), lowering.attempting("benchmark", "timing", watch_passes=False):
            benchmark(session)
