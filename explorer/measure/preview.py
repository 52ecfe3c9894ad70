"""Triton kernels for a GPU that is not there: the lowering again, in a child with a stand-in."""

import contextlib
import dataclasses
import io

import torch

from explorer.backends import cuda_stand_in, driver
from explorer.backends.cuda import NO_DEVICE
from explorer.backends.recipe import Recipe
from explorer.capture.lowering import Lowering
from explorer.measure.reference import saved
from explorer.measure.worker import Worker
from explorer.record.run import Record

# The child does a whole lowering, which no limit meant for one call of the model would fit.
_SECONDS = 3600.0
_LABEL = "preview for an {}: not compiled, not autotuned"


def preview(lowering: Lowering, recipe: Recipe) -> None:
    record = lowering.record
    if record.stage("codegen").detail != NO_DEVICE:
        return
    gpu = next((c.options["gpu"] for c in recipe.choices if "gpu" in c.options), "H100")
    until = "codegen" if lowering.wants("codegen") else "preprocess"
    with (
        lowering.attempting("codegen", "the preview", watch_passes=False),
        Worker(_SECONDS) as worker,
    ):
        lowering.begin("codegen", f"previewing Triton kernels for an {gpu}")
        programs = {name: saved(program) for name, program in lowering.programs.items()}
        theirs = worker.call(
            _in_child, programs, dataclasses.replace(recipe, rewrites=()), gpu, until
        )
        if [op.op for op in theirs.ops] != [op.op for op in record.ops]:
            raise RuntimeError(f"the preview lowered to another graph. {theirs.failure or ''}")
        _merge(record, theirs, gpu)
    lowering.progress(record, "")


def _in_child(saved_programs: dict[str, bytes], recipe: Recipe, gpu: str, until: str) -> Record:
    cuda_stand_in.install(gpu)
    programs = {name: torch.export.load(io.BytesIO(data)) for name, data in saved_programs.items()}
    lowering = Lowering(Record(), lambda *_: None, driven=True, until=until)
    with contextlib.suppress(Exception):  # It is in the record.
        driver.lower(lowering, programs, recipe)
    return lowering.record


def _merge(record: Record, theirs: Record, gpu: str) -> None:
    kept = (history for history in record.histories if not history.partition)
    record.histories = (*kept, *(history for history in theirs.histories if history.partition))
    record.codegen = theirs.codegen
    record.pass_info.update(theirs.pass_info)
    record.gaps = tuple(dict.fromkeys((*record.gaps, *theirs.gaps)))
    for stage in map(theirs.stage, ("preprocess", "codegen")):
        label = (
            f"; {_LABEL.format(gpu)}" if (stage.stage, stage.status) == ("codegen", "ok") else ""
        )
        record.set_stage(
            stage.stage, stage.status, stage.detail.removesuffix("; not built") + label
        )
    if failure := theirs.failure:
        record.fail(failure)
    for name in ("emit", "verify", "benchmark"):
        if record.stage(name).status == "unavailable":
            record.set_stage(name, "unavailable", f"{NO_DEVICE} A preview is not compiled.")
