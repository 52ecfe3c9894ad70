"""Runs a sequence on the program and in eager, and compares each step."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from explorer.capture.hooks import observing
from explorer.fx import nodes
from explorer.fx.programs import mutated_inputs, user_inputs, user_outputs
from explorer.measure import runtime_errors
from explorer.measure.worker import ChildFailed
from explorer.pipeline.calls import plans
from explorer.pipeline.calls.blame import WrongStep
from explorer.pipeline.calls.frozen import located
from explorer.pipeline.calls.plans import PlannedCall
from explorer.pipeline.calls.playing import InEager, Result, StepJudge, played
from explorer.pipeline.harness import Harness
from explorer.pipeline.trial import Trial
from explorer.record import units
from explorer.record.calls import CalledStep, Calls, Token
from explorer.record.measurements import OF_A_STEP, Check
from explorer.record.run import Failure


def check_calls(harness: Harness) -> None:
    """Those that were asked for; or the default ones, for a model with state."""
    if any(not check.ran and check.input == 0 for check in harness.record.checks):
        return
    if steps := harness.steps or _default_steps(harness):
        harness.stages.begin("verify", f"running {units.count(len(steps), 'step')}")
        with observing(harness.record, "verify", "The check across calls"):
            _Sequence(harness, steps).run()


def _default_steps(harness: Harness) -> list[PlannedCall]:
    examples = {method: harness.inputs[method][0] for method in harness.methods_that_ran}
    carried = {
        id(harness.eager.flat(method, example)[place])
        for method, example in examples.items()
        for place in mutated_inputs(harness.edge.programs[method])
    }
    return plans.by_default(examples, carried) if carried or harness.has_state else []


class _Sequence:
    def __init__(self, harness: Harness, steps: Sequence[PlannedCall]) -> None:
        self._harness, self._record, self._steps = harness, harness.record, steps
        self._is_given = bool(harness.steps)
        self._checks: list[Check] = []
        self._results: list[Result] = []
        self._refusal: ChildFailed | None = None
        self._wrong: WrongStep | None = None

    def run(self) -> None:
        harness, record = self._harness, self._record
        by_name = bool(record.program and record.program.shares_state)
        with harness.eager.in_sequence(by_name=by_name) as models:
            self._play(InEager(harness, models, self._steps))
        harness.steps_ran = self._is_given and len(self._results) == len(self._steps)
        record.calls = Calls(
            steps=tuple(map(self._described, range(len(self._steps)))),
            checks=tuple(self._checks),
            given=self._is_given,
            attributes=located(harness, self._steps),
        )
        if self._wrong and not record.failure and not self._fails_alone(self._wrong):
            self._fail(self._wrong, record.calls)

    def _play(self, eager: InEager) -> None:
        """The program goes on after a wrong step, for its tokens and so that it can be timed."""
        program = played(self._harness, self._harness.program, self._steps)
        for number, step in enumerate(self._steps):
            values = eager.inputs(number)
            judge = StepJudge(self._harness, step.method, values, eager.state(step.method))
            try:
                expected = eager.step(number)
            except (Exception, SystemExit) as error:
                self._cut_short(number, error)
                return
            try:
                self._results.append(next(program))
            except ChildFailed as error:
                if self._wrong is None:
                    detail = runtime_errors.summary(error).partition("\n")[0]
                    self._checks.append(self._check(number, 0, False, detail=detail, ran=False))
                    self._wrong = WrongStep(number, values, judge, expected, None)
                    self._refusal = error
                return
            if self._wrong is None:
                checks = list(self._compared(number, judge, values, expected))
                self._checks += checks
                if any(check.ok is False for check in checks):
                    self._wrong = WrongStep(number, values, judge, expected, self._results[-1])

    def _cut_short(self, number: int, error: BaseException) -> None:
        """A default sequence may ask for more calls than the model takes, and then ends early."""
        if not self._is_given and number > 1:
            self._steps = self._steps[:number]
        elif self._wrong is None:
            why = f"eager mode raised {type(error).__name__}: {error}"
            self._checks.append(self._check(number, 0, None, detail=why))

    def _check(self, number: int, place: int, ok: bool | None, **rest: Any) -> Check:
        method, contender = self._steps[number].method, self._record.contender
        return Check(method, OF_A_STEP, contender, place, ok, step=number, **rest)

    def _compared(
        self, number: int, judge: StepJudge, before: list[Any], expected: Result
    ) -> Iterator[Check]:
        actual, returned = self._results[number], user_outputs(judge.edge)
        if not len(actual.outputs) == len(expected.outputs) == len(returned):
            counts = units.count(len(actual.outputs), "output"), len(expected.outputs)
            yield self._check(number, 0, False, detail=f"{counts[0]} where eager gives {counts[1]}")
            return
        for at, node in enumerate(returned):
            yield self._judged(number, at, judge, node, actual.outputs[at], expected.outputs[at])
        new_values = _new_inputs(judge.edge)
        for at, node in enumerate(user_inputs(judge.edge)):
            got, wanted = actual.inputs[at], expected.inputs[at]
            if at in new_values or _differ(before[at], wanted):
                check = self._judged(number, at, judge, new_values.get(at), got, wanted)
                yield dataclasses.replace(check, mutated=node.name)

    def _judged(
        self, number: int, at: int, judge: StepJudge, node: Any, actual: Any, expected: Any
    ) -> Check:
        if why := judge.cannot_compare(node):
            return self._check(number, at, None, detail=why)
        verdict = judge.compare(node, actual, expected)
        return self._check(number, at, verdict.ok, tolerance=str(judge.loosest), **verdict.figures)

    def _described(self, number: int) -> CalledStep:
        step, generation = self._steps[number], self._harness.generation
        inputs = ", ".join(
            map(nodes.value_text, self._harness.eager.flat(step.method, step.inputs))
        )
        if generation is None or number >= len(self._results):
            return CalledStep(step.method, step.label, inputs)
        ours = int(self._results[number].outputs[0][0, -1].argmax())
        tokens = (
            Token(each, generation.text_of(each)) for each in (ours, generation.tokens[number])
        )
        return CalledStep(step.method, step.label, inputs, *tokens)

    def _fails_alone(self, wrong: WrongStep) -> bool:
        """If the step fails from a fresh load too, the state is not why. It is then a trial."""
        step, record = self._steps[wrong.number], self._record
        trial = Trial(self._harness, step.method, OF_A_STEP, step.inputs, wrong.number)
        if not trial.would_fail():
            return False
        assert record.calls is not None
        earlier = tuple(check for check in self._checks if check.step != wrong.number)
        record.calls = dataclasses.replace(record.calls, checks=earlier)
        trial.run()
        return True

    def _fail(self, wrong: WrongStep, calls: Calls) -> None:
        harness, record = self._harness, self._record
        step, method = calls.name_of(wrong.number), self._steps[wrong.number].method
        if self._refusal:
            failure = runtime_errors.describe(record, "verify", step, method, self._refusal)
            symptom = f"It does not run at {step}: {failure.message}"
        else:
            check = next(check for check in self._checks if check.ok is False)
            error = check.detail or f"off by up to {units.number(check.max_abs_error or 0)}"
            failure = Failure("verify", step, "", kind="wrong_numbers")
            symptom = f"At {step}, {check.subject} is wrong: {error}."
        record.fail(dataclasses.replace(failure, message=symptom, cause="wrong_state"))
        harness.stages.begin("verify", "finding the state at fault")
        with observing(record, "verify", "The search for the state at fault"):
            wrong.blame(harness, self._steps)
        record.revise_failure(record.failure or failure)


def _new_inputs(edge: Any) -> dict[int, Any]:
    """The node that each mutated input is set to, by the input's place."""
    returned = pytree.tree_leaves(edge.graph.output_node().args)
    pairs = zip(returned, edge.graph_signature.output_specs, strict=True)
    values = (node for node, spec in pairs if spec.kind.name == "USER_INPUT_MUTATION")
    return dict(zip(mutated_inputs(edge), values, strict=True))


def _differ(before: Any, after: Any) -> bool:
    if not isinstance(before, torch.Tensor):
        return False
    return not torch.equal(before.nan_to_num(), after.nan_to_num())
