"""What quantising did to a model's layers and outputs.

SQNR is the signal-to-quantisation-noise ratio, in decibels. Higher is better.
"""

from dataclasses import dataclass, field
from typing import Literal

from explorer.record.graph import Site, Suggestion

SCHEMES = ("int8", "int8_dynamic", "8da4w")
DEFAULT_MIN_SQNR_DB = 20.0
# In nats a token: perplexity about doubles. docs/quantization.md has the measurements behind it.
DEFAULT_MAX_KL = 0.7
# Between these counts, only a KL divergence far from the limit decides.
_FEWEST_TOKENS, ENOUGH_TOKENS = 16, 100
TOP1 = "top1"
# Why an input cannot show how accurate a model is.
Unfit = Literal["calibration", "maybe_calibration", "placeholder"]
# Below this SQNR, a channel's error is about as large as its values.
LOST_DB = 3.0
# What shares one of a weight's scales: the tensor, an output channel, or a group of this size.
Grouping = Literal["tensor", "channel"] | int

# A program whose SQNR is this far under its quantised graph's has lost that in its backend.
BACKEND_LOSS_DB = 3.0


@dataclass(frozen=True)
class Peak:
    """A tensor's value of largest size, and its index. 95% of its non-zeros are within `usual`."""

    value: float
    at: tuple[int, ...]
    usual: float


@dataclass(frozen=True)
class Span:
    """The range of the float model's values at a layer's quantised input or output.

    Attributes:
        low, high: The values seen.
        limits: The range that the integers represent. None where the scale is chosen on each call.
        sqnr_db: The SQNR of this rounding alone.
        lost_share: The share of the channels whose SQNR is under `LOST_DB`.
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
    peak: Peak | None = None


@dataclass(frozen=True)
class Objection:
    """Why a backend does not support a layer's quantisation, and what to do about it."""

    why: str
    suggestion: Suggestion


@dataclass(frozen=True)
class Layer:
    """An op that has a weight or is quantised. Each SQNR is against the float model.

    Attributes:
        aten_ids: The op itself, then any activation fused with it and its quantise calls.
        reason: Why it is in float, if it is.
        kept_float: Whether the user asked for it to stay in float.
        weight_bytes: The weight's stored size, without its scales.
        dynamic: Whether its input's scale is chosen on each call.
        one_dynamic_scale: Whether eager uses one such scale per tensor, where a backend may use
            one per row.
        has_default_scales: Whether all of its static scales come from observers that saw no data.
        local_sqnr_db: The SQNR of its output, given the float model's input.
        accumulated_sqnr_db: The SQNR of its output in the quantised model.
        alone_sqnr_db: The SQNR of the model's worst output, when no other layer is quantised.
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
    weight_peak: Peak | None = None

    @property
    def is_static(self) -> bool:
        """Whether the layer's activations have a fixed scale, which calibration sets."""
        return self.quantized and not self.dynamic and "int" in (self.activation_dtype or "")

    @property
    def clipped_share(self) -> float | None:
        """The largest share of values that are clipped at any of its inputs and outputs."""
        return max((span.clipped_share for span in self.spans), default=None)


@dataclass(frozen=True)
class Accuracy:
    """How close one output is to the float model's, over a method's inputs.

    Attributes:
        sqnr_db: For rows of scores, the lower of the SQNRs with and without each row's mean.
        worst_channel: The axis and the position of the channel with the lowest SQNR.
        top1_agreement: For an integer output, the share of its values that are equal.
        metric: The user's metric, which scores all of the method's outputs together.
        kl, kl_error: For a language model's logits, the mean KL divergence from the float model's
            over so many `tokens`, in nats, and its standard error.
        perplexity, float_perplexity: Where the logits are of a known text.
    """

    method: str
    output: int
    inputs: int
    sqnr_db: float | None = None
    worst_channel_sqnr_db: float | None = None
    worst_channel: tuple[int, int] | None = None
    top1_agreement: float | None = None
    metric: float | None = None
    kl: float | None = None
    kl_error: float = 0.0
    tokens: int = 0
    perplexity: float | None = None
    float_perplexity: float | None = None

    def is_over(self, max_kl: float) -> bool | None:
        """Whether the KL divergence exceeds this. None with no logits, or too few to tell."""
        if self.kl is None or self.tokens < _FEWEST_TOKENS:
            return None
        is_clear = self.tokens >= ENOUGH_TOKENS or abs(self.kl - max_kl) > 3 * self.kl_error
        return self.kl > max_kl if is_clear else None


@dataclass(frozen=True)
class Recovery:
    """Modules to leave in float, their number of `layers`, and the accuracy that gives in eager."""

    modules: tuple[str, ...]
    layers: int
    sqnr_db: float
    metric: float | None = None
    kl: float | None = None

    @property
    def fix(self) -> str:
        """The name of the fix that leaves these modules in float."""
        return f"keep_float:{','.join(self.modules)}"


