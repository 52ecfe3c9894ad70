"""Runs a program of AOTI CPU delegates under libtorch's runner, following its emitted graph."""

import functools
import importlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate

DELEGATE_EVENT = "explorer::delegate"
OP_EVENT = "explorer::op "
CALL_EVENT = "explorer::call"
# A profiler event: its name, start and duration in milliseconds.
Span = tuple[str, float, float]


@dataclass(frozen=True)
class Value:
    """An input, a constant or an earlier step's result, by name."""

    name: str


@dataclass(frozen=True)
class Library:
    """The files of one delegate."""

    code: str
    weights: str


@dataclass(frozen=True)
class Function:
    """A function that runs outside the delegates, such as `ops.aten.mm.out` in `torch`."""

    module: str
    name: str


@dataclass(frozen=True)
class PlanStep:
    """One call in a method. `op_id` is set for an op that is not delegated."""

    result: str
    target: Library | Function
    args: Any
    kwargs: Any = field(default_factory=dict)
    op_id: int | None = None


@dataclass(frozen=True)
class Plan:
    """One method as a list of calls. `shared` names the buffer behind each shared constant."""

    inputs: tuple[str, ...]
    constants: dict[str, torch.Tensor]
    steps: tuple[PlanStep, ...]
    outputs: tuple[Any, ...]
    shared: dict[str, str]


class AotiRunner:
    """The `Runner` for a program of `aoti` delegates. It is used in a child process."""

    def __init__(self, plans: dict[str, Plan]) -> None:
        self._plans = plans

    def load(
        self, methods: Collection[str], *, traced: bool = False
    ) -> dict[str, Callable[[Any], Any]]:
        """Load the program afresh. With `traced`, each step is marked for the profiler."""
        shared: dict[str, torch.Tensor] = {}
        return {method: self._loaded(method, shared, traced=traced) for method in methods}

    def _loaded(
        self, method: str, shared: dict[str, torch.Tensor], *, traced: bool
    ) -> Callable[[Any], Any]:
        plan = self._plans[method]
        functions = [_traced(step) if traced else _function(step.target) for step in plan.steps]
        constants = {name: tensor.clone() for name, tensor in plan.constants.items()}
        for name, buffer in plan.shared.items():
            constants[name] = shared.setdefault(buffer, constants[name])

        def execute(inputs: Any) -> list[Any]:
            values = constants | dict(zip(plan.inputs, inputs, strict=True))

            def read(argument: Any) -> Any:
                return values[argument.name] if isinstance(argument, Value) else argument

            for step, function in zip(plan.steps, functions, strict=True):
                args, kwargs = map_aggregate((step.args, step.kwargs), read)
                values[step.result] = function(*args, **kwargs)
            return list(map(read, plan.outputs))

        return execute

    def trace(self, calls: Sequence[tuple[str, Any]]) -> list[Span]:
        """Make the calls under `torch.profiler`. Returns its events, in order of their start."""
        functions = self.load(dict(calls), traced=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for method, inputs in calls:
                with torch.profiler.record_function(CALL_EVENT):
                    functions[method](inputs)
        spans = (
            (e.name, e.time_range.start / 1000, e.time_range.elapsed_us() / 1000)
            for e in profile.events()
        )
        return sorted(
            (span for span in spans if not span[0].startswith("aten::")),
            key=lambda s: (s[1], -s[2]),
        )


def _function(target: Library | Function) -> Callable[..., Any]:
    if isinstance(target, Function):
        module: Any = importlib.import_module(target.module)
        found: Callable[..., Any] = functools.reduce(getattr, target.name.split("."), module)
        return found
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(target.code, 1)
    if target.weights:
        runner.update_constant_buffer_from_blob(target.weights)  # type: ignore[attr-defined]
    return lambda *inputs: runner.run(list(inputs))


def _traced(step: PlanStep) -> Callable[..., Any]:
    function = _function(step.target)
    if isinstance(step.target, Function) and step.op_id is None:
        return function
    event = DELEGATE_EVENT if step.op_id is None else f"{OP_EVENT}{step.op_id}"

    def marked(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(event):
            return function(*args, **kwargs)

    return marked
