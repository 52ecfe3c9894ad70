"""Runs a sequence of calls on the program and in eager, and compares each step."""

import contextlib
import dataclasses
import functools
import itertools
import linecache
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from explorer.backends.runtime import CannotRun
from explorer.capture import source
from explorer.capture.hooks import observing
from explorer.devices.device import Result, RunFailed
from explorer.fx import nodes
from explorer.fx.model_state import Attributes
from explorer.fx.programs import mutated_inputs
from explorer.measure import runtime_errors
from explorer.measure.call_check import CallCheck, eager_raised, error_of
from explorer.measure.harness import Harness
from explorer.measure.steps import EagerSteps, StepJudge
from explorer.measure.symptoms import StepIsWrong
from explorer.record.calls import CalledStep, Calls, FrozenAttribute, Token
from explorer.record.measurements import OF_A_STEP, Check
from explorer.record.run import Failure
from explorer.sources.calls import PlannedCall, flat_calls
from explorer.sources.eager import Inputs
from explorer.sources.generation import likeliest
from explorer.util import units
from explorer.util.collector import WORTH_RELEASING, release_memory

# Diagnosing each attribute costs another run of the sequence in eager.
_MOST_ATTRIBUTES = 12
# State that a call sets from its input shows only if the next input differs. No value grows, so
# each stays within a quantised model's calibration.
_SCALES = (1.0, 0.5, 0.75)


def check_second_call(harness: Harness) -> None:
    """Call a model with no visible state twice on one load, to show any state in a global."""
    record = harness.record
    if _has_state(harness) or record.failure or not any(check.ok for check in record.checks):
        return
    _run(harness, [PlannedCall(*each) for each in _examples(harness).items()] * 2)
    if record.calls and not record.failure:
        record.has_second_call = any(check.ok for check in record.calls.checks if check.step)
        record.calls = None


def check_calls(harness: Harness) -> None:
    """Check the sequence that the user gave, or a default one if the model has state."""
    is_refused = any(not check.ran and check.input == 0 for check in harness.record.checks)
    if _has_state(harness) and not is_refused:
        _run(harness, harness.steps or _default_steps(_examples(harness), _mutated_ids(harness)))


def _default_steps(
    examples: Mapping[str, Inputs], mutated_ids: Collection[int]
) -> list[PlannedCall]:
    """A sequence that calls each method twice, and the first again, on scaled examples.

    `mutated_ids` are the ids of the inputs that the model writes to, which are not scaled.
    """

    generator = torch.Generator().manual_seed(0)

    def scaled(inputs: Inputs, scale: float) -> Inputs:
        def vary(tensor: torch.Tensor) -> torch.Tensor:
            is_free = tensor.is_floating_point() and id(tensor) not in mutated_ids
            if not is_free or scale == 1:
                return tensor
            if tensor.nan_to_num(0, 0, 0).any():
                return tensor * scale
            # Scaling an example of zeros would make the same call again.
            return torch.empty_like(tensor).uniform_(0, scale, generator=generator)

        varied: Inputs = pytree.tree_map_only(torch.Tensor, vary, inputs)
        return varied

    rounds = (PlannedCall(m, scaled(examples[m], scale)) for scale in _SCALES for m in examples)
    return list(itertools.islice(rounds, 2 * len(examples) + 1))


def _examples(harness: Harness) -> dict[str, Inputs]:
    return {method: harness.inputs[method][0] for method in harness.methods_that_ran}


def _mutated_ids(harness: Harness) -> set[int]:
    """The ids of the example's tensors that the model writes to."""
    return {
        id(harness.eager.flat(method, example)[place])
        for method, example in _examples(harness).items()
        for place in mutated_inputs(harness.edge.programs[method])
    }


def _has_state(harness: Harness) -> bool:
    return bool(harness.steps or _mutated_ids(harness) or harness.has_state)


def _run(harness: Harness, steps: Sequence[PlannedCall]) -> None:
    if steps:
        harness.stages.begin("verify", f"running {units.count(len(steps), 'step')}")
        with observing(harness.record, "verify", "The check across calls"):
            _Sequence(harness, steps).run()


