"""Checks a method's many check inputs at the speed of the program and the model.

Judging an input in full takes several runs of the graph in eager. So the first few are judged in
full, and a later one only if its error is unlike theirs.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from explorer.backends.runtime import CannotRun
from explorer.devices.device import RunFailed
from explorer.fx import nodes
from explorer.measure.accuracy import MethodAccuracy
from explorer.measure.call_check import CallCheck, first_wrong
from explorer.measure.harness import Harness
from explorer.measure.judge import Judge
from explorer.measure.tolerance import ARITHMETIC, Tolerance, Verdict

# The example and the check inputs after it that are always judged in full.
_ALWAYS_IN_FULL = 4
# A later input's error may be this many times the largest among those that were judged in full.
# Quantisation noise varies far less from input to input than the largest rounding error does.
_ROUNDING_MARGIN, _NOISE_MARGIN = 4.0, 2.0
# So many inputs share one load of the program and one copy of the model, if they are small.
_MOST_AT_ONCE, _MOST_BYTES_AT_ONCE = 32, 32e6
_LIKE_THE_OTHERS = f"{_ROUNDING_MARGIN:g} x the errors of the inputs that were judged in full"


class _Precedents:
    """For each output, the largest errors among the inputs that were found right in full."""

    def __init__(self, margin: float) -> None:
        self._margin = margin
        self._largest: dict[int, list[float]] = {}

    def add(self, actual: list[Any], expected: list[Any]) -> None:
        for at, pair in enumerate(zip(actual, expected, strict=False)):
            if errors := _errors(*pair):
                self._largest[at] = list(map(max, errors, self._largest.get(at, errors)))

    def cover(self, at: int, actual: Any, expected: Any) -> bool:
        """Whether this output's errors are like those."""
        errors, largest = _errors(actual, expected), self._largest.get(at)
        if not (errors and largest):
            return False
        return all(own <= self._margin * most for own, most in zip(errors, largest, strict=True))


def _errors(actual: Any, expected: Any) -> list[float]:
    """A value's largest error, that over its RMS, and its noise over its signal.

    Empty if the two have no such figures, as when they differ in shape or in their NaNs.
    """
    verdict = Tolerance(ARITHMETIC["float32"], given=(0, 0)).judge(actual, expected)
    if verdict.nan_mismatches or verdict.max_abs_error is None or verdict.relative_error is None:
        return []
    noise = 0.0 if verdict.sqnr_db is None else 10 ** (-verdict.sqnr_db / 20)
    return [verdict.max_abs_error, verdict.relative_error, noise]


class _JudgeByPrecedent(Judge):
    """Passes a value without perturbing the graph, if it is near eager's. It fails any other."""

    def _measured(self, node: Any, actual: Any, expected: Any) -> Verdict:
        return self.tolerance(node).judge(actual, expected)


