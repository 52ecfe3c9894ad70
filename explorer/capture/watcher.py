"""Hooks on ExecuTorch's entry points, which turn a caller's lowerings into records.

They are `to_edge_transform_and_lower`, `to_edge`, `EdgeProgramManager`'s `transform`, `to_backend`
and `to_executorch`, and the three forms of `backend_api.to_backend`. A call is of three kinds:

- *The caller's own*, which starts or resumes an observation.
- *Nested*: `to_edge_transform_and_lower` calls `transform` and `to_backend`, which belong to the
  observation under way.
- *Upstream's side work*: partitioners and passes lower small graphs to trace their patterns. Those
  calls are let through unobserved.
"""

import contextlib
import dataclasses
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from explorer.capture import callers, decomposing, delegating, emit, exporting, pass_hooks, targets
from explorer.capture.adapter import Adapters
from explorer.capture.exported import mark_origins, origins_marked
from explorer.capture.hooks import ONE_AT_A_TIME, Hook, Hooks, UpstreamCall, observing
from explorer.capture.lineages import Lineages, State
from explorer.capture.observation import DELEGATE_WHOLE, WRAP_DELEGATE, Edge, Observation, SeenCall
from explorer.fx.programs import Programs, all_detached, only_delegate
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
        self.wrap(targets.DELEGATE_PROGRAM, self._if_observing(self._delegate_program))
        self.wrap(targets.DELEGATE_METHODS, self._if_observing(self._delegate_methods))
        self.wrap(targets.DELEGATE_WHOLE, self._if_observing(self._delegate_whole))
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
        """The watcher for this thread: its own innermost, or else the latest of another thread."""
        watchers = [each for each in cls._installed if each._is_open]
        own = [each for each in watchers if each._thread == threading.get_ident()]
        return next(reversed(own or watchers), None)

    @property
    def observations(self) -> list[Observation]:
        """The lowerings that the caller made, in order."""
        return self._lineages.worth_reporting()

    @classmethod
    @contextlib.contextmanager
    def unobserved(cls) -> Iterator[None]:
        """Hide the block's lowerings from every watcher, such as that of a user's `watch()`."""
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
        """Make the call, without observing any entry point that it calls in turn."""
        self._in_side_work = True
        try:
            return call()
        finally:
            self._in_side_work = False

    @contextlib.contextmanager
    def _own_call(self, observation: Observation, stage: str, seen: SeenCall) -> Iterator[Hooks]:
        """Observe one of the caller's own calls."""
        observation.keep(calls=(*observation.artefacts.calls, seen))
        self._under_way, self.record, self.stage = observation, observation.record, stage
        for gap in self.blind_spots:
            observation.record.note_gap(gap)
        hide = observation.driver.hides_output
        try:
            with (
                observation.stages.working(stage, seen.name, hide_output=hide),
                Hooks(observation.record, stage) as hooks,
            ):
                observation.passes.install(hooks)
                program_module = importlib.import_module(targets.PROGRAM_MODULE)
                pass_hooks.catch_functions(hooks, program_module, observation.passes.run)
                yield hooks
        finally:
            self._under_way = None

    def _to_edge(self, call: UpstreamCall, given: Any) -> Any:
        if self._under_way:
            return self._as_side_work(call)
        programs = given if isinstance(given, dict) else {"forward": given}
        if state := self._delegated_whole(programs):
            return self._wrap_delegate(state, call)
        observation = self._start()
        self._lineages.begin(observation, incidental=_traces_a_pattern(call))
        # A lowering of ours may start from the edge graph of an earlier one.
        stage = "tag" if observation.artefacts.edge else "decompose"
        with self._own_call(observation, stage, _seen(call)) as hooks:
            if not observation.artefacts.programs:
                exporting.close(observation, all_detached(programs), "exported by the script")
                observation.driver.exported(observation)
            if not observation.artefacts.edge:
                observation.stages.begin("decompose", call.function.__name__)
            if not observation.artefacts.resumes:
                hooks.enter_context(origins_marked(programs))
                self._follow_edge_passes(hooks, observation, list(programs))
                decomposing.watch_requests(hooks, observation, self._adapters, call.arguments())
            with observation.stages.attempting():
                manager = call()
        self._lineages.reached(observation, Edge.in_manager(manager))
        return manager

    def _delegated_whole(self, programs: Programs) -> State | None:
        """The lowering whose delegate these programs do nothing but call."""
        (method, program), *others = programs.items()
        lowered = None if others else only_delegate(program)
        state = lowered and self._lineages.state_with_blob(lowered.processed_bytes)
        return state if state and method in state.tokens else None

    def _wrap_delegate(self, state: State, call: UpstreamCall) -> Any:
        """Observe `to_edge` on an exported lowered module, which a script calls to emit it."""
        observation = self._lineages.resume(state)
        with (
            self._own_call(observation, "emit", SeenCall(WRAP_DELEGATE, {})),
            observation.stages.attempting(),
        ):
            manager = self._as_side_work(call)
        self._lineages.reached(observation, Edge.in_manager(manager))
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

    def _resume(self, edge: Edge, state: State | None) -> Observation:
        """The observation that a call continues. With no `state`, the programs start a new one."""
        if state:
            return self._lineages.resume(state)
        observation = self._start()
        self._lineages.begin(observation, incidental=True)
        observation.keep(calls=(SeenCall("to_edge", {"compile_config": edge.compile_config}),))
        exporting.close(observation, all_detached(edge.programs), "given as an edge graph")
        observation.driver.exported(observation)
        mark_origins(edge.programs)
        return observation

    def _resume_manager(self, manager: Any) -> tuple[Observation, Edge]:
        edge = Edge.in_manager(manager)
        return self._resume(edge, self._lineages.state_of(edge.programs, whole=True)), edge

    def _resume_programs(self, programs: Programs) -> tuple[Observation, Edge, State | None]:
        """Resume from programs taken out of their manager. The edge has its other methods too."""
        from executorch.exir import EdgeCompileConfig

        state = self._lineages.state_of(programs, whole=False)
        known = state and state.unnumbered
        edge = known or Edge({}, EdgeCompileConfig(_check_ir_validity=False), None)
        edge = dataclasses.replace(edge, programs={**edge.programs, **programs})
        return self._resume(edge, state), edge, state

    def _transform(self, call: UpstreamCall, passes: Any) -> Any:
        if self._under_way:
            return self._as_side_work(call)
        observation, edge = self._resume_manager(call.receiver)
        stage = "emit" if observation.artefacts.edge else "decompose"
        with self._own_call(observation, stage, _seen(call)):
            _follow_methods(observation, stage, edge)
            with observation.stages.attempting():
                result = self._as_side_work(call)
        self._lineages.reached(observation, Edge.in_manager(result))
        return result

    def _to_backend(self, call: UpstreamCall, partitioner: Any) -> Any:
        if self._under_way:
            return self._delegate(
                self._under_way, call, Edge.in_manager(call.receiver), partitioner
            )
        observation, edge = self._resume_manager(call.receiver)
        with self._own_call(observation, "tag", _seen(call)):
            result = self._delegate(observation, call, edge, partitioner)
        self._lineages.reached(observation, Edge.in_manager(result))
        return result

    def _delegate_program(self, call: UpstreamCall, program: Any, partitioner: Any) -> Any:
        method = self._lineages.method_of(program) or "forward"
        return self._delegate_directly(call, {method: program}, {method: partitioner})

    def _delegate_methods(self, call: UpstreamCall, spec: Any) -> Any:
        programs, partitioners = spec.method_to_edge_program, spec.method_to_partitioner
        return self._delegate_directly(call, programs, dict(partitioners))

    def _delegate_directly(self, call: UpstreamCall, programs: Programs, chosen: Any) -> Any:
        if self._under_way:
            return self._as_side_work(call)
        observation, edge, state = self._resume_programs(programs)
        with self._own_call(observation, "tag", SeenCall("to_backend", {"partitioner": chosen})):
            result = self._delegate(observation, call, edge, chosen)
        lowered = result if isinstance(result, dict) else dict.fromkeys(programs, result)
        self._lineages.reached(observation, dataclasses.replace(edge, programs=lowered), state)
        return result

    def _delegate(
        self, observation: Observation, call: UpstreamCall, edge: Edge, given: Any
    ) -> Any:
        is_first = not observation.artefacts.edge
        decomposing.close(observation, edge, self._adapters)
        if is_first:
            observation.driver.decomposed(observation)
        chosen = given if isinstance(given, dict) else dict.fromkeys(edge.programs, given)
        with (
            delegating.round_observed(observation, self._adapters, chosen),
            observation.stages.attempting(),
        ):
            return self._as_side_work(call)

    def _delegate_whole(self, call: UpstreamCall, backend_id: str, program: Any, specs: Any) -> Any:
        if self._under_way:
            return self._as_side_work(call)
        method, adapters = self._lineages.method_of(program) or "forward", self._adapters
        observation, edge, _ = self._resume_programs({method: program})
        arguments = {"method": method, "backend_id": backend_id, "compile_specs": specs}
        with self._own_call(observation, "tag", SeenCall(DELEGATE_WHOLE, arguments)):
            decomposing.close(observation, edge, adapters)
            with (
                delegating.whole_observed(
                    observation, adapters, method, program, backend_id, specs
                ),
                observation.stages.attempting(),
            ):
                lowered = self._as_side_work(call)
        self._lineages.delegated_whole(observation, method, lowered.processed_bytes)
        return lowered

    def _to_executorch(self, call: UpstreamCall, config: Any) -> Any:
        if self._under_way:
            return self._as_side_work(call)
        observation, edge = self._resume_manager(call.receiver)
        with self._own_call(observation, "emit", _seen(call)) as hooks:
            decomposing.close(observation, edge, self._adapters, about_to_change=True)
            delegating.close_without_partitioner(observation)
            observation.stages.begin("emit", "to_executorch")
            if observation.record.partitions:
                with observing(observation.record, "verify", "The graph around the delegates"):
                    observation.keep(delegated=all_detached(edge.programs, graph=True))
            _follow_methods(observation, "emit", edge)
            recorder = emit.EmitRecorder(observation, hooks)
            with observation.stages.attempting():
                observation.keep(emitted=self._as_side_work(call))
            recorder.finish(config)
            observation.driver.emitted(observation)
        return observation.artefacts.emitted

    def _number_unfinished(self) -> None:
        """Record the ops of each lowering that stopped at the edge dialect."""
        for observation, edge in self._lineages.unnumbered():
            decomposing.close(observation, edge, self._adapters)


def _seen(call: UpstreamCall) -> SeenCall:
    """The call without its first argument, which is the programs or the manager."""
    arguments = call.arguments()
    del arguments[next(iter(arguments))]
    return SeenCall(call.function.__name__, arguments)


def _follow_methods(observation: Observation, stage: str, edge: Edge) -> None:
    for method, program in edge.programs.items():
        observation.passes.follow(stage, method, None, program.graph_module)


def _traces_a_pattern(call: UpstreamCall) -> bool:
    """Whether a backend's module made this call, as some do when they are imported."""
    modules = map(callers.module_of, callers.upstream_frames(_FRAMES_TO_BACKEND))
    by_backend = any(module.startswith("executorch.backends.") for module in modules)
    return by_backend and call.function.__name__ == "to_edge"
