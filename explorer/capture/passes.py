"""Records each pass that runs on a graph being followed.

Watches `__call__` of every `PassBase` and `ExportedProgramPassBase`, `MemoryPlanningPass.run`, and
plain functions handed to a pass manager or named `*_pass` in a pipeline's module. It assumes that
a pass takes its graph or program first. A pass run by another pass counts as part of the outer one.
"""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase

from explorer.capture import targets
from explorer.capture.graph_diff import GraphTracker, tracker_serial
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.stages import StageReporter
from explorer.capture.targets import Target
from explorer.record.passes import PassInfo, PassRun, PassStatus


class PassRecorder:
    """Keeps a history for each graph that it is told to follow."""

    def __init__(self, stages: StageReporter) -> None:
        self._stages, self.record = stages, stages.record
        self._trackers: dict[int, GraphTracker] = {}
        self._busy = False

    def install(self, hooks: Hooks) -> None:
        def method(call: UpstreamCall, graph: Any) -> Any:
            return self.run(call.receiver, graph, call)

        def managed(call: UpstreamCall, function: Any) -> Any:
            wrapped = call()
            if wrapped is None or isinstance(function, PassBase):
                return wrapped

            @functools.wraps(wrapped)
            def recorded(graph: Any) -> Any:
                return self.run(function, graph, lambda: wrapped(graph))

            return recorded

        hooks.callback(self.flush)
        for target in (targets.GRAPH_PASS, targets.PROGRAM_PASS):
            with observing(self.record, hooks.stage, f"What {target.name} does"):
                for kind in _defining_call(target.owner()):
                    hooks.wrap(target, method, on=kind)
        hooks.wrap(targets.MEMORY_PLANNING, method)
        hooks.wrap(targets.MANAGED_PASS, managed)

    def watch_functions(self, hooks: Hooks, module: ModuleType) -> None:
        def function(call: UpstreamCall) -> Any:
            return self.run(call.function, next(iter(call.args), None), call)

        for name, value in list(vars(module).items()):
            if name.endswith("_pass") and inspect.isfunction(value):
                hooks.wrap(Target(module.__name__, name), function)

    def follow(self, stage: str, method: str, partition: str | None, graph: GraphModule) -> None:
        with observing(self.record, stage, "The pass history"):
            tracker = GraphTracker(stage, method, partition, graph)
            self._trackers[tracker.serial] = tracker

    def flush(self) -> None:
        """Move what has been followed into the record."""
        histories = (tracker.history() for tracker in self._trackers.values())
        self.record.histories += tuple(h for h in histories if h.passes or h.partition)
        self._trackers.clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = busy

    def run(self, the_pass: Any, given: Any, apply: Callable[[], Any]) -> Any:
        """Call `apply`, which runs a pass on `given`. Record it if that graph is being followed."""
        graph = None if self._busy else _graph_of(given)
        serial = None if graph is None else tracker_serial(graph)
        if graph is None or serial not in self._trackers:
            return apply()
        tracker, outer = self._trackers[serial], self._stages.position
        name, definition = self._describe(the_pass)
        with observing(self.record, tracker.stage, f"The graph before {name}"):
            tracker.catch_up(graph)
        self._stages.move_to(outer.stage, name, tracker.partition or outer.partition)
        started = time.perf_counter()

        def ended(status: PassStatus) -> PassRun:
            return PassRun(name, status, time.perf_counter() - started, definition=definition)

        try:
            with self.paused():
                result = apply()
        except BaseException as error:
            tracker.add(ended("failed" if isinstance(error, Exception) else "interrupted"), None)
            raise
        self._stages.position = outer
        with observing(self.record, tracker.stage, f"The changes made by {name}"):
            tracker.add(ended("ok"), _graph_kept(result) or graph)
        return result

    def _describe(self, the_pass: Any) -> tuple[str, str]:
        the_pass = inspect.unwrap(the_pass)
        while isinstance(the_pass, functools.partial):
            the_pass = inspect.unwrap(the_pass.func)
        named = inspect.isfunction(the_pass) or inspect.ismethod(the_pass)
        defined = the_pass if named else type(the_pass)
        definition = f"{defined.__module__}.{defined.__qualname__}"
        if definition not in self.record.pass_info:
            doc = inspect.cleandoc(defined.__doc__ or "")
            self.record.pass_info[definition] = PassInfo(doc, _location(defined))
        return defined.__name__, definition


def _defining_call(base: type) -> set[type]:
    below = set().union(*map(_defining_call, type.__subclasses__(base)))
    return below | {base} if "__call__" in vars(base) else below


def _location(defined: Any) -> str:
    """Where the pass's code starts. `inspect` would parse the whole file to place a class."""
    members = vars(defined).values() if inspect.isclass(defined) else [defined]
    codes = [inspect.unwrap(each).__code__ for each in members if inspect.isfunction(each)]
    first = next((code for code in codes if code.co_name == "call"), next(iter(codes), None))
    if first is None:
        return str(defined.__module__)
    return f"{first.co_filename.rpartition('site-packages/')[2]}:{first.co_firstlineno}"


def _graph_of(value: Any) -> GraphModule | None:
    if isinstance(value, ExportedProgram):
        value = value.graph_module
    return value if isinstance(value, GraphModule) else None


def _graph_kept(result: Any) -> GraphModule | None:
    """The graph in a pass's result, in any of the shapes that passes return."""
    for name in ("exported_program", "graph_module"):
        if not isinstance(result, GraphModule) and hasattr(result, name):
            return _graph_of(getattr(result, name))
    return _graph_of(result[0] if isinstance(result, tuple) and result else result)
