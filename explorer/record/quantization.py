"""What quantising did to a model: to each layer, and to its outputs."""

from dataclasses import dataclass, field
from typing import Literal

from explorer.record.graph import Suggestion

SCHEMES = ("int8", "int8_dynamic", "8da4w")
DEFAULT_MIN_SQNR_DB = 20.0
TOP1 = "top1"
# Why an input cannot show how accurate a model is.
Unfit = Literal["calibration", "maybe_calibration", "placeholder"]
# Below this a channel's error is about as large as its values.
LOST_DB = 3.0
# What shares one of a weight's scales: all of it, an output channel, or a group of this many.
Grouping = Literal["tensor", "channel"] | int


@dataclass(frozen=True)
class Span:
    """The float model's values where a layer's input or output is rounded.

    Attributes:
        low, high: The values seen.
        limits: What the integers can stand for. None where the scale is chosen on each call.
        sqnr_db: Of this rounding alone.
        lost_share: The share of the channels that it leaves nothing of.
        edges, counts: A histogram of the first input, in equal bins between the two edges.
    """

    role: Literal["input", "output"]
    low: float
    high: float
    limits: tuple[float, float] | None
    clipped_share: float
    sqnr_db: float | None
    lost_share: float
    is_model_input: bool
    edges: tuple[float, float]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Objection:
    """Why a backend did not take a layer as it was quantised, and what it takes."""

    why: str
    suggestion: Suggestion


@dataclass(frozen=True)
class Layer:
    """An op that has a weight or is quantised. Each SQNR is against the float model.

    Attributes:
        aten_ids: The op itself, then any activation fused with it and its quantise calls.
        reason: Why it is in float, if it is.
        kept_float: The user asked for that.
        weight_bytes: As it is stored, without its scales.
        dynamic: Its input's scale is chosen on each call.
        one_dynamic_scale: In eager that is one for all of it. A backend may choose one a row.
        has_default_scales: Each of its fixed scales is that of an observer that saw nothing.
        local_sqnr_db: Of its output, given the float model's input.
        accumulated_sqnr_db: Of its output in the quantised model.
        alone_sqnr_db: Of the model's worst output, when no other layer is quantised.
    """

    aten_ids: tuple[int, ...]
    quantized: bool
    reason: str = ""
    kept_float: bool = False
    weight_name: str | None = None
    weight_bytes: int = 0
    weight_dtype: str | None = None
    activation_dtype: str | None = None
    grouping: Grouping | None = None
    dynamic: bool = False
    one_dynamic_scale: bool = False
    has_default_scales: bool = False
    weight_sqnr_db: float | None = None
    weight_lost_share: float = 0.0
    local_sqnr_db: float | None = None
    accumulated_sqnr_db: float | None = None
    alone_sqnr_db: float | None = None
    spans: tuple[Span, ...] = ()
    objection: Objection | None = None

    @property
    def is_static(self) -> bool:
        return self.quantized and not self.dynamic and "int" in (self.activation_dtype or "")

    @property
    def clipped_share(self) -> float | None:
        return max((span.clipped_share for span in self.spans), default=None)


@dataclass(frozen=True)
class Accuracy:
    """One output against the float model's, over a method's inputs.

    Attributes:
        sqnr_db: For rows of scores, the lower of that with and without each row's mean.
        worst_channel: Its axis and its position.
        top1_agreement: For an integer output, the share of its values that are equal.
        metric: The user's, which is of all the method's outputs.
    """

    method: str
    output: int
    inputs: int
    sqnr_db: float | None = None
    worst_channel_sqnr_db: float | None = None
    worst_channel: tuple[int, int] | None = None
    top1_agreement: float | None = None
    metric: float | None = None


@dataclass(frozen=True)
class Recovery:
    """Modules to leave in float, which hold so many `layers`, and what that gives in eager."""

    modules: tuple[str, ...]
    layers: int
    sqnr_db: float
    metric: float | None = None

    @property
    def fix(self) -> str:
        return f"keep_float:{','.join(self.modules)}"


