"""Runs a sequence on the program and in eager, and compares each step."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from explorer.capture.hooks import observing
from explorer.fx import nodes
from explorer.fx.programs import mutated_inputs
from explorer.measure import runtime_errors
from explorer.measure.reference import Inputs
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


def check_second_call(harness: Harness) -> None:
    """Call a model that shows no state twice on one load. State in a global shows no other way."""
    record = harness.record
    if _has_state(harness) or record.failure or not any(check.ok for check in record.checks):
        return
    _run(harness, [PlannedCall(*each) for each in _examples(harness).items()] * 2)
    if record.calls and not record.failure:
        record.has_second_call = any(check.ok for check in record.calls.checks if check.step)
        record.calls = None


def check_calls(harness: Harness) -> None:
    """Run the calls that were asked for; or the default ones, for a model with state."""
    is_refused = any(not check.ran and check.input == 0 for check in harness.record.checks)
    if _has_state(harness) and not is_refused:
        _run(harness, harness.steps or plans.by_default(_examples(harness), _carried(harness)))


def _examples(harness: Harness) -> dict[str, Inputs]:
    return {method: harness.inputs[method][0] for method in harness.methods_that_ran}


def _carried(harness: Harness) -> set[int]:
    """The ids of the example's tensors that the model writes to."""
    return {
        id(harness.eager.flat(method, example)[place])
        for method, example in _examples(harness).items()
        for place in mutated_inputs(harness.edge.programs[method])
    }


def _has_state(harness: Harness) -> bool:
    return bool(harness.steps or _carried(harness) or harness.has_state)


def _run(harness: Harness, steps: Sequence[PlannedCall]) -> None:
    if steps:
        harness.stages.begin("verify", f"running {units.count(len(steps), 'step')}")
        with observing(harness.record, "verify", "The check across calls"):
            _Sequence(harness, steps).run()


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
        written = {each.name for each in record.constants if each.kind == "mutated buffer"}
        by_name = written if record.program and record.program.shares_state else ()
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
        earlier: tuple[tuple[str, list[Any]], ...] = ()
        for number, step in enumerate(self._steps):
            values = eager.inputs(number)
            judge = StepJudge(self._harness, step.method, values, eager.state(step.method), earlier)
            earlier += ((step.method, values),)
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
                checks = list(self._compared(number, judge, expected))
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

    def _compared(self, number: int, judge: StepJudge, expected: Result) -> Iterator[Check]:
        actual, blank = self._results[number], self._check(number, 0, None)
        for at, verdict in enumerate(judge.outputs(actual.outputs, expected.outputs)):
            yield verdict.as_check(blank, at)
        for at, name, verdict in judge.changed_inputs(actual, expected):
            yield dataclasses.replace(verdict.as_check(blank, at), mutated=name)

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
        # The example has already passed from a fresh load.
        if any(step.inputs is each for each in _examples(self._harness).values()):
            return False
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
