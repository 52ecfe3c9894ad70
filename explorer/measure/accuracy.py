"""Measures a quantised program's outputs against the float model's."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch.utils import _pytree as pytree

from explorer.backends.runtime import CannotRun
from explorer.capture.hooks import observing
from explorer.devices.device import RunFailed
from explorer.fx.programs import cloned, cloned_as_linked
from explorer.measure.harness import Harness
from explorer.quantize.accuracy import Comparison, metric_of
from explorer.record.measurements import OF_A_STEP
from explorer.sources.calls import flat_calls
from explorer.sources.float_model import FloatModel


class MethodAccuracy:
    """Compares one method of a quantised program with the float model, on held-out inputs.

    A language model is compared on its text, or on the steps that it was given too.
    """

    def __init__(self, harness: Harness, in_float: FloatModel, method: str) -> None:
        self._harness, self._record = harness, harness.record
        self._in_float, self._method = in_float, method
        self._metric = metric_of(harness.settings.metric)
        self._comparison = Comparison(method, harness.artefacts.programs[method])
        self._has_text = bool(harness.generation and harness.generation.passage)

    def counts(self, number: int) -> bool:
        """Whether the input of this number is one of those that the figures are from."""
        found = self._record.quantization
        is_held_out = not found or number in (found.held_out.get(self._method) or [number])
        return is_held_out and not self._has_text

    def add(self, number: int, wanted: list[Any], outputs: list[Any]) -> None:
        """Add the float model's and the program's outputs for this input, if it `counts`."""
        if self.counts(number) and len(wanted) == len(outputs):
            self._compare(wanted, outputs)

    def finish(self) -> None:
        """Run any text or steps, and record the figures."""
        # The sequence's own check reports a step that does not run.
        with (
            observing(self._record, "verify", "The accuracy against float"),
            contextlib.suppress(CannotRun, RunFailed),
        ):
            if self._has_text and not self._record.failure:
                self._on_the_text()
            elif self._comparison.has_logits and not self._record.failure:
                self._on_the_steps()
        if found := self._record.quantization:
            measured = (*found.measured, *self._comparison.rows())
            self._record.quantization = dataclasses.replace(found, measured=measured)

    def _compare(self, wanted: list[Any], outputs: list[Any], text: Any = None) -> None:
        with observing(self._record, "verify", "The accuracy against float"):
            self._comparison.add(wanted, outputs, text=text)
        if self._metric:
            with observing(self._record, "quantize", "Your metric"):
                self._comparison.score(self._metric, wanted, outputs)

    def _on_the_text(self) -> None:
        """Decode the text a token at a time, since the program gives only the last logits."""
        harness, generation = self._harness, self._harness.generation
        assert generation is not None
        assert generation.passage is not None
        passage = generation.passage()
        harness.stages.begin("verify", f"scoring {passage.ids.size(1)} tokens of text")
        steps = (
            generation.step(each.clone(), at) for at, each in enumerate(passage.ids.split(1, 1))
        )
        results = harness.run(flat_calls(harness.eager, steps))
        logits = torch.cat([each.outputs[0] for each in results], 1)
        self._compare([passage.logits], [logits], passage.ids)

    def _on_the_steps(self) -> None:
        harness, found, steps = self._harness, self._record.quantization, self._harness.steps
        # With fixed scales, there is no telling whether the steps calibrated the model.
        if not (steps and found) or found.is_static or harness.workload.steps_are_made_up:
            return
        results = harness.run(flat_calls(harness.eager, steps))
        with self._in_float.eager.in_sequence() as models:
            inputs = cloned_as_linked([step.inputs for step in steps])
            for step, (args, kwargs), result in zip(steps, inputs, results, strict=True):
                wanted = cloned(pytree.tree_leaves(models[step.method](*args, **kwargs)))
                if step.method == self._method:
                    self._compare(harness.as_emitted(step.method, wanted), result.outputs)
        held_out = {
            **found.held_out,
            self._method: (*found.held_out.get(self._method, ()), OF_A_STEP),
        }
        self._record.quantization = dataclasses.replace(found, held_out=held_out)