class GivenInputs:
    """Checks one method on its example and its check inputs, and scores it if it is quantised.

    The later inputs of a quantised model are compared with the float model alone. Running the
    quantised graph in eager too would take several times as long as both.
    """

    def __init__(self, harness: Harness, method: str, check_type: type[CallCheck]) -> None:
        self._harness, self._record, self._method = harness, harness.record, method
        self._check_type, self._inputs = check_type, harness.inputs[method]
        self._accuracy = harness.in_float and MethodAccuracy(harness, harness.in_float, method)
        self._in_float = harness.in_float if self._record.quantization else None
        self._precedents = _Precedents(_NOISE_MARGIN if self._in_float else _ROUNDING_MARGIN)
        self._bytes = 0
        self._is_screening = (
            len(self._inputs) > _ALWAYS_IN_FULL
            and check_type is CallCheck
            and not harness.settings.thorough
        )

    def check(self) -> None:
        """Check every input, and record the results."""
        count = len(self._inputs)
        first_screened = _ALWAYS_IN_FULL if self._is_screening else count
        for number in range(first_screened):
            self._in_full(number)
        size = self._at_once()
        for start in range(first_screened, count, size):
            self._screen(range(start, min(start + size, count)))
        if self._accuracy:
            self._accuracy.finish()

    def _begin(self, number: int) -> None:
        activity = f"running {self._method}, input {number + 1} of {len(self._inputs)}"
        self._harness.stages.begin("verify", activity)

    def _call(self, number: int) -> CallCheck:
        return self._check_type(self._harness, self._method, number, self._inputs[number])

    def _in_full(self, number: int) -> None:
        self._begin(number)
        call, earlier = self._call(number), len(self._record.checks)
        if not (outputs := call.run()):
            return
        needs_float = self._accuracy and (self._is_screening or self._accuracy.counts(number))
        wanted = self._in_float_outputs(number) if needs_float else None
        if self._accuracy and wanted:
            self._accuracy.add(number, wanted, outputs)
        self._bytes = max(self._bytes, nodes.byte_count((call.values, outputs)))
        if self._is_screening and all(each.ok for each in self._record.checks[earlier:]):
            self._precedents.add(outputs, (wanted or []) if self._in_float else call.expected)

    def _in_float_outputs(self, number: int) -> list[Any] | None:
        harness = self._harness
        wanted = harness.in_float and harness.in_float.outputs(self._method, number)
        return harness.as_emitted(self._method, wanted) if wanted else None

    @property
    def _has_state(self) -> bool:
        in_float = self._in_float
        return self._harness.has_state or bool(in_float and in_float.eager.changed_attributes)

    def _at_once(self) -> int:
        fitting = int(_MOST_BYTES_AT_ONCE // max(1, self._bytes))
        return 1 if self._has_state else max(1, min(_MOST_AT_ONCE, fitting))

    def _screen(self, numbers: Sequence[int]) -> None:
        """Pass the inputs whose errors are usual, and judge the others in full."""
        self._begin(numbers[0])
        calls = list(map(self._call, numbers))
        passed = set(self._usual([each for each in calls if not each.mismatches]))
        for number in (each for each in numbers if each not in passed):
            self._in_full(number)
        checks = self._record.checks
        own = [each for each in checks if each.method == self._method]
        others = [each for each in checks if each.method != self._method]
        self._record.checks = (*others, *sorted(own, key=lambda each: each.input))

    def _usual(self, calls: list[CallCheck]) -> Iterator[int]:
        """Record each call whose errors are like those of the precedents, and yield its number."""
        harness = self._harness
        try:
            results = harness.run([(self._method, each.values) for each in calls]) if calls else []
        except (RunFailed, CannotRun):
            return
        model = self._in_float.eager if self._in_float else harness.eager
        with contextlib.nullcontext() if self._has_state else model.on_one_copy():
            for call, result in zip(calls, results, strict=True):
                passes = self._is_scored if self._in_float else self._matches
                if passes(call, result.outputs):
                    yield call.number

    def _are_usual(self, actual: list[Any], expected: list[Any]) -> bool:
        pairs = enumerate(zip(actual, expected, strict=False))
        return len(actual) == len(expected) and all(
            self._precedents.cover(at, *pair) for at, pair in pairs
        )

    def _is_scored(self, call: CallCheck, actual: list[Any]) -> bool:
        wanted = self._in_float_outputs(call.number)
        if not (self._accuracy and wanted and self._are_usual(actual, wanted)):
            return False
        # A broken size guard is in the program and the quantised graph alike, and may cost little.
        if call.broken_guard:
            return False
        self._accuracy.add(call.number, wanted, actual)
        self._record.only_scored += 1
        return True

    def _matches(self, call: CallCheck, actual: list[Any]) -> bool:
        if call.why_eager_fails():
            return False
        given = self._harness.settings.tolerance
        call.judge = _JudgeByPrecedent(self._record, call.edge, call.values, given)
        checks = call.compared(actual)
        if first_wrong(checks) or not (given or self._are_usual(actual, call.expected)):
            return False
        if not given:
            checks = tuple(dataclasses.replace(e, tolerance=_LIKE_THE_OTHERS) for e in checks)
        self._record.checks += checks
        return True
