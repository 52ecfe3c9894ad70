"""Runs a method on generated inputs: other values, and other sizes of its dynamic axes.

Eager gives the expected outputs. An input that it refuses, or turns into NaN, is skipped.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import psutil

from explorer.capture.hooks import observing
from explorer.fx.sizes import Point, Symbol, evaluated
from explorer.measure.call_check import CallCheck
from explorer.measure.harness import Harness
from explorer.record.generated import GeneratedInput
from explorer.sources import input_values
from explorer.sources.input_values import Variation

# Each input's floats are spread this many times wider than the example's, to reach clamps and
# branches. Half precision and quantised models get less, and an absolute tolerance gets none.
_SPREADS, _NARROW_SPREADS, _NO_SPREAD = (1.0, 4.0, 16.0), (1.0, 2.0, 4.0), (1.0, 1.0, 1.0)
# The time for a method's other sizes: these seconds, or that of this many example-sized inputs.
_SECONDS, _IN_INPUTS = 30.0, 8
# The comparison holds about eight float64 copies of a value.
_BYTES_AN_ELEMENT = 64


def try_generated_inputs(
    harness: Harness,
    method: str,
    run: Callable[[CallCheck], object],
    check_type: type[CallCheck] = CallCheck,
) -> None:
    """Pass a `check_type` for each generated input to `run`, until the method fails a check."""
    # A generated value could keep a loop going for ever, in the user's own process.
    has_loop = any("while_loop" in op.op for op in harness.record.ops if op.method == method)
    if harness.settings.generated_inputs and harness.inputs[method] and not has_loop:
        with observing(harness.record, "verify", f"The generated inputs of {method}"):
            _Generator(harness, method, run, check_type).run()


class _Generator:
    """Generates one method's inputs, within limits on time and memory."""

    def __init__(
        self,
        harness: Harness,
        method: str,
        run: Callable[[CallCheck], object],
        check_type: type[CallCheck],
    ) -> None:
        self._harness, self._record, self._method = harness, harness.record, method
        self._run, self._check_type = run, check_type
        self._example = harness.eager.flat(method, harness.inputs[method][0])
        self._names = [each.name for each in self._record.inputs if each.method == method]
        self._lengths = harness.lengths(method)
        self._number = len(harness.inputs[method])
        self._points: list[Point] = [self._lengths.example] if self._lengths else []
        # The latest input's time, and the elements that it took.
        self._seconds, self._elements = 0.0, 1
        self._deadline = 0.0

    def run(self) -> None:
        if len(self._names) != len(self._example):
            return
        spreads = self._spreads()
        for number in range(self._harness.settings.generated_inputs):
            self._try(None, Variation(number % len(spreads), spreads[number % len(spreads)]))
        if not (lengths := self._lengths):
            return
        self._deadline = time.monotonic() + max(_SECONDS, _IN_INPUTS * self._seconds)
        for point in lengths.around_guards():
            self._try_if_it_fits(point)
        for symbol in lengths.sizes.symbols.values():
            for size in lengths.along(symbol):
                self._climb_to(symbol, size)
        for point in lengths.corners():
            self._try_if_it_fits(point)

    def _spreads(self) -> tuple[float, ...]:
        if self._harness.settings.tolerance:
            return _NO_SPREAD
        return _SPREADS if self._harness.computes_in_float32 else _NARROW_SPREADS

    @property
    def _has_failed(self) -> bool:
        checks = (*self._record.checks, *self._record.simulated_checks)
        return any(each.ok is False and each.method == self._method for each in checks)

    def _fits(self, point: Point) -> bool:
        """Whether these sizes fit in the time and memory left, judging by the latest input.

        That input's fixed costs make the estimate a cautious one.
        """
        assert self._lengths is not None
        elements, largest = self._lengths.sizes.elements_at(point)
        seconds = self._seconds * elements / self._elements
        is_quick = elements <= self._elements or 2 * seconds < self._deadline - time.monotonic()
        return is_quick and largest * _BYTES_AN_ELEMENT < psutil.virtual_memory().available

    def _climb_to(self, symbol: Symbol, size: int) -> None:
        """Try this size. If it seems too costly, try smaller ones first to correct the estimate."""
        assert self._lengths is not None
        example = self._lengths.example
        while not self._has_failed and not self._fits(example | {symbol.name: size}):
            reached = max(point[symbol.name] for point in self._points)
            halves = (size >> times for times in range(1, size.bit_length()))
            points = (example | {symbol.name: each} for each in halves if each >= 2 * reached)
            if (step := next(filter(self._fits, points), None)) is None:
                break
            self._try(step, Variation())
        self._try_if_it_fits(example | {symbol.name: size})

    def _try_if_it_fits(self, point: Point) -> None:
        if point in self._points or self._has_failed:
            return
        if self._fits(point):
            self._try(point, Variation())
        else:
            self._keep(dataclasses.replace(self._planned(point, Variation()), is_too_large=True))

    def _try(self, point: Point | None, variation: Variation) -> None:
        if self._has_failed:
            return
        harness, started = self._harness, time.monotonic()
        harness.stages.begin("verify", f"running {self._method}, generated input {self._number}")
        self._points += [point] if point else []
        refusal = None
        for each in (variation, dataclasses.replace(variation, gentle=True)):
            generated = self._planned(point, each)
            if not generated.values:
                break
            given = harness.eager.nested(
                self._method, input_values.in_place_of(self._example, generated)
            )
            call = self._check_type(
                harness, self._method, generated.number, given, generated=generated
            )
            if not (why := call.why_eager_refuses()):
                self._keep(generated)
                self._run(call)
                self._note_cost(point, time.monotonic() - started)
                return
            refusal = refusal or dataclasses.replace(generated, refusal=why)
        if refusal:
            self._keep(refusal)

    def _note_cost(self, point: Point | None, seconds: float) -> None:
        if lengths := self._lengths:
            elements = lengths.sizes.elements_at(point or lengths.example)[0]
            if elements >= self._elements:
                self._seconds, self._elements = seconds, elements

    def _keep(self, generated: GeneratedInput) -> None:
        self._record.generated += (generated,)
        self._number += 1

    def _planned(self, point: Point | None, variation: Variation) -> GeneratedInput:
        shapes: list[Any] = [tuple(getattr(each, "shape", ())) for each in self._example]
        sizes = {}
        if point and (lengths := self._lengths):
            shapes = lengths.sizes.shapes_at(point)
            moved = (
                e
                for e in lengths.sizes.symbols.values()
                if point[e.name] != lengths.example[e.name]
            )
            sizes = {each.axis: int(evaluated(each.length, point)) for each in moved}
        made = input_values.planned(self._names, self._example, shapes, variation)
        # The seed follows from the sizes, so that two runs of one model meet the same inputs.
        seed = sum(sizes.values()) if sizes else self._number
        return GeneratedInput(self._method, self._number, seed % 2**32, made, sizes)
