"""Takes one copy of the model, or one loaded program, through a sequence, a step at a time."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from explorer.fx import buffers
from explorer.fx.programs import cloned, cloned_as_linked
from explorer.measure.judge import Judge
from explorer.measure.tolerance import Verdict
from explorer.measure.written import WrittenProgram
from explorer.pipeline.calls.plans import PlannedCall
from explorer.pipeline.harness import Harness


@dataclass(frozen=True)
class Result:
    """What a step gave: its outputs, and its flat inputs as it left them."""

    outputs: list[Any]
    inputs: list[Any]


class InEager:
    """`models` are by method."""

    def __init__(
        self, harness: Harness, models: Mapping[str, Any], steps: Sequence[PlannedCall]
    ) -> None:
        self._harness, self._models, self._steps = harness, models, steps
        self._inputs = cloned_as_linked([step.inputs for step in steps])

    def inputs(self, number: int) -> list[Any]:
        """A step's flat inputs, as they are now."""
        flat = self._harness.eager.flat(self._steps[number].method, self._inputs[number])
        return list(cloned(flat))

    def state(self, method: str) -> dict[str, Any]:
        """The values that the method's buffers hold now, of those that any method writes to."""
        own = (each for each in self._harness.record.constants if each.method == method)
        names = (each.name for each in own if each.state is not None)
        model = self._models[method]
        return {name: cloned(operator.attrgetter(name)(model)) for name in names}

    def step(self, number: int) -> Result:
        method, (args, kwargs) = self._steps[number].method, self._inputs[number]
        outputs = cloned(pytree.tree_leaves(self._models[method](*args, **kwargs)))
        return Result(self._harness.as_emitted(method, list(outputs)), self.inputs(number))

    def up_to(self, last: int) -> Result:
        for number in range(last):
            self.step(number)
        return self.step(last)


def played(
    harness: Harness, program: WrittenProgram, steps: Sequence[PlannedCall]
) -> Iterator[Result]:
    """Raises `ChildFailed` in place of the step that does not run."""
    worker = harness.holding("program", program)
    program.begin(worker, [(s.method, harness.eager.flat(s.method, s.inputs)) for s in steps])
    for number, step in enumerate(steps):
        yield Result(*program.step(worker, number, step.method))


class StepJudge(Judge):
    """For one step, which starts from this `state`.

    The state holds the rounding of every method, so the least precise of them sets the tolerance.
    """

    def __init__(
        self, harness: Harness, method: str, inputs: list[Any], state: dict[str, Any]
    ) -> None:
        self.edge = buffers.starting_from(harness.edge.programs[method], state)
        super().__init__(harness.record, self.edge, inputs, harness.settings.tolerance)
        self.loosest, self._random_op = harness.whole_tolerance
        self._reads_state = bool(state)

    def cannot_compare(self, node: Any) -> str | None:
        if self._reads_state and self._random_op:
            return f"{self._random_op} puts random numbers in the state"
        return super().cannot_compare(node)

    def compare(self, node: Any, actual: Any, expected: Any) -> Verdict:
        verdict = self.loosest.judge(actual, expected)
        return verdict if verdict.ok else super().compare(node, actual, expected)
