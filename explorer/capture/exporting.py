"""Runs `torch.export` without harm to the model, and places a failure at the model's line.

Watches `ShapeEnv._set_replacement`, because the error for a specialised axis is raised after
tracing, when the line that fixed its size is no longer on the stack.
"""

import copy
import dataclasses
import itertools
import linecache
import re
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.capture import failures, helper_frames, source, targets
from explorer.capture.exported import record_export
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.observation import Observation
from explorer.fx.model_state import ModelState
from explorer.fx.programs import Programs
from explorer.record import units
from explorer.record.graph import Frame
from explorer.record.run import Record

_SPECIALISED = re.compile(
    r"marked (\S+) as dynamic but your code specialized it to be a constant \((\d+)\)"
)


def export(
    observation: Observation, model: torch.nn.Module, args: Any, kwargs: Any, **settings: Any
) -> ExportedProgram:
    """`settings` are `torch.export.export`'s keywords."""
    record, stages = observation.record, observation.stages
    specialised: dict[str, Frame] = {}

    def specialise(call: UpstreamCall, symbol: Any, value: Any) -> Any:
        if value.is_Integer and (frame := _model_frame(traceback.walk_stack(None))):
            specialised.setdefault(str(value), frame)
        return call()

    with stages.working("export", "torch.export"), Hooks(record, "export") as hooks:
        stages.begin("export", "torch.export")
        hooks.wrap(targets.SPECIALISE_SYMBOL, specialise)
        helper_frames.install(hooks)
        state = ModelState(model)
        traced = model if state.is_tied_to_original else sharing_weights(model)
        try:
            with state.restored(), stages.attempting():
                return torch.export.export(traced, args, kwargs, **settings)
        except (Exception, SystemExit) as error:
            _place(record, error, specialised)
            raise


def close(observation: Observation, programs: Programs, origin: str = "") -> None:
    """End `export` with these programs. `origin` says where they came from, if not from here."""
    record = observation.record
    observation.keep(programs=programs)
    with observing(record, "export", "The ATen graph"):
        record_export(record, programs)
    calls = units.count(len(record.aten), "ATen call")
    observation.stages.end("export", f"{calls}, {origin}" if origin else calls)


def sharing_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Tracing runs the model's Python, which may set attributes, but never writes to a weight."""
    weights = itertools.chain(model.parameters(), model.buffers())
    try:
        return copy.deepcopy(model, {id(tensor): tensor for tensor in weights})
    except Exception:
        return model


def _model_frame(stack: Iterable[tuple[FrameType, int]]) -> Frame | None:
    """The innermost frame of the model's own code, in a stack that runs innermost first."""
    for frame, line in stack:
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if module == __name__ and frame.f_code.co_name == "export":
            break
        if not source.in_library(file):
            return Frame(file, line, frame.f_code.co_name)
    return None


def _place(record: Record, error: BaseException, specialised: dict[str, Frame]) -> None:
    if (failure := record.failure) is None:
        return
    stacks = (list(traceback.walk_tb(each.__traceback__))[::-1] for each in failures.causes(error))
    frame = next(filter(None, map(_model_frame, stacks)), None)
    if match := _SPECIALISED.search(failure.message):
        frame = specialised.get(match[2], frame)
        lead = f"`{match[1]}` was specialised to {match[2]}: the model needs that axis fixed."
        message = f"{lead}\n{failure.message}"
        failure = dataclasses.replace(failure, message=message, cause="specialised_axis")
    if frame:
        failure = dataclasses.replace(failure, file=frame.file, line=frame.line)
        source.keep_frames(record.sources, [(frame, linecache.getline(frame.file, frame.line))])
    record.revise_failure(failure)
