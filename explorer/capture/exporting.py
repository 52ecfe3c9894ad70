"""Runs `torch.export` without harm to the model, and keeps the lines of its helper functions.

Export records only functions called `forward`, so an op in a helper would be placed at the line
that calls the helper, and one in another method nowhere. Watches
`TracerBase._filter_traceback_frames` and `create_node`.
"""

import copy
import itertools
import traceback
from collections.abc import Collection
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.capture import targets
from explorer.capture.export_lines import CauseLines
from explorer.capture.exported import record_export
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.observation import Observation
from explorer.capture.source import StackTrace, in_library
from explorer.fx.model_state import ModelState
from explorer.fx.programs import Programs, module_of
from explorer.record.graph import Frame
from explorer.util import units


def install(hooks: Hooks, methods: Collection[str] = ()) -> None:
    """Make tracing keep the frames of these methods, and of the helpers that a `forward` calls."""
    latest: list[tuple[Frame, str]] = []

    def filtering(call: UpstreamCall, stack: Any) -> Any:
        kept, own = call(), [frame for frame in stack if not in_library(frame.filename)]
        # The script that asked for the export may have a function of the same name.
        inside = [*itertools.takewhile(_is_not_export, reversed(stack))][::-1] if methods else ()
        entry = next((f for f in inside if f.name in methods and not in_library(f.filename)), None)
        if entry is not None and entry.name != "forward":
            kept = traceback.StackSummary.from_list([entry, *kept])
        for at, frame in reversed(list(enumerate(own))):
            if frame.name == "forward" or frame is entry:
                latest[:] = [
                    (Frame(f.filename, f.lineno, f.name), f.line or "") for f in own[at + 1 :]
                ]
                break
        return kept

    def create(call: UpstreamCall) -> Any:
        latest.clear()
        node = call()
        if latest and node.stack_trace:
            node.meta["stack_trace"] = trace = StackTrace(node.stack_trace)
            trace.helpers = tuple(latest)
        return node

    hooks.wrap(targets.FILTER_FRAMES, filtering)
    hooks.wrap(targets.CREATE_NODE, create)


def _is_not_export(frame: traceback.FrameSummary) -> bool:
    return frame.filename != torch.export.__file__


def export(
    observation: Observation, model: torch.nn.Module, method: str, example: Any, **settings: Any
) -> ExportedProgram:
    """Run `torch.export.export` on a method, in the `export` stage. `settings` are its keywords."""
    record, stages = observation.record, observation.stages
    step = "torch.export" if method == "forward" else f"torch.export of {method}"
    with stages.working("export", step), Hooks(record, "export") as hooks:
        stages.begin("export", step)
        lines = CauseLines(hooks)
        install(hooks, [method])
        state = ModelState(model)
        traced = model if state.is_tied_to_original else sharing_weights(model)
        try:
            with state.restored(), stages.attempting():
                return torch.export.export(module_of(traced, method), *example, **settings)
        except (Exception, SystemExit) as error:
            lines.place(record, error)
            raise


def close(observation: Observation, programs: Programs, origin: str = "") -> None:
    """Record these programs and end `export`. `origin` says where they came from, if elsewhere."""
    record = observation.record
    observation.keep(programs=programs)
    with observing(record, "export", "The ATen graph"):
        record_export(record, programs)
    calls = units.count(len(record.aten), "ATen call")
    observation.stages.end("export", f"{calls}, {origin}" if origin else calls)


def sharing_weights(model: torch.nn.Module) -> torch.nn.Module:
    """A deep copy of the model that shares its weights; or the model, if it cannot be copied.

    Tracing runs the model's Python, which may set attributes, but never writes to a weight.
    """
    weights = itertools.chain(model.parameters(), model.buffers())
    try:
        return copy.deepcopy(model, {id(tensor): tensor for tensor in weights})
    except Exception:
        return model
