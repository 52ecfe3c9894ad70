"""Records each pass that runs on a graph being followed.

A pass run by another pass counts as part of the outer one.
"""

import contextlib
import inspect
import time
from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from explorer.capture import pass_hooks, replacements
from explorer.capture.graph_diff import GraphTracker, tracker_serial
from explorer.capture.hooks import Hooks, observing
from explorer.capture.line_diff import LineTracker, ReadLines
from explorer.capture.pass_hooks import PassCall
from explorer.capture.stages import StageReporter
from explorer.record.passes import PassInfo, PassRun, PassStatus


class PassRecorder:
    """Keeps a history for each graph that it is told to follow."""

    def __init__(self, stages: StageReporter) -> None:
        self._stages, self.record = stages, stages.record
        self._trackers: dict[int, GraphTracker | LineTracker] = {}
        # The graph that is not FX and is now being compiled, with the serial of its tracker.
        self._converted: tuple[Any, int] | None = None
        self._busy = False

    def for_copy(self, stages: StageReporter) -> "PassRecorder":
        """A recorder that carries on the unfinished histories, in copies of their graphs."""
        duplicate = PassRecorder(stages)
        duplicate._trackers = {
            serial: tracker.copy()
            for serial, tracker in self._trackers.items()
            if isinstance(tracker, GraphTracker)
        }
        return duplicate

    def install(self, hooks: Hooks) -> None:
        """Hook every pass until `hooks` closes, and then put the histories in the record."""
        hooks.callback(self.flush)
        replacements.watch_replacements(hooks)
        pass_hooks.catch_passes(hooks, self.run)

    def follow(self, stage: str, method: str, partition: str | None, graph: GraphModule) -> None:
        """Start a pass history for the graph of a method or of a partition."""
        with observing(self.record, stage, "The pass history"):
            tracker = GraphTracker(stage, method, partition, graph)
            self._trackers[tracker.serial] = tracker

    def follow_converted(self, partition: str, language: str, graph: Any, read: ReadLines) -> None:
        """Continue a partition's history in the graph that its backend converted it to."""
        for serial, tracker in self._trackers.items():
            if tracker.partition == partition and isinstance(tracker, GraphTracker):
                self._trackers[serial] = LineTracker(tracker, language, graph, read)
                self._converted = graph, serial

    def tracker_of(self, graph: GraphModule) -> GraphTracker | None:
        """The tracker that follows this graph, if one does."""
        tracker = self._trackers.get(tracker_serial(graph))
        return tracker if isinstance(tracker, GraphTracker) else None

    def flush(self) -> None:
        """Move the histories into the record, and stop following their graphs."""
        histories = (tracker.history() for tracker in self._trackers.values())
        self.record.histories += tuple(h for h in histories if h.passes or h.partition)
        self._trackers.clear()
        self._converted = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the passes that run in the block out of the histories."""
        busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = busy

    def skipped(self, call: PassCall) -> None:
        """Note a pass that was left out."""
        if tracker := self._caught_up(call):
            tracker.add(PassRun(call.name, "skipped", 0.0, definition=self._describe(call)), None)

    def _caught_up(self, call: PassCall) -> GraphTracker | LineTracker | None:
        """The tracker of the pass's graph, if it is being followed."""
        if self._converted and call.given is self._converted[0] and not self._busy:
            return self._trackers[self._converted[1]]
        graph = None if self._busy else _graph_of(call.given)
        if graph is None or (tracker := self.tracker_of(graph)) is None:
            return None
        with observing(self.record, tracker.stage, f"The graph before {call.name}"):
            tracker.catch_up(graph)
        return tracker

    def run(self, call: PassCall) -> Any:
        """Run a pass, and record it if its graph is being followed."""
        if (tracker := self._caught_up(call)) is None:
            return call.apply()
        outer, name, definition = self._stages.position, call.name, self._describe(call)
        self._stages.move_to(outer.stage, name, tracker.partition or outer.partition)
        if not tracker.partition:
            self._stages.progress(self.record, f"pass {tracker.passes_run + 1}, {name}")
        started = time.perf_counter()

        def ended(status: PassStatus) -> PassRun:
            return PassRun(name, status, time.perf_counter() - started, definition=definition)

        try:
            with self.paused():
                result = call.apply()
        except BaseException as error:
            tracker.add(ended("failed" if isinstance(error, Exception) else "interrupted"), None)
            raise
        self._stages.position = outer
        with observing(self.record, tracker.stage, f"The changes made by {name}"):
            if isinstance(tracker, LineTracker):
                tracker.add(ended("ok"), call.given)
            else:
                tracker.add(ended("ok"), _graph_kept(result) or _graph_of(call.given))
        return result

    def _describe(self, call: PassCall) -> str:
        """Store the pass's docstring and location in `record.pass_info`. Returns their key."""
        defined = call.defined
        definition = f"{defined.__module__}.{defined.__qualname__}"
        if definition not in self.record.pass_info:
            doc = inspect.cleandoc(defined.__doc__ or "")
            self.record.pass_info[definition] = PassInfo(doc, _location(defined))
        return definition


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
