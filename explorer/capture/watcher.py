"""Hooks on ExecuTorch's five entry points, which turn a caller's lowerings into records.

Watches `to_edge_transform_and_lower`, `to_edge`, and `EdgeProgramManager`'s `transform`,
`to_backend` and `to_executorch`. Partitioners and passes call these too, to trace their patterns;
such inner calls are let through unobserved.
"""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from executorch.exir.program import _program

from explorer.capture import delegating, emit, exporting, marks
from explorer.capture.adapter import Adapters
from explorer.capture.exported import detached, origins_marked
from explorer.capture.hooks import Hooks
from explorer.capture.keeping import KeepRecorder
from explorer.capture.lowering import Lowering

# Hooks are process-wide, so observed lowerings take turns.
ONE_AT_A_TIME = threading.RLock()
_Original = Callable[..., Any]


class Watcher(Hooks):
    """`start` gives the `Lowering` for each new lowering."""

    _installed: ClassVar[list["Watcher"]] = []

    def __init__(self, start: Callable[[], Lowering], adapters: Adapters) -> None:
        super().__init__()
        self._lowerings: list[Lowering] = []
        self._start, self._adapters = start, adapters
        # Each manager with its lowering as it stood then, since a script may use one twice.
        self._managers: Any = weakref.WeakKeyDictionary()
        self._latest: dict[Lowering, Any] = {}
        # How many partitioners had run when a lowering was traced in passing, or forked from.
        self._left_at: dict[Lowering, int] = {}
        self._current: Lowering | None = None
        self._inner = False

    def __enter__(self) -> "Watcher":
        manager = _program.EdgeProgramManager
        entries = (
            (_program.to_edge_transform_and_lower, self._to_edge),
            (_program.to_edge, self._to_edge),
            (manager.transform, self._transform),
            (manager.to_backend, self._to_backend),
            (manager.to_executorch, self._to_executorch),
        )
        try:
            for function, hook in entries:
                self.wrap_decorated(function, self._guarded(hook))
        except BaseException:
            self.close()
            raise
        self._installed.append(self)
        self.callback(self._installed.remove, self)
        self.callback(self._close_edge_only)
        return self

    @property
    def lowerings(self) -> list[Lowering]:
        """In order, without a backend's traced patterns and `transform` results never used."""
        return [
            each
            for each in self._lowerings
            if len(each.rounds) > self._left_at.get(each, -1) or each.emitted or each.record.failure
        ]

    def adopt(self, manager: Any, lowering: Lowering) -> None:
        """Carry `lowering` on from this manager."""
        self._managers[manager] = (lowering, lowering.fork())
        self._latest[lowering] = manager

    @classmethod
    @contextlib.contextmanager
    def unobserved(cls) -> Iterator[None]:
        """For the explorer's own side lowerings, inside a user's `watch()` block."""
        with ONE_AT_A_TIME, Hooks() as hooks:
            for watcher in cls._installed:
                hooks.set(watcher, "_inner", True)
            yield

    def _guarded(self, hook: _Original) -> _Original:
        def guarded(original: _Original, *args: Any, **kwargs: Any) -> Any:
            with ONE_AT_A_TIME:
                if self._inner or self not in self._installed[-1:]:
                    return original(*args, **kwargs)
                return hook(original, inspect.signature(original).bind(*args, **kwargs))

        return guarded

    def _as_inner(self, original: _Original, call: inspect.BoundArguments) -> Any:
        self._inner = True
        try:
            return original(*call.args, **call.kwargs)
        finally:
            self._inner = False

    @contextlib.contextmanager
    def _observing(self, lowering: Lowering, stage: str, step: str) -> Iterator[Hooks]:
        if lowering not in self._lowerings:
            self._lowerings.append(lowering)
        self._current = lowering
        self._latest.pop(lowering, None)
        try:
            with lowering.attempting(stage, step) as hooks:
                lowering.passes.watch_functions(hooks, _program)
                yield hooks
        finally:
            self._current = None

    def _resume(self, manager: Any) -> Lowering | None:
        if self._current or manager not in self._managers:
            return None
        lowering, as_it_stood = self._managers[manager]
        if self._latest.get(lowering) is not manager:
            self._left_at[lowering] = len(as_it_stood.rounds)
            lowering = as_it_stood.fork()
        return lowering  # type: ignore[no-any-return]

    def _to_edge(self, original: _Original, call: inspect.BoundArguments) -> Any:
        if self._current:
            return self._as_inner(original, call)
        given = call.arguments["programs"]
        programs = given if isinstance(given, dict) else {"forward": given}
        lowering = self._start()
        modules = (frame.f_globals.get("__name__", "") for frame in marks.callers(8))
        by_backend = any(module.startswith("executorch.backends.") for module in modules)
        if by_backend and original.__name__ == "to_edge":
            self._left_at[lowering] = 0
        with self._observing(lowering, "decompose", original.__name__) as hooks:
            if not lowering.programs:
                kept = {name: detached(program) for name, program in programs.items()}
                exporting.accept(lowering, kept, "exported by the script")
            lowering.begin("decompose", original.__name__)
            hooks.enter_context(origins_marked(programs))
            self._watch_decomposition(hooks, lowering, call.arguments, list(programs))
            manager = original(*call.args, **call.kwargs)
        self.adopt(manager, lowering)
        return manager

    def _watch_decomposition(
        self, hooks: Hooks, lowering: Lowering, arguments: dict[str, Any], methods: list[str]
    ) -> None:
        given = arguments.get("partitioner") or []
        lists = list(given.values()) if isinstance(given, dict) else [given]
        lowering.rounds_planned = max(map(len, lists), default=0)
        waiting = iter(methods)

        def to_edge_dialect(
            original: _Original, config: Any, program: Any, *a: Any, **k: Any
        ) -> Any:
            if not self._inner:
                lowering.passes.follow("decompose", next(waiting, ""), None, program.graph_module)
            return original(config, program, *a, **k)

        def decompose(original: _Original, *args: Any, **kwargs: Any) -> Any:
            with Hooks(lowering.record, "decompose") as inner:
                for partitioners in lists:
                    for turn, partitioner in enumerate(partitioners):
                        if id(partitioner) not in watched:
                            watched.add(id(partitioner))
                            listener = delegating.listen(
                                lowering, self._adapters, partitioner, turn
                            )
                            keeping.watch(inner, listener, turn)
                manager = original(*args, **kwargs)
            lowering.requests = keeping.requests
            keeping.finish(preserved)
            return manager

        keeping, watched = KeepRecorder(lowering.record), set[int]()
        preserved = getattr(arguments.get("compile_config"), "preserve_ops", [])
        keeping.finish(preserved)
        hooks.wrap(_program, "_generate_edge_program", to_edge_dialect)
        if lowering.rounds_planned:
            hooks.wrap(_program, "_gen_edge_manager_for_partitioners", decompose)

    def _transform(self, original: _Original, call: inspect.BoundArguments) -> Any:
        manager = call.arguments["self"]
        lowering = self._current or self._resume(manager)
        if lowering is None:
            return self._as_inner(original, call)
        if not lowering.edge:
            lowering.transform_passes.append(call.arguments["passes"])
        if self._current:
            return self._as_inner(original, call)
        stage = "emit" if lowering.edge else "decompose"
        with self._observing(lowering, stage, "transform"):
            for method, program in manager._edge_programs.items():
                lowering.passes.follow(stage, method, None, program.graph_module)
            result = self._as_inner(original, call)
        self.adopt(result, lowering)
        return result

    def _to_backend(self, original: _Original, call: inspect.BoundArguments) -> Any:
        manager, given = call.arguments["self"], call.arguments["partitioner"]
        nested = self._current is not None
        lowering = self._current or self._resume(manager)
        if lowering is None:
            return self._as_inner(original, call)
        with contextlib.ExitStack() as stack:
            if not nested:
                stack.enter_context(self._observing(lowering, "tag", "to_backend"))
            lowering.number_ops(manager, about_to_change=False)
            lowering.stop_unless_wanted("tag")
            chosen = (
                given if isinstance(given, dict) else dict.fromkeys(manager._edge_programs, given)
            )
            with delegating.watched(lowering, self._adapters, chosen):
                result = self._as_inner(original, call)
        if not nested:
            self.adopt(result, lowering)
        return result

    def _to_executorch(self, original: _Original, call: inspect.BoundArguments) -> Any:
        manager = call.arguments["self"]
        if (lowering := self._resume(manager)) is None:
            return self._as_inner(original, call)
        with self._observing(lowering, "emit", "to_executorch") as hooks:
            lowering.number_ops(manager, about_to_change=True)
            delegating.close_without_partitioner(lowering)
            lowering.begin("emit", "to_executorch")
            lowering.backend_config = call.arguments.get("config")
            for method, program in manager._edge_programs.items():
                lowering.passes.follow("emit", method, None, program.graph_module)
            recorder = emit.EmitRecorder(lowering, hooks)
            lowering.emitted = self._as_inner(original, call)
            recorder.finish()
        return lowering.emitted

    def _close_edge_only(self) -> None:
        """A lowering that stopped at the edge dialect still gets its ops."""
        for lowering, manager in self._latest.items():
            lowering.number_ops(manager, about_to_change=False)
            if lowering.driven and lowering.wants("tag"):
                delegating.close_without_partitioner(lowering)
        self._latest.clear()
