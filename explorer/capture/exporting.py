"""Runs `torch.export` without harm to the model, and finds the line behind its error.

Export records only functions called `forward`, so an op in a helper would be placed at the line
that calls the helper, and one in another method nowhere. Watches
`TracerBase._filter_traceback_frames` and `create_node`.

An error about a dynamic axis is raised after tracing, when its line is no longer on the stack. So
this watches `ShapeEnv._set_replacement` and `_log_guard`, and notes where each was called from.
"""

import copy
import dataclasses
import itertools
import linecache
import re
import traceback
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.capture import failures, source, targets
from explorer.capture.exported import record_export
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.observation import Observation
from explorer.capture.source import StackTrace, in_library
from explorer.fx.model_state import ModelState
from explorer.fx.programs import Programs, module_of
from explorer.fx.sizes import GUARD_FRAMES
from explorer.record.graph import Frame
from explorer.record.run import Failure, Record
from explorer.util import units

SPECIALISED = re.compile(
    r"marked (\S+) as dynamic but your code specialized it to be a constant \((\d+)\)"
)
_BROKEN_RULE = re.compile(r"(?:satisfy the generated guard|must always be|must have a static).*")
_NUMBER = re.compile(r"(?<![\w\[])\d+")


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


class _GuardLines:
    """The lines of the model that put guards on dynamic sizes while it was traced."""

    def __init__(self, hooks: Hooks) -> None:
        self._specialised: dict[str, Frame] = {}
        self._guards: list[tuple[Any, Frame]] = []
        hooks.wrap(targets.SPECIALISE_SYMBOL, self._specialise)
        hooks.wrap(targets.ADD_GUARD, self._guard)

    def _specialise(self, call: UpstreamCall, symbol: Any, value: Any) -> Any:
        if value.is_Integer and (frame := _current_model_frame()):
            self._specialised.setdefault(str(value), frame)
        return call()

    def _guard(self, call: UpstreamCall, prefix: str, guard: Any) -> Any:
        if frame := _current_model_frame():
            self._guards.append((guard, frame))
            GUARD_FRAMES.setdefault(call.receiver, {}).setdefault(guard, frame)
        return call()

    def behind(self, message: str) -> Frame | None:
        """The line that caused the constraint violation in this error message, if it is known."""
        if match := SPECIALISED.search(message):
            return self._specialised.get(match[2])
        if not (rule := _BROKEN_RULE.search(message)):
            return None
        numbers = set(_NUMBER.findall(rule[0]))

        def fits(guard: Any) -> bool:
            if "guard" not in rule[0]:
                return bool(guard.is_Equality) and len(guard.free_symbols) > 1
            # Upstream prints `s < 9` as `s <= 8`.
            own = [int(each) for each in _NUMBER.findall(str(guard))]
            near = [{str(each + step) for step in (-1, 0, 1)} for each in own if each > 1]
            return bool(near) and all(numbers & each for each in near)

        fitting = [frame for guard, frame in self._guards if fits(guard)]
        frames = list(dict.fromkeys(frame for _, frame in self._guards))
        return next(iter(fitting or (frames if len(frames) == 1 else ())), None)


def _place_failure(record: Record, error: BaseException, guards: _GuardLines) -> None:
    """Give the record's export failure the line of the model that caused it."""
    if (failure := record.failure) is None:
        return
    chain = failures.causes(error)
    stacks = (list(traceback.walk_tb(each.__traceback__))[::-1] for each in chain)
    frame = (
        guards.behind(failure.message)
        or next(filter(None, map(_traced_frame, chain)), None)
        or next(filter(None, map(_model_frame, stacks)), None)
    )
    record.revise_failure(at_frame(record, failure, frame))


def at_frame(record: Record, failure: Failure, frame: Frame | None) -> Failure:
    """`failure`, placed at a source line. The source text is added to the record."""
    if frame is None:
        return failure
    source.keep_frames(record.sources, [(frame, linecache.getline(frame.file, frame.line))])
    return dataclasses.replace(failure, file=frame.file, line=frame.line)


def _current_model_frame() -> Frame | None:
    from torch._guards import TracingContext

    return _innermost(TracingContext.extract_stack()) or _model_frame(traceback.walk_stack(None))


def _traced_frame(error: BaseException) -> Frame | None:
    """The model's line in an error from Dynamo, which reads the code and does not run it."""
    return _innermost(getattr(error, "real_stack", None) or ())


def _innermost(stack: Iterable[traceback.FrameSummary]) -> Frame | None:
    own = [each for each in stack if not source.in_library(each.filename)]
    return Frame(own[-1].filename, own[-1].lineno or 0, own[-1].name) if own else None


def _model_frame(stack: Iterable[tuple[FrameType, int]]) -> Frame | None:
    """The innermost frame of the model's own code, in a stack that runs innermost first."""
    for frame, line in stack:
        file = frame.f_code.co_filename
        # Beyond this is the script that asked for the export.
        if frame.f_globals.get("__name__") == "torch.export":
            break
        if not source.in_library(file):
            return Frame(file, line, frame.f_code.co_name)
    return None


def export(
    observation: Observation, model: torch.nn.Module, method: str, example: Any, **settings: Any
) -> ExportedProgram:
    """Run `torch.export.export` on a method, in the `export` stage. `settings` are its keywords."""
    record, stages = observation.record, observation.stages
    step = "torch.export" if method == "forward" else f"torch.export of {method}"
    with stages.working("export", step), Hooks(record, "export") as hooks:
        stages.begin("export", step)
        guards = _GuardLines(hooks)
        install(hooks, [method])
        state = ModelState(model)
        traced = model if state.is_tied_to_original else sharing_weights(model)
        try:
            with state.restored(), stages.attempting():
                return torch.export.export(module_of(traced, method), *example, **settings)
        except (Exception, SystemExit) as error:
            _place_failure(record, error, guards)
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
