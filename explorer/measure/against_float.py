"""The emitted program's outputs against the float model's, as `verify` gets them."""

import dataclasses
from typing import Any

from explorer.capture.hooks import observing
from explorer.measure.harness import Harness
from explorer.quantize.accuracy import Comparison, metric_of


class AgainstFloat:
    """For one method. It does nothing where no float form is known."""

    def __init__(self, harness: Harness, method: str) -> None:
        self._record, self._in_float, self._method = harness.record, harness.in_float, method
        self._metric, self._as_emitted = metric_of(harness.settings.metric), harness.as_emitted
        self._comparison = Comparison(method, harness.artefacts.programs[method])

    def add(self, number: int, outputs: list[Any] | None) -> None:
        found = self._record.quantization
        if found and number not in (found.held_out.get(self._method) or [number]):
            return
        wanted = self._in_float and self._in_float.outputs(self._method, number)
        if not (wanted and outputs and len(wanted) == len(outputs)):
            return
        wanted = self._as_emitted(self._method, wanted)
        with observing(self._record, "verify", "The accuracy against float"):
            self._comparison.add(wanted, outputs)
        if self._metric:
            with observing(self._record, "quantize", "Your metric"):
                self._comparison.score(self._metric, wanted, outputs)

    def record(self) -> None:
        if found := self._record.quantization:
            measured = (*found.measured, *self._comparison.rows())
            self._record.quantization = dataclasses.replace(found, measured=measured)