@dataclass(frozen=True)
class Quantization:
    """All that is known of a model's quantisation.

    Attributes:
        scheme: The name of the scheme, quantiser or config. Empty where it was not observed.
        has_float: Whether the float model is known. The program is then also timed against it.
        batches: The number of calibration batches. None where not observed, or not needed.
        on_example: Whether the example stood in for calibration data.
        simulated: The accuracy of the quantised graph in eager mode.
        measured: The accuracy of the emitted program.
        min_sqnr_db, min_metric, max_kl: The limits on the accuracy. None where one does not decide.
        kl_replaces_sqnr: Whether `min_sqnr_db` is only for outputs that are not logits.
        metric_name: `top1`, or empty for a function of the user's.
        held_out: By method, the numbers of the inputs that can show its accuracy. A method with
            none has its figures from all of its inputs, and they decide no claim.
        unfit: Why the other inputs cannot.
        recoveries: The fewest layers to leave in float to reach the minimum, then to gain more.
        caveat: Why some of the layers' figures are missing.
        peaks: The largest magnitude among the floats of each calibration batch.
        kept_integers: The integer arithmetic that was hidden from the user's own quantiser, which
            would have made floats of it.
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
    max_kl: float | None = None
    kl_replaces_sqnr: bool = False
    peaks: tuple[float, ...] = ()
    kept_integers: tuple[Site, ...] = ()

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
        """Whether every output's figures come from held-out inputs."""
        return all(map(self.is_held_out, self.accuracy))

    @property
    def lacks_evidence(self) -> bool:
        """Whether there are figures, but no held-out input or no score for a limit that was set."""
        lacks_score = self.min_metric is not None and worst_metric(self.accuracy) is None
        return bool(self.accuracy) and (lacks_score or self.lacks_tokens or not self.can_be_judged)

    @property
    def lacks_tokens(self) -> bool:
        """Whether there is a `max_kl`, and too few logits to hold to it."""
        if self.max_kl is None:
            return False
        verdicts = [each.is_over(self.max_kl) for each in self.accuracy if each.kl is not None]
        return not verdicts or None in verdicts

    def judged_by_sqnr(self, outputs: tuple[Accuracy, ...]) -> tuple[Accuracy, ...]:
        """The outputs to which `min_sqnr_db` applies."""
        return tuple(each for each in outputs if each.kl is None or not self.kl_replaces_sqnr)

    def misses_kl(self, outputs: tuple[Accuracy, ...]) -> bool:
        """Whether any of these outputs is over `max_kl`."""
        return self.max_kl is not None and any(each.is_over(self.max_kl) for each in outputs)

    def misses_sqnr(self, outputs: tuple[Accuracy, ...]) -> bool:
        """Whether any of these outputs is under `min_sqnr_db`."""
        sqnr = worst_sqnr(self.judged_by_sqnr(outputs))
        return sqnr is not None and self.min_sqnr_db is not None and sqnr < self.min_sqnr_db

    def misses_metric(self, outputs: tuple[Accuracy, ...]) -> bool:
        """Whether any of these outputs is under `min_metric`."""
        metric = worst_metric(outputs)
        return metric is not None and self.min_metric is not None and metric < self.min_metric

    def misses(self, outputs: tuple[Accuracy, ...]) -> bool:
        """Whether any of these outputs misses any of the limits."""
        return self.misses_sqnr(outputs) or self.misses_metric(outputs) or self.misses_kl(outputs)

    def lost_channel(self, outputs: tuple[Accuracy, ...]) -> Accuracy | None:
        """The first output with a channel under both `LOST_DB` and `min_sqnr_db`, if any."""
        if self.min_sqnr_db is None:
            return None
        for each in self.judged_by_sqnr(outputs):
            sqnr = each.worst_channel_sqnr_db
            is_lost = sqnr is not None and sqnr < min(LOST_DB, self.min_sqnr_db)
            if is_lost and each.worst_channel and each.sqnr_db is not None:
                return each
        return None

    def falls_short(self, outputs: tuple[Accuracy, ...]) -> bool:
        """Whether these outputs miss a limit, or have lost a channel."""
        return self.misses(outputs) or self.lost_channel(outputs) is not None

    @property
    def accuracy(self) -> tuple[Accuracy, ...]:
        """The program's measured figures, or else those simulated in eager."""
        return self.measured or self.simulated

    @property
    def conclusive(self) -> tuple[Accuracy, ...]:
        """The figures that can prove a loss: not eager's, where a backend may do better."""
        may_do_better = any(layer.one_dynamic_scale for layer in self.layers)
        return self.measured if may_do_better else self.accuracy

    @property
    def is_static(self) -> bool:
        """Whether any activation has a fixed scale, which calibration sets."""
        return any(layer.is_static for layer in self.layers)


def worst_metric(outputs: tuple[Accuracy, ...]) -> float | None:
    """The lowest metric among these outputs, or None if none has one."""
    return min((each.metric for each in outputs if each.metric is not None), default=None)


def worst_logits(outputs: tuple[Accuracy, ...]) -> Accuracy | None:
    """The output with the largest KL divergence, or None if none is a language model's logits."""
    known = (each for each in outputs if each.kl is not None)
    return max(known, key=lambda each: each.kl or 0, default=None)


def worst_sqnr(outputs: tuple[Accuracy, ...]) -> float | None:
    """The lowest SQNR among these outputs, or None if none has one."""
    return min((each.sqnr_db for each in outputs if each.sqnr_db is not None), default=None)
