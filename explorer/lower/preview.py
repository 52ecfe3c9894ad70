"""Previews the code for an absent GPU, by lowering again in a child with a stand-in device."""

import dataclasses
import io

import torch

from explorer.backends.runtime import StandIn
from explorer.capture.observation import Observation
from explorer.devices.host.worker import Worker
from explorer.fx.programs import to_pt2
from explorer.lower import observed
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record
from explorer.sources.workload import Workload

# The child does a whole lowering, which no limit meant for one call of the model would fit.
_SECONDS = 3600.0


def if_device_is_absent(observation: Observation, recipe: Recipe, until: str) -> None:
    """Fill in `preprocess` and `codegen` from a preview, if the lowering lacked its device."""
    record, stages = observation.record, observation.stages
    if not record.codegen or record.stage("preprocess").status != "unavailable":
        return
    offered = (choice.backend.stand_in(choice.options) for choice in recipe.choices)
    if (stand_in := next(filter(None, offered), None)) is None:
        return
    with stages.working("codegen", "the preview"), Worker(_SECONDS) as worker:
        stages.begin("codegen", stand_in.activity)
        programs = {name: to_pt2(each) for name, each in observation.artefacts.programs.items()}
        last_stage = "preprocess" if until == "preprocess" else "codegen"
        already_rewritten = dataclasses.replace(recipe, rewrites=(), quantizing=None)
        preview = worker.call(_in_child, programs, already_rewritten, stand_in, last_stage)
        if [op.op for op in preview.ops] != [op.op for op in record.ops]:
            raise RuntimeError(f"the preview lowered to another graph. {preview.failure or ''}")
        _merge(record, preview, stand_in)
    stages.progress(record, "")


def _in_child(saved: dict[str, bytes], recipe: Recipe, stand_in: StandIn, until: str) -> Record:
    stand_in.install()
    programs = {name: torch.export.load(io.BytesIO(data)) for name, data in saved.items()}
    return observed.side_lowering(Workload(programs), recipe, until).record


def _merge(record: Record, preview: Record, stand_in: StandIn) -> None:
    kept = (history for history in record.histories if not history.partition)
    record.histories = (*kept, *(history for history in preview.histories if history.partition))
    record.codegen = preview.codegen
    record.pass_info.update(preview.pass_info)
    record.gaps = tuple(dict.fromkeys((*record.gaps, *preview.gaps)))
    for stage in record.stages_that_are("unavailable"):
        record.set_stage(stage.stage, "unavailable", stand_in.limit)
    for name in ("preprocess", "codegen"):
        seconds = record.stage(name).seconds
        record.stages[name] = dataclasses.replace(preview.stage(name), seconds=seconds)
    if preview.failure:
        record.fail(preview.failure)
