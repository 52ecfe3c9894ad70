"""Hooks on ExecuTorch's five entry points, which turn a caller's lowerings into records.

They are `to_edge_transform_and_lower`, `to_edge`, and `EdgeProgramManager`'s `transform`,
`to_backend` and `to_executorch`. A call of one is of three kinds:

- *The caller's own*, which starts or resumes an observation.
- *Nested*: `to_edge_transform_and_lower` calls `transform` and `to_backend`, which belong to the
  observation under way.
- *Upstream's side work*: partitioners and passes lower small graphs to trace their patterns. Those
  calls are let through unobserved.
"""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from explorer.capture import callers, decomposing, delegating, emit, exporting, targets
from explorer.capture.adapter import Adapters
from explorer.capture.artefacts import SeenCall
from explorer.capture.exported import origins_marked
from explorer.capture.hooks import ONE_AT_A_TIME, Hook, Hooks, UpstreamCall
from explorer.capture.lineages import Lineages
from explorer.capture.observation import Observation
from explorer.fx.programs import all_detached
from explorer.record.run import Gap

# A backend that traces a pattern calls `to_edge` itself, or through a helper or two.
_FRAMES_TO_BACKEND = 5


class Watcher(Hooks):
    """Observes every lowering inside its `with` block.

    Args:
        start: Gives the observation for each new lowering.
        adapters: Finds the backend of a partitioner or a backend class.

    Attributes:
        blind_spots: The entry points that could not be hooked.
    """

    # In the order that their hooks were installed.
    _installed: ClassVar[list["Watcher"]] = []

    def __init__(self, start: Callable[[], Observation], adapters: Adapters) -> None:
        super().__init__(stage="decompose")
        self.blind_spots: list[Gap] = []
        self._start, self._adapters = start, adapters
        self._lineages = Lineages()
        self._under_way: Observation | None = None
        self._in_side_work = False
        self._thread, self._is_open = threading.get_ident(), True

    def __enter__(self) -> "Watcher":
        self.wrap(targets.TO_EDGE_AND_LOWER, self._if_observing(self._to_edge))
        self.wrap(targets.TO_EDGE, self._if_observing(self._to_edge))
        self.wrap(targets.TRANSFORM, self._if_observing(self._transform))
        self.wrap(targets.TO_BACKEND, self._if_observing(self._to_backend))
        self.wrap(targets.TO_EXECUTORCH, self._if_observing(self._to_executorch))
        self._installed.append(self)
        return self

    def __exit__(self, *_: Any) -> None:
        """Threads may close theirs in any order, so hooks under another's wait for it to close."""
        with ONE_AT_A_TIME:
            self._is_open = False
            try:
                self._number_unfinished()
            finally:
                while self._installed and not self._installed[-1]._is_open:
                    Hooks.__exit__(self._installed.pop(), None, None, None)

    @classmethod
    def _observer(cls) -> "Watcher | None":
        """This thread's innermost watcher. A thread with none works for another's script."""
        watchers = [each for each in cls._installed if each._is_open]
        own = [each for each in watchers if each._thread == threading.get_ident()]
        return next(reversed(own or watchers), None)

    @property
    def observations(self) -> list[Observation]:
        return self._lineages.worth_reporting()

    @classmethod
    @contextlib.contextmanager
    def unobserved(cls) -> Iterator[None]:
        """For the explorer's own side lowerings, inside a user's `watch()` block."""
        with ONE_AT_A_TIME, Hooks() as hooks:
            for watcher in cls._installed:
                hooks.set(watcher, "_in_side_work", True)
            yield

    def note_gap(self, gap: Gap) -> None:
        if self.record is None:
            self.blind_spots.append(gap)
        else:
            super().note_gap(gap)

    def _if_observing(self, hook: Hook) -> Hook:
        def filtered(call: UpstreamCall, *arguments: Any) -> Any:
            with ONE_AT_A_TIME:
                if self._in_side_work or self is not self._observer():
                    return call()
                return hook(call, *arguments)

        return filtered

    def _as_side_work(self, call: UpstreamCall) -> Any:
        """Make the call, with any entry point that it calls let through."""
        self._in_side_work = True
        try:
            return call()
        finally:
            self._in_side_work = False

    @contextlib.contextmanager
    def _own_call(
        self, observation: Observation, stage: str, call: UpstreamCall
    ) -> Iterator[Hooks]:
        """Observe one of the caller's own calls."""
        name, arguments = call.function.__name__, call.arguments()
        del arguments[next(iter(arguments))]
        observation.keep(calls=(*observation.artefacts.calls, SeenCall(name, arguments)))
        self._under_way, self.record, self.stage = observation, observation.record, stage
        for gap in self.blind_spots:
            observation.record.note_gap(gap)
        hide = observation.driver.hides_output
        try:
            with (
                observation.stages.working(stage, name, hide_output=hide),
                Hooks(observation.record, stage) as hooks,
            ):
                observation.passes.install(hooks)
                program_module = importlib.import_module(targets.PROGRAM_MODULE)
                observation.passes.watch_functions(hooks, program_module)
                yield hooks
        finally:
            self._under_way = None

    def _to_edge(self, call: UpstreamCall, given: Any) -> Any:
        if self._under_way:
            return self._as_side_work(call)
        programs = given if isinstance(given, dict) else {"forward": given}
        observation = self._start()
        self._lineages.begin(observation, incidental=_traces_a_pattern(call))
        # A lowering of ours may start from the edge graph of an earlier one.
        stage = "tag" if observation.artefacts.edge else "decompose"
        with self._own_call(observation, stage, call) as hooks:
            if not observation.artefacts.programs:
                exporting.close(observation, all_detached(programs), "exported by the script")
                observation.driver.exported(observation)
            if not observation.artefacts.edge:
                observation.stages.begin("decompose", call.function.__name__)
                hooks.enter_context(origins_marked(programs))
                self._follow_edge_passes(hooks, observation, list(programs))
                decomposing.watch_requests(hooks, observation, self._adapters, call.arguments())
            with observation.stages.attempting():
                manager = call()
        self._lineages.reached(observation, manager)
        return manager

    def _follow_edge_passes(
        self, hooks: Hooks, observation: Observation, methods: list[str]
    ) -> None:
        waiting = iter(methods)

        def to_edge_dialect(call: UpstreamCall, config: Any, program: Any) -> Any:
            if not self._in_side_work:
                method = next(waiting, "")
                observation.passes.follow("decompose", method, None, program.graph_module)
            return call()

        hooks.wrap(targets.TO_EDGE_DIALECT, to_edge_dialect)

    def _transform(self, call: UpstreamCall, passes: Any) -> Any:
        manager = call.receiver
        if self._under_way or (observation := self._lineages.resume(manager)) is None:
            return self._as_side_work(call)
        stage = "emit" if observation.artefacts.edge else "decompose"
        with self._own_call(observation, stage, call):
            _follow_methods(observation, stage, manager)
            with observation.stages.attempting():
                result = self._as_side_work(call)
        self._lineages.reached(observation, result)
        return result

    def _to_backend(self, call: UpstreamCall, partitioner: Any) -> Any:
        if self._under_way:
            return self._delegate(self._under_way, call, partitioner)
        if (observation := self._lineages.resume(call.receiver)) is None:
            return self._as_side_work(call)
        with self._own_call(observation, "tag", call):
            result = self._delegate(observation, call, partitioner)
        self._lineages.reached(observation, result)
        return result

    def _delegate(self, observation: Observation, call: UpstreamCall, given: Any) -> Any:
        manager = call.receiver
        if not observation.artefacts.edge:
            decomposing.close(observation, manager, about_to_change=False)
            observation.driver.decomposed(observation)
        chosen = given if isinstance(given, dict) else dict.fromkeys(manager._edge_programs, given)
        with (
            delegating.round_observed(observation, self._adapters, chosen),
            observation.stages.attempting(),
        ):
            return self._as_side_work(call)

    def _to_executorch(self, call: UpstreamCall, config: Any) -> Any:
        manager = call.receiver
        if self._under_way or (observation := self._lineages.resume(manager)) is None:
            return self._as_side_work(call)
        with self._own_call(observation, "emit", call) as hooks:
            decomposing.close(observation, manager, about_to_change=True)
            delegating.close_without_partitioner(observation)
            observation.stages.begin("emit", "to_executorch")
            _follow_methods(observation, "emit", manager)
            recorder = emit.EmitRecorder(observation, hooks)
            with observation.stages.attempting():
                observation.keep(emitted=self._as_side_work(call))
            recorder.finish(config)
            observation.driver.emitted(observation)
        return observation.artefacts.emitted

    def _number_unfinished(self) -> None:
        """A lowering that stopped at the edge dialect still gets its ops."""
        for observation, manager in self._lineages.unfinished():
            decomposing.close(observation, manager, about_to_change=False)


def _follow_methods(observation: Observation, stage: str, manager: Any) -> None:
    for method, program in manager._edge_programs.items():
        observation.passes.follow(stage, method, None, program.graph_module)


def _traces_a_pattern(call: UpstreamCall) -> bool:
    """Whether a backend's module made this call, as some do when they are imported."""
    modules = map(callers.module_of, callers.upstream_frames(_FRAMES_TO_BACKEND))
    by_backend = any(module.startswith("executorch.backends.") for module in modules)
    return by_backend and call.function.__name__ == "to_edge"
