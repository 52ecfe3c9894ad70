"""Runs a program of AOTI CPU delegates under libtorch's runner, following the `.pte`'s own plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

DELEGATE_EVENT = "explorer::delegate"
CALL_EVENT = "explorer::call"
# A profiler event: its name, start and duration in milliseconds.
Span = tuple[str, float, float]


@dataclass(frozen=True)
class PlanStep:
    """A delegate call; or with no `library`, a write-back of a mutated input."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    library: str = ""
    weights: str = ""


@dataclass(frozen=True)
class Plan:
    """One method. Its numbers are places in the program's list of values."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scalars: dict[int, Any]
    steps: tuple[PlanStep, ...]


class AotiRunner:
    """Runs and traces the methods of one program, in a child process."""

    def __init__(self, plans: dict[str, Plan]) -> None:
        self._plans = plans

    def load(self, method: str, *, traced: bool = False) -> Callable[[Any], Any]:
        plan = self._plans[method]
        functions = [_function(step, traced) for step in plan.steps]

        def execute(inputs: Any) -> list[Any]:
            values = plan.scalars | dict(zip(plan.inputs, inputs, strict=True))
            for step, function in zip(plan.steps, functions, strict=True):
                results = function([values[index] for index in step.inputs])
                values.update(zip(step.outputs, results, strict=True))
            return [values[index] for index in plan.outputs]

        return execute

    def trace(self, method: str, inputs: Any, calls: int) -> list[Span]:
        function = self.load(method, traced=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(calls):
                with torch.profiler.record_function(CALL_EVENT):
                    function(inputs)
        spans = (
            (e.name, e.time_range.start / 1000, e.time_range.elapsed_us() / 1000)
            for e in profile.events()
        )
        return sorted(
            (span for span in spans if not span[0].startswith("aten::")),
            key=lambda s: (s[1], -s[2]),
        )


def _function(step: PlanStep, traced: bool) -> Callable[[list[Any]], Any]:
    if not step.library:
        return lambda values: [values[0].copy_(values[1])]
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(step.library, 1)
    if step.weights:
        runner.update_constant_buffer_from_blob(step.weights)  # type: ignore[attr-defined]

    def marked(values: list[Any]) -> Any:
        with torch.profiler.record_function(DELEGATE_EVENT):
            return runner.run(values)

    return marked if traced else runner.run
