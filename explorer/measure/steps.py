"""Takes the eager model through a sequence a step at a time, and judges each step."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from explorer.devices.device import Result
from explorer.fx import buffers
from explorer.fx.interpreting import CallNode, node_values
from explorer.fx.nodes import as_real
from explorer.fx.programs import Programs, cloned, cloned_as_linked, mutated_inputs, user_inputs
from explorer.measure.harness import Harness
from explorer.measure.judge import Judge
from explorer.measure.sensitivity import Sensitivity
from explorer.measure.tolerance import Tolerance, Verdict
from explorer.record.run import Record
from explorer.sources.calls import PlannedCall
from explorer.sources.eager import Method


class EagerSteps:
    """Runs a sequence's steps on eager models, one at a time. `models` are by method."""

    def __init__(
        self, harness: Harness, models: Mapping[str, Method], steps: Sequence[PlannedCall]
    ) -> None:
        self._harness, self._models, self._steps = harness, models, steps
        self._inputs = cloned_as_linked([step.inputs for step in steps])

    def inputs(self, number: int) -> list[Any]:
        """A step's flat inputs, as they are now."""
        flat = self._harness.eager.flat(self._steps[number].method, self._inputs[number])
        return list(cloned(flat))

    def state(self, method: str) -> dict[str, Any]:
        """The present values of the method's buffers that any method writes to."""
        own = (each for each in self._harness.record.constants if each.method == method)
        names = (each.name for each in own if each.state is not None)
        model = self._models[method].module
        return {name: cloned(operator.attrgetter(name)(model)) for name in names}

    def step(self, number: int) -> Result:
        """Run one step. The steps before it must have been run."""
        method, (args, kwargs) = self._steps[number].method, self._inputs[number]
        outputs = cloned(pytree.tree_leaves(self._models[method](*args, **kwargs)))
        return Result(self._harness.as_emitted(method, list(outputs)), self.inputs(number))

    def up_to(self, last: int) -> Result:
        """Run every step from the first to `last`, and return the result of `last`."""
        for number in range(last):
            self.step(number)
        return self.step(last)


class StepJudge(Judge):
    """A `Judge` for one step of a sequence, which starts from the buffer values in `state`.

    The state carries the rounding of every method, so the least precise one sets the tolerance.

    Args:
        earlier: The method and the flat inputs of each step before this one.
    """

    def __init__(
        self,
        harness: Harness,
        method: str,
        inputs: list[Any],
        state: dict[str, Any],
        earlier: Sequence[tuple[str, list[Any]]],
    ) -> None:
        self.edge = buffers.starting_from(harness.edge.programs[method], state)
        super().__init__(harness.record, self.edge, inputs, harness.settings.tolerance)
        self.loosest, self._random_op = harness.whole_tolerance
        self._reads_state = bool(state)
        self._programs, self._method, self._earlier = harness.edge.programs, method, earlier
        self._perturbs_earlier_steps = False

    def cannot_compare(self, node: Any) -> str | None:
        if self._reads_state and self._random_op:
            return f"{self._random_op} puts random numbers in the state"
        return super().cannot_compare(node)

    def tolerance(self, node: Any) -> Tolerance:
        return self.loosest

    def changed_inputs(
        self, actual: Result, expected: Result
    ) -> Iterator[tuple[int, str, Verdict]]:
        """The position, name and verdict of each input that the program or eager writes to."""
        new_values = _new_inputs(self.edge)
        for at, node in enumerate(user_inputs(self.edge)):
            got, wanted = actual.inputs[at], expected.inputs[at]
            if at in new_values or _differ(self._inputs[at], wanted):
                yield at, node.name, self.compare(new_values.get(at), got, wanted)

    def is_right(self, actual: Result, expected: Result) -> bool:
        """Whether the step's outputs and mutated inputs all match eager's."""
        inputs = (verdict.ok is not False for *_, verdict in self.changed_inputs(actual, expected))
        return self.agrees(actual.outputs, expected.outputs) and all(inputs)

    def _measured(self, node: Any, actual: Any, expected: Any) -> Verdict:
        verdict = self.loosest.judge(actual, expected)
        if not verdict.ok:
            verdict = super()._measured(node, actual, expected)
        if not verdict.ok and self._can_perturb_more_steps():
            self._perturbs_earlier_steps, self._sensitivity = True, None
            verdict = super()._measured(node, actual, expected)
        return verdict

    def _can_perturb_more_steps(self) -> bool:
        return self._reads_state and bool(self._earlier) and not self._perturbs_earlier_steps

    def _most_runs(self) -> int:
        # Perturbing the state costs a run of every earlier step. This step gets as many first.
        most = super()._most_runs()
        return min(most, len(self._earlier)) if self._can_perturb_more_steps() else most

    def _new_sensitivity(self, edge: ExportedProgram) -> Sensitivity:
        if not self._perturbs_earlier_steps:
            return super()._new_sensitivity(edge)
        earlier = _EarlierSteps(self._record, self._programs, self._earlier, self._method, edge)
        return Sensitivity(edge, self._inputs, self._wanted, self._computes_in, earlier.started)


class _EarlierSteps:
    """Replays the steps before one, on the edge graphs, for the state that they leave.

    It is apart from the judge, since a cycle would keep several copies of the state alive.
    """

    def __init__(
        self,
        record: Record,
        programs: Programs,
        earlier: Sequence[tuple[str, list[Any]]],
        method: str,
        edge: ExportedProgram,
    ) -> None:
        self._record, self._programs, self._earlier = record, programs, earlier
        self._method, self._edge = method, edge

    def started(self, call: CallNode) -> ExportedProgram:
        """This step's graph, with the state that the earlier steps leave when `call` runs each op.

        That is eager's own state, moved by as much as `call` moves the state of the edge graphs.
        """
        exact, perturbed = self._exact_state, self._state_after(call)
        start = {name: buffers.stored_value(self._edge, name) for name in perturbed}
        return buffers.starting_from(
            self._edge,
            {
                name: value + (perturbed.pop(name) - exact[name]).nan_to_num()
                for name, value in start.items()
                if value.is_floating_point()
            },
        )

    @functools.cached_property
    def _exact_state(self) -> dict[str, Any]:
        return self._state_after(None)

    def _state_after(self, call: CallNode | None) -> dict[str, Any]:
        """The buffers of this step's method that the earlier steps wrote to."""
        states = {
            (e.method, e.name): e.state for e in self._record.constants if e.state is not None
        }
        values: dict[int | None, Any] = {}

        def seen_by(method: str) -> dict[str, Any]:
            own = ((name, state) for (holder, name), state in states.items() if holder == method)
            return {name: values[state] for name, state in own if state in values}

        for method, inputs in self._earlier:
            program = buffers.starting_from(self._programs[method], own := seen_by(method))
            written = buffers.new_values(program)
            wanted = set(written.values())
            found = node_values(program, inputs, wanted, call, skips_weights=True, given_up=own)
            values |= {states.get((method, name)): found[node] for name, node in written.items()}
        return seen_by(self._method)


def _new_inputs(edge: Any) -> dict[int, Any]:
    """The node that each mutated input is set to, by the input's place."""
    returned = pytree.tree_leaves(edge.graph.output_node().args)
    pairs = zip(returned, edge.graph_signature.output_specs, strict=True)
    values = (node for node, spec in pairs if spec.kind.name == "USER_INPUT_MUTATION")
    return dict(zip(mutated_inputs(edge), values, strict=True))


def _differ(before: Any, after: Any) -> bool:
    if not isinstance(before, torch.Tensor):
        return False
    return not as_real(before).nan_to_num().equal(as_real(after).nan_to_num())
