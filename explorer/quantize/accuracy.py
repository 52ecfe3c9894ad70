"""Measures the outputs of a quantised model against those of the float model.

The main figure is the signal-to-quantisation-noise ratio (SQNR), in dB. Higher is better.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import nodes, quantized
from explorer.fx.fingerprints import of_samples
from explorer.fx.programs import cloned, user_outputs
from explorer.quantize.logits import Divergence, vocabularies
from explorer.record.quantization import LOST_DB, Accuracy, Peak, Unfit
from explorer.sources.input_values import is_placeholder

# The SQNRs that stand for no error at all, and for NaN.
BEST_DB, _WORST_DB = 150.0, -100.0
# With fewer values, a channel can be near zero by chance.
_FEWEST_VALUES = 16
# Larger values are a mask's stand-in for infinity, and would be all of the signal.
_MASK = 1e8
_SAMPLE_STRIDE = 31
# Scores the quantised outputs (second) against the float ones (first). Higher is better.
Metric = Callable[[Any, Any], Any]
# The ops that compute class scores.
_CLASSIFIERS = ("linear", "addmm", "mm", "matmul", "conv1d", "conv2d", "convolution")
# These may follow a classifier, if their other operand is the same for every row.
_SHIFTS = ("add", "sub", "mul", "div")
# A convolutional head's scores are pooled over the picture.
_POOLS = ("mean", "adaptive_avg_pool2d", "avg_pool2d", "relu")
# These do not change which score is highest.
_SQUASH = ("softmax", "_softmax", "sigmoid")
_KEEP_THE_BEST = (*_SQUASH, "log_softmax", "_log_softmax", "dropout", "to")


def _decibels(signal: float, noise: float) -> float | None:
    """The SQNR for these sums of squares, or None if both are zero."""
    if not noise:
        return BEST_DB if signal else None
    if not signal or not math.isfinite(noise):
        return _WORST_DB
    return max(_WORST_DB, min(BEST_DB, 10 * math.log10(signal / noise)))


def _total(squares: torch.Tensor) -> float:
    """Torch sums in a tree, which is exact enough. Float64 would take a copy, for range alone."""
    total = float(squares.sum())
    return total if math.isfinite(total) else float(squares.sum(dtype=torch.float64))


def peak_of(tensor: torch.Tensor) -> Peak | None:
    """The tensor's value of largest size, other than a mask's; None for a tensor of zeros."""
    sizes = tensor.detach().float().abs()
    sizes = sizes.where(sizes < _MASK, 0).flatten()
    if not (count := int(sizes.count_nonzero())):
        return None
    at = tuple(map(int, numpy.unravel_index(sizes.numpy().argmax(), tensor.shape)))
    # A stride that is prime samples every channel alike.
    sample = sizes[::_SAMPLE_STRIDE]
    if count <= _SAMPLE_STRIDE**3 or not sample.any():
        sample = sizes
    sample = sample[sample > 0]
    usual = sample.kthvalue(math.ceil(0.95 * len(sample))).values
    return Peak(float(tensor.detach()[at]), at, float(usual))


def channel_axes(value: torch.Tensor) -> set[int]:
    """The axes that may hold a tensor's channels: axis 1, or either of a sequence's last two."""
    return {1, 2} if value.dim() == 3 else {1} & set(range(value.dim()))


class Noise:
    """Accumulates signal and error over many tensors, to give their SQNR overall and by channel."""

    def __init__(self) -> None:
        self._signal = self._noise = 0.0
        self._centred: Noise | None = None
        # By axis and length: for each channel its signal, noise, non-zero values and all values.
        self._channels: dict[tuple[int, int], torch.Tensor] = {}

    def add(self, wanted: torch.Tensor, got: torch.Tensor, axes: set[int] | None = None) -> None:
        """Add an exact tensor and its approximation. Channels are tracked along each of `axes`."""
        if wanted.shape != got.shape:
            self._signal, self._noise = self._signal + 1, math.inf
            return
        signal, noise = wanted.float().square(), (got.float() - wanted.float()).square_()
        if wanted.numel() and not signal.max() < _MASK**2:
            is_mask = ~(wanted.abs() < _MASK)
            signal, noise = signal.masked_fill_(is_mask, 0), noise.masked_fill_(is_mask, 0)
        self._signal += _total(signal)
        self._noise += _total(noise)
        for axis in axes if axes and wanted.numel() else ():
            others = [each for each in range(wanted.dim()) if each != axis]
            sums = [each.sum(others).double() for each in (signal, noise, signal.sign())]
            sums.append(torch.full_like(sums[0], wanted.numel() // wanted.shape[axis]))
            key = (axis, wanted.shape[axis])
            self._channels[key] = self._channels.get(key, 0) + torch.stack(sums)

    def add_centred(self, wanted: torch.Tensor, got: torch.Tensor) -> None:
        """Also count these rows of scores with their means removed, as an offset picks no class."""
        if wanted.shape != got.shape:
            return
        real = wanted.abs() < _MASK

        def centred(rows: torch.Tensor) -> torch.Tensor:
            kept = rows.float().where(real, 0)
            return (kept - kept.sum(-1, keepdim=True) / real.sum(-1, keepdim=True)).where(real, 0)

        self._centred = self._centred or Noise()
        self._centred.add(centred(wanted), centred(got))

    @property
    def sqnr_db(self) -> float | None:
        """The SQNR so far, or that of the centred scores if it is lower."""
        whole = _decibels(self._signal, self._noise)
        centred = self._centred.sqnr_db if self._centred and self._centred._signal else None
        return whole if whole is None or centred is None else min(whole, centred)

    def _by_channel(self) -> list[tuple[int, torch.Tensor]]:
        """Each axis with its channels' SQNRs. A mostly zero channel, as after a ReLU, has NaN."""
        found = []
        for (axis, _), (signal, noise, non_zero, count) in self._channels.items():
            sqnr = (10 * (signal / noise).log10()).nan_to_num(_WORST_DB).clamp(_WORST_DB, BEST_DB)
            is_telling = (count >= _FEWEST_VALUES) & (2 * non_zero > count)
            if is_telling.any():
                found.append((axis, sqnr.where(is_telling, math.nan)))
        return found

    def worst_channel(self) -> tuple[float, tuple[int, int]] | None:
        """The lowest SQNR of any channel, with that channel's axis and index."""
        lowest = ((axis, each.nan_to_num(math.inf).min(0)) for axis, each in self._by_channel())
        return min(((float(low), (axis, int(at))) for axis, (low, at) in lowest), default=None)

    def lost_share(self) -> float:
        """The share of channels whose signal is lost in the error, on the worst axis."""
        shares = (float((sqnr < LOST_DB).float().mean()) for _, sqnr in self._by_channel())
        return max(shares, default=0.0)


