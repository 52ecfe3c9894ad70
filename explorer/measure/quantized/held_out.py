"""Which inputs can show how accurate a quantised model is: real ones that did not calibrate it."""

from collections.abc import Collection, Sequence
from typing import Any

from explorer.fx.fingerprints import of_samples
from explorer.measure.generated.values import is_placeholder
from explorer.record.quantization import Unfit


def why_unfit(
    inputs: Sequence[Any], calibration: Collection[bytes] | None, *, example_is_made_up: bool
) -> list[Unfit | None]:
    """For the example and each check input. `calibration` is None where that was not seen."""

    def why(number: int, given: Any) -> Unfit | None:
        if is_placeholder(given) or (number == 0 and example_is_made_up):
            return "placeholder"
        if calibration is None:
            return "maybe_calibration" if number == 0 else None
        is_seen = calibration and any(each in calibration for each in of_samples(given))
        return "calibration" if is_seen else None

    return [why(number, given) for number, given in enumerate(inputs)]
