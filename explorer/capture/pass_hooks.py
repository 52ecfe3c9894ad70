"""Intercepts each pass that is about to run, whether it is a pass object or a function.

Watches `__call__` of every `PassBase` and `ExportedProgramPassBase`, `MemoryPlanningPass.run`, and
plain functions handed to a pass manager or named `*_pass` in a pipeline's module. It assumes that
a pass takes its graph or program first.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch.fx.passes.infra.pass_base import PassBase, PassResult

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall, gap_from
from explorer.capture.targets import Target


@dataclass(frozen=True)
class PassCall:
    """A pass that is about to run.

    Attributes:
        given: The graph or program that the pass was given.
        apply: Runs the pass.
        unchanged: What the pass would return if it did nothing.
    """

    the_pass: Any
    given: Any
    apply: Callable[[], Any]
    unchanged: Any = None

    @property
    def defined(self) -> Any:
        """The function or class that does the work."""
        # Arm wraps each of its passes in an adapter.
        inner = inspect.unwrap(getattr(self.the_pass, "graph_pass", self.the_pass))
        while isinstance(inner, functools.partial):
            inner = inspect.unwrap(inner.func)
        return inner if inspect.isfunction(inner) or inspect.ismethod(inner) else type(inner)

    @property
    def name(self) -> str:
        """The name of the pass's class or function."""
        return str(self.defined.__name__)


# Called in place of a pass, and returns what the pass would.
OnPass = Callable[[PassCall], Any]


def catch_passes(hooks: Hooks, on_pass: OnPass) -> None:
    """Route every pass object, and every function given to a pass manager, through `on_pass`."""
    from executorch.exir.pass_base import ExportedProgramPassResult

    def on_graph(call: UpstreamCall, graph: Any) -> Any:
        return on_pass(PassCall(call.receiver, graph, call, PassResult(graph, False)))

    def on_program(call: UpstreamCall, program: Any) -> Any:
        unchanged = ExportedProgramPassResult(program, False)
        return on_pass(PassCall(call.receiver, program, call, unchanged))

    def managed(call: UpstreamCall, function: Any) -> Any:
        wrapped = call()
        if wrapped is None or isinstance(function, PassBase):
            return wrapped

        @functools.wraps(wrapped)
        def caught(graph: Any) -> Any:
            apply = functools.partial(wrapped, graph)
            return on_pass(PassCall(function, graph, apply, PassResult(graph, False)))

        return caught

    for target, hook in ((targets.GRAPH_PASS, on_graph), (targets.PROGRAM_PASS, on_program)):
        try:
            kinds = _defining_call(target.owner())
        except (ImportError, AttributeError) as error:
            hooks.note_gap(gap_from(hooks.stage, f"What {target.name} does", error))
            continue
        for kind in kinds:
            hooks.wrap(target, hook, on=kind)
    hooks.wrap(targets.MEMORY_PLANNING, on_graph)
    hooks.wrap(targets.MANAGED_PASS, managed)


def catch_functions(hooks: Hooks, module: ModuleType, on_pass: OnPass) -> None:
    """Route a module's functions that are named `*_pass` through `on_pass`."""

    def function(call: UpstreamCall) -> Any:
        given = next(iter(call.args), None)
        return on_pass(PassCall(call.function, given, call, given))

    for name, value in list(vars(module).items()):
        if name.endswith("_pass") and inspect.isfunction(value):
            hooks.wrap(Target(module.__name__, name), function)


def _defining_call(base: type) -> set[type]:
    """The classes at or below `base` that define their own `__call__`."""
    below = set().union(*map(_defining_call, type.__subclasses__(base)))
    return below | {base} if "__call__" in vars(base) else below