def why_unfit(
    inputs: Sequence[Any], calibration: Collection[bytes] | None, *, example_is_made_up: bool
) -> list[Unfit | None]:
    """For each input, why it cannot show a loss of accuracy, or None if it can.

    `inputs` start with the example. `calibration` holds the digests of the calibration samples, or
    is None if calibration was not seen.
    """

    def why(number: int, given: Any) -> Unfit | None:
        if is_placeholder(given) or (number == 0 and example_is_made_up):
            return "placeholder"
        if calibration is None:
            return "maybe_calibration" if number == 0 else None
        is_seen = calibration and any(each in calibration for each in of_samples(given))
        return "calibration" if is_seen else None

    return [why(number, given) for number, given in enumerate(inputs)]


def top1(in_float: Any, outputs: Any) -> float:
    """The share of the first output's top-1 predictions that agree with the float model's."""
    wanted, got = (nodes.tensors(each)[0] for each in (in_float, outputs))
    if wanted.is_floating_point():
        wanted, got = wanted.argmax(-1), got.argmax(-1)
    return float((wanted == got).float().mean())


def metric_of(given: Metric | str | None) -> Metric | None:
    """The function for the `metric` argument, which may be the name `top1`."""
    return top1 if isinstance(given, str) else given


class Comparison:
    """Accumulates one method's errors and scores against the float model, input by input."""

    def __init__(self, method: str, program: ExportedProgram) -> None:
        self._method, self._program = method, program
        self._has_classes = list(map(_scores_classes, outputs := user_outputs(program)))
        sizes = vocabularies(program)
        self._logits = {
            at: Divergence() for at, each in enumerate(outputs) if _is_logits(each, sizes)
        }
        self._noise: dict[int, Noise] = defaultdict(Noise)
        # By output: how many answers agree, and how many there are.
        self._answers: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        self._scores: list[float] = []
        self._inputs = 0

    @property
    def has_logits(self) -> bool:
        """Whether an output is a language model's scores for its next token."""
        return bool(self._logits)

    def add(
        self,
        in_float: list[Any],
        outputs: list[Any],
        *,
        by_channel: bool = True,
        text: torch.Tensor | None = None,
    ) -> None:
        """Add one input's flat outputs from the float model and from the quantised one.

        With `text`, the first output is a language model's logits after each of those tokens.
        """
        self._inputs += 1
        if text is not None:
            self._logits.setdefault(0, Divergence())
            self._has_classes[0] = True
        for at, (wanted, got) in enumerate(zip(in_float, outputs, strict=True)):
            if not (isinstance(wanted, torch.Tensor) and isinstance(got, torch.Tensor)):
                continue
            if wanted.is_floating_point():
                self._noise[at].add(
                    wanted,
                    got,
                    channel_axes(wanted) if by_channel and at not in self._logits else None,
                )
            if wanted.shape != got.shape:
                continue
            if at in self._logits:
                self._logits[at].add(wanted, got, text)
            if self._has_classes[at]:
                self._noise[at].add_centred(wanted, got)
                self._count(at, wanted.argmax(-1) == got.argmax(-1))
            elif not (wanted.is_floating_point() or wanted.is_complex()):
                self._count(at, wanted == got)

    def _count(self, at: int, agree: torch.Tensor) -> None:
        self._answers[at][0] += int(agree.sum())
        self._answers[at][1] += agree.numel()

    def score(self, metric: Metric, in_float: list[Any], outputs: list[Any]) -> None:
        """Apply the metric to one input's flat outputs, and keep its score."""
        spec = self._program.call_spec.out_spec
        pair = (pytree.tree_unflatten(cloned(each), spec) for each in (in_float, outputs))
        if not math.isfinite(score := float(metric(*pair))):
            raise ValueError(f"it gave {score}")
        self._scores.append(score)

    @property
    def metric(self) -> float | None:
        """The mean of the scores so far, if there are any."""
        return statistics.fmean(self._scores) if self._scores else None

    def rows(self) -> tuple[Accuracy, ...]:
        """The accuracy of each output, over all inputs so far."""
        found = []
        for at in sorted({*self._noise, *self._answers}):
            worst_db, worst = self._noise[at].worst_channel() or (None, None)
            agreeing, answers = self._answers[at]
            row = Accuracy(
                method=self._method,
                output=at,
                inputs=self._inputs,
                sqnr_db=self._noise[at].sqnr_db,
                worst_channel_sqnr_db=worst_db,
                worst_channel=worst,
                top1_agreement=agreeing / answers if answers else None,
                metric=self.metric,
                **(self._logits[at].figures() if at in self._logits else {}),
            )
            found.append(row)
        return tuple(found)