@dataclass(frozen=True)
class Quantization:
    """All that is known of a model's quantisation.

    Attributes:
        scheme: Its name, or its quantiser's or config's. Empty where it was not seen.
        has_float: The float model is known. It is then also what the program is timed against.
        batches: How many calibrated it. None where that was not seen, or none is needed.
        on_example: The example stood in for calibration data.
        simulated: The quantised graph in eager mode.
        measured: The emitted program.
        min_sqnr_db, min_metric: What the accuracy must reach. None where that does not decide.
        metric_name: `top1`, or empty for a function of the user's.
        held_out: By method, the numbers of the inputs that can show its accuracy. A method with
            none has its figures from all of its inputs, and they decide no claim.
        unfit: Why the other inputs cannot.
        recoveries: The fewest layers that reach the minimum, then those for a further step.
        caveat: Why some of the layers' figures are missing.
    """

    scheme: str = ""
    min_sqnr_db: float | None = DEFAULT_MIN_SQNR_DB
    has_float: bool = False
    batches: int | None = None
    on_example: bool = False
    layers: tuple[Layer, ...] = ()
    simulated: tuple[Accuracy, ...] = ()
    measured: tuple[Accuracy, ...] = ()
    recoveries: tuple[Recovery, ...] = ()
    caveat: str = ""
    weight_names: dict[str, str] = field(default_factory=dict)
    min_metric: float | None = None
    metric_name: str = ""
    held_out: dict[str, tuple[int, ...]] = field(default_factory=dict)
    unfit: tuple[Unfit, ...] = ()

    def is_held_out(self, output: Accuracy) -> bool:
        """Whether this figure is from real inputs that did not calibrate the model."""
        # A run that was saved without `held_out` says only whether the example calibrated it.
        is_only_the_example = self.is_static and self.on_example and output.inputs == 1
        return bool(self.held_out.get(output.method, not is_only_the_example))

    @property
    def input_count(self) -> int:
        """How many inputs the figures are from."""
        return sum({each.method: each.inputs for each in self.accuracy}.values())

    @property
    def can_be_judged(self) -> bool:
        return all(map(self.is_held_out, self.accuracy))

    @property
    def lacks_evidence(self) -> bool:
        """Whether it was measured, and has no held-out input or not the score that is needed."""
        lacks_score = self.min_metric is not None and worst_metric(self.accuracy) is None
        return bool(self.accuracy) and (lacks_score or not self.can_be_judged)

    def misses_sqnr(self, outputs: tuple[Accuracy, ...]) -> bool:
        sqnr = worst_sqnr(outputs)
        return sqnr is not None and self.min_sqnr_db is not None and sqnr < self.min_sqnr_db

    def misses_metric(self, outputs: tuple[Accuracy, ...]) -> bool:
        metric = worst_metric(outputs)
        return metric is not None and self.min_metric is not None and metric < self.min_metric

    def misses(self, outputs: tuple[Accuracy, ...]) -> bool:
        return self.misses_sqnr(outputs) or self.misses_metric(outputs)

    @property
    def accuracy(self) -> tuple[Accuracy, ...]:
        return self.measured or self.simulated

    @property
    def conclusive(self) -> tuple[Accuracy, ...]:
        """The figures that can show a loss. Eager's cannot, where a backend may do better."""
        may_do_better = any(layer.one_dynamic_scale for layer in self.layers)
        return self.measured if may_do_better else self.accuracy

    @property
    def is_static(self) -> bool:
        """Whether any activation has a fixed scale, which calibration sets."""
        return any(layer.is_static for layer in self.layers)


def worst_metric(outputs: tuple[Accuracy, ...]) -> float | None:
    return min((each.metric for each in outputs if each.metric is not None), default=None)


def worst_sqnr(outputs: tuple[Accuracy, ...]) -> float | None:
    return min((each.sqnr_db for each in outputs if each.sqnr_db is not None), default=None)