class _Sequence:
    """Checks one sequence of calls, and records the result and any failure."""

    def __init__(self, harness: Harness, steps: Sequence[PlannedCall]) -> None:
        self._harness, self._record, self._steps = harness, harness.record, steps
        self._is_given = bool(harness.steps)
        self._checks: list[Check] = []
        self._results: list[Result] = []
        self._error: RunFailed | None = None
        self._wrong: StepIsWrong | None = None

    def run(self) -> None:
        harness, record = self._harness, self._record
        written = {each.name for each in record.constants if each.kind == "mutated buffer"}
        by_name = written if record.program and record.program.shares_state else ()
        # The single calls' copy of the state would add to the run's peak memory, which is here.
        if sum(each.bytes for each in record.constants if each.name in written) > WORTH_RELEASING:
            harness.eager.release()
            release_memory()
        try:
            # The program goes first, so that it is unloaded before the model is copied.
            results, run_error = self._on_the_program()
        except CannotRun as reason:
            self._checks.append(self._check(0, 0, None, detail=str(reason), ran=False))
        else:
            with harness.eager.in_sequence(by_name=by_name) as models:
                self._compare_steps(EagerSteps(harness, models, self._steps), results, run_error)
        harness.steps_ran = self._is_given and len(self._results) == len(self._steps)
        record.calls = Calls(
            steps=tuple(map(self._described, range(len(self._steps)))),
            checks=tuple(self._checks),
            given=self._is_given,
            attributes=_changed_attributes(harness, self._steps),
        )
        if self._wrong and not record.failure and not self._fails_alone(self._wrong):
            self._fail(self._wrong, record.calls)

    def _compare_steps(
        self, eager: EagerSteps, results: list[Result], run_error: RunFailed | None
    ) -> None:
        """Compare each step with eager, up to the first wrong one.

        The program's later results are still kept, for their tokens and so that it can be timed.
        """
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
            if run_error and number == len(results):
                if self._wrong is None:
                    detail = runtime_errors.summary(run_error).partition("\n")[0]
                    self._checks.append(self._check(number, 0, False, detail=detail, ran=False))
                    self._wrong = self._symptom(number, values, judge, expected, ran=False)
                    self._error = run_error
                return
            self._results.append(results[number])
            if self._wrong is None:
                checks = list(self._compared(number, judge, expected))
                self._checks += checks
                if any(check.ok is False for check in checks):
                    self._wrong = self._symptom(number, values, judge, expected, ran=True)
            del judge  # It holds copies of the state.

    def _on_the_program(self) -> tuple[list[Result], RunFailed | None]:
        """The results of the steps that ran, and the error of any that did not."""
        try:
            return self._harness.run(flat_calls(self._harness.eager, self._steps)), None
        except RunFailed as error:
            return error.results, error

    def _symptom(
        self, number: int, values: list[Any], judge: StepJudge, expected: Result, *, ran: bool
    ) -> StepIsWrong:
        steps = self._steps[: number + 1]
        in_eager = functools.partial(EagerSteps, self._harness, steps=steps)
        return StepIsWrong(steps, values, judge, expected, ran, in_eager)

    def _cut_short(self, number: int, error: BaseException) -> None:
        """Handle a step that eager refuses.

        A default sequence may be too long, and is cut there.
        """
        if not self._is_given and number > 1:
            self._steps = self._steps[:number]
        elif self._wrong is None:
            self._checks.append(self._check(number, 0, None, detail=eager_raised(error)))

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
        eagers = generation.tokens[number] if generation and generation.tokens else None
        if generation is None or eagers is None or number >= len(self._results):
            return CalledStep(step.method, step.label, inputs)
        ours = likeliest(self._results[number].outputs[0], generation.banned)
        tokens = (Token(each, generation.text_of([each])) for each in (ours, eagers))
        return CalledStep(step.method, step.label, inputs, *tokens)

    def _fails_alone(self, wrong: StepIsWrong) -> bool:
        """Whether the step fails from a fresh load too. If so, record it as a single call."""
        step, record = self._steps[wrong.number], self._record
        # The example has already passed from a fresh load.
        if any(step.inputs is each for each in _examples(self._harness).values()):
            return False
        call = CallCheck(self._harness, step.method, OF_A_STEP, step.inputs, wrong.number)
        if not call.would_fail():
            return False
        assert record.calls is not None
        earlier = tuple(check for check in self._checks if check.step != wrong.number)
        record.calls = dataclasses.replace(record.calls, checks=earlier)
        call.run()
        return True

    def _fail(self, wrong: StepIsWrong, calls: Calls) -> None:
        harness, record = self._harness, self._record
        step, method = calls.name_of(wrong.number), self._steps[wrong.number].method
        if self._error:
            failure = runtime_errors.describe(record, "verify", step, method, self._error)
            message = f"The program does not run at {step}: {failure.message}"
        else:
            check = next(check for check in self._checks if check.ok is False)
            failure = Failure("verify", step, "", kind="wrong_numbers")
            message = f"At {step}, {check.subject} is wrong: {error_of(check)}."
        harness.fail(dataclasses.replace(failure, message=message, cause="wrong_state"), wrong)


def _changed_attributes(
    harness: Harness, steps: Sequence[PlannedCall]
) -> tuple[FrozenAttribute, ...]:
    """The Python attributes that `forward` changes, each with the line that first changes it."""
    if not (names := harness.eager.changed_attributes[:_MOST_ATTRIBUTES]):
        return ()
    with harness.eager.in_sequence() as models:
        eager, attributes = (
            EagerSteps(harness, models, steps),
            Attributes(models[steps[0].method].module),
        )
        # The sequence has already reported a step that eager does not take.
        with (
            attributes.lines_that_change(names, _is_hidden) as lines,
            contextlib.suppress(Exception),
        ):
            for number in range(len(steps)):
                if len(lines) < len(names):
                    eager.step(number)
    texts = ((frame, linecache.getline(frame.file, frame.line)) for frame in lines.values())
    source.keep_frames(harness.record.sources, texts)
    return tuple(
        FrozenAttribute(name, lines[name].file, lines[name].line)
        if name in lines
        else FrozenAttribute(name)
        for name in names
    )


def _is_hidden(file: str) -> bool:
    return source.in_library(file) or file.startswith(source.PACKAGE_FOLDER)