def _is_logits(output: Any, sizes: Collection[int]) -> bool:
    """Whether an output scores each token of a vocabulary of one of these sizes."""
    if not sizes or not _scores_classes(output, _SQUASH):
        return False
    return (nodes.first_output(output)[0] or (0,))[-1] in sizes


def _scores_classes(output: Any, barred: Collection[str] = ()) -> bool:
    """Whether an output looks like class scores: a row, or one for each token, from a product.

    No op that is `barred` may follow the product.
    """
    shape, dtype = nodes.first_output(output) if isinstance(output, Node) else (None, None)
    if not shape or len(shape) > 3 or shape[-1] == 1 or "float" not in (dtype or ""):
        return False
    node = output
    while node.op == "call_function" and node.all_input_nodes and _keeps_the_best(node, len(shape)):
        if quantized.short_name(node) in barred:
            return False
        node = node.all_input_nodes[0]
    name = quantized.short_name(node) if node.op == "call_function" else ""
    return name in _CLASSIFIERS and (len(shape) < 3 or not name.startswith("conv"))


def _keeps_the_best(node: Node, rank: int) -> bool:
    """Whether an op may stand between a classifier's product and its scores."""
    name = quantized.short_name(node)
    if name in _SHIFTS:
        return all(len(nodes.first_output(each)[0] or ()) <= 1 for each in node.all_input_nodes[1:])
    if name in _POOLS:
        return rank == 2 and len(nodes.first_output(node.all_input_nodes[0])[0] or ()) == 4
    rearranges = getattr(node.target, "is_view", False) or nodes.moves_data(node)
    return rearranges or quantized.is_plumbing(node) or name in _KEEP_THE_BEST
