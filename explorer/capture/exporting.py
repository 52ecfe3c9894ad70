"""Runs `torch.export` without harm to the model."""

import copy
import itertools
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.capture import export_places, helper_frames
from explorer.capture.exported import record_export
from explorer.capture.hooks import Hooks, observing
from explorer.capture.observation import Observation
from explorer.fx.model_state import ModelState
from explorer.fx.programs import Programs
from explorer.record import units


def export(
    observation: Observation, model: torch.nn.Module, args: Any, kwargs: Any, **settings: Any
) -> ExportedProgram:
    """`settings` are `torch.export.export`'s keywords."""
    record, stages = observation.record, observation.stages
    with stages.working("export", "torch.export"), Hooks(record, "export") as hooks:
        stages.begin("export", "torch.export")
        guards = export_places.Guards(hooks)
        helper_frames.install(hooks)
        state = ModelState(model)
        traced = model if state.is_tied_to_original else sharing_weights(model)
        try:
            with state.restored(), stages.attempting():
                return torch.export.export(traced, args, kwargs, **settings)
        except (Exception, SystemExit) as error:
            export_places.place(record, error, guards)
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
