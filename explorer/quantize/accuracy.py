"""Measures the outputs of a quantised model against those of its float form."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import nodes, quantized
from explorer.fx.fingerprints import of_samples
from explorer.fx.programs import cloned, user_outputs
from explorer.record.quantization import LOST_DB, Accuracy, Unfit
from explorer.sources.input_values import is_placeholder

# These stand for no error at all, and for NaN.
BEST_DB, _WORST_DB = 150.0, -100.0
# With fewer values, a channel can be near zero by chance.
_FEWEST_VALUES = 16
# A mask's stand-in for infinity would be all of the signal.
_MASK = 1e8


def decibels(signal: float, noise: float) -> float | None:
    if not noise:
        return BEST_DB if signal else None
    if not signal or not math.isfinite(noise):
        return _WORST_DB
    return max(_WORST_DB, min(BEST_DB, 10 * math.log10(signal / noise)))


def channel_axes(value: torch.Tensor) -> set[int]:
    """A sequence's channels may be on either of its two axes."""
    return {1, 2} if value.dim() == 3 else {1} & set(range(value.dim()))


class Noise:
    def __init__(self) -> None:
        self._signal = self._noise = 0.0
        self._centred: Noise | None = None
        # By axis and length: for each channel its signal, noise, non-zero values and all values.
        self._channels: dict[tuple[int, int], torch.Tensor] = {}

    def add(self, wanted: torch.Tensor, got: torch.Tensor, axes: set[int] | None = None) -> None:
        """Channels are followed along `axes`."""
        if wanted.shape != got.shape:
            self._signal, self._noise = self._signal + 1, math.inf
            return
        real = wanted.abs() < _MASK
        signal = wanted.float().where(real, 0).square()
        noise = (got.float() - wanted.float()).where(real, 0).square()
        self._signal += float(signal.sum(dtype=torch.float64))
        self._noise += float(noise.sum(dtype=torch.float64))
        for axis in axes if axes and wanted.numel() else ():
            others = [each for each in range(wanted.dim()) if each != axis]
            sums = [each.sum(others, dtype=torch.float64) for each in (signal, noise, signal > 0)]
            sums.append(torch.full_like(sums[0], wanted.numel() // wanted.shape[axis]))
            key = (axis, wanted.shape[axis])
            self._channels[key] = self._channels.get(key, 0) + torch.stack(sums)

    def add_centred(self, wanted: torch.Tensor, got: torch.Tensor) -> None:
        """Also count these rows of scores without their means, which choose no answer."""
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
        whole = decibels(self._signal, self._noise)
        centred = self._centred.sqnr_db if self._centred and self._centred._signal else None
        return whole if whole is None or centred is None else min(whole, centred)

    def _by_channel(self) -> list[tuple[int, torch.Tensor]]:
        """Each axis with its channels' SQNR. One that is mostly zero, as after a ReLU, has NaN."""
        found = []
        for (axis, _), (signal, noise, non_zero, count) in self._channels.items():
            sqnr = (10 * (signal / noise).log10()).nan_to_num(_WORST_DB).clamp(_WORST_DB, BEST_DB)
            is_telling = (count >= _FEWEST_VALUES) & (2 * non_zero > count)
            if is_telling.any():
                found.append((axis, sqnr.where(is_telling, math.nan)))
        return found

    def worst_channel(self) -> tuple[float, tuple[int, int]] | None:
        """Its SQNR, and its axis and position."""
        lowest = ((axis, each.nan_to_num(math.inf).min(0)) for axis, each in self._by_channel())
        return min(((float(low), (axis, int(at))) for axis, (low, at) in lowest), default=None)

    def lost_share(self) -> float:
        shares = (float((sqnr < LOST_DB).float().mean()) for _, sqnr in self._by_channel())
        return max(shares, default=0.0)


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


# Of the float outputs and the quantised ones, each as the model returns them. Higher is better.
Metric = Callable[[Any, Any], Any]
_CLASSIFIERS = ("linear", "addmm", "mm", "matmul", "conv1d", "conv2d", "convolution")
# These keep it too, where their other operand is the same for every row.
_SHIFTS = ("add", "sub", "mul", "div")
# A convolutional head's scores are pooled over the picture.
_POOLS = ("mean", "adaptive_avg_pool2d", "avg_pool2d", "relu")
_KEEP_THE_BEST = ("softmax", "_softmax", "log_softmax", "_log_softmax", "sigmoid", "dropout", "to")


def top1(in_float: Any, outputs: Any) -> float:
    """The share of the first output's answers that are the float model's."""
    wanted, got = (nodes.tensors(each)[0] for each in (in_float, outputs))
    if wanted.is_floating_point():
        wanted, got = wanted.argmax(-1), got.argmax(-1)
    return float((wanted == got).float().mean())


def metric_of(given: Metric | str | None) -> Metric | None:
    return top1 if isinstance(given, str) else given


class Comparison:
    """Sums one method's errors and scores, input by input."""

    def __init__(self, method: str, program: ExportedProgram) -> None:
        self._method, self._program = method, program
        self._has_classes = list(map(_scores_classes, user_outputs(program)))
        self._noise: dict[int, Noise] = defaultdict(Noise)
        # By output: how many answers agree, and how many there are.
        self._answers: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        self._scores: list[float] = []
        self._inputs = 0

    def add(self, in_float: list[Any], outputs: list[Any], *, by_channel: bool = True) -> None:
        self._inputs += 1
        for at, (wanted, got) in enumerate(zip(in_float, outputs, strict=True)):
            if not (isinstance(wanted, torch.Tensor) and isinstance(got, torch.Tensor)):
                continue
            if wanted.is_floating_point():
                self._noise[at].add(wanted, got, channel_axes(wanted) if by_channel else None)
            if wanted.shape != got.shape:
                continue
            if self._has_classes[at]:
                self._noise[at].add_centred(wanted, got)
                self._count(at, wanted.argmax(-1) == got.argmax(-1))
            elif not (wanted.is_floating_point() or wanted.is_complex()):
                self._count(at, wanted == got)

    def _count(self, at: int, agree: torch.Tensor) -> None:
        self._answers[at][0] += int(agree.sum())
        self._answers[at][1] += agree.numel()

    def score(self, metric: Metric, in_float: list[Any], outputs: list[Any]) -> None:
        spec = self._program.call_spec.out_spec
        pair = (pytree.tree_unflatten(cloned(each), spec) for each in (in_float, outputs))
        if not math.isfinite(score := float(metric(*pair))):
            raise ValueError(f"it gave {score}")
        self._scores.append(score)

    @property
    def metric(self) -> float | None:
        return statistics.fmean(self._scores) if self._scores else None

    def rows(self) -> tuple[Accuracy, ...]:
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
            )
            found.append(row)
        return tuple(found)


def _scores_classes(output: Any) -> bool:
    """Whether it is a row of scores, or one for each token, straight from a product."""
    shape, dtype = nodes.first_output(output) if isinstance(output, Node) else (None, None)
    if not shape or len(shape) > 3 or shape[-1] == 1 or "float" not in (dtype or ""):
        return False
    node = output
    while node.op == "call_function" and node.all_input_nodes and _keeps_the_best(node, len(shape)):
        node = node.all_input_nodes[0]
    name = quantized.short_name(node) if node.op == "call_function" else ""
    return name in _CLASSIFIERS and (len(shape) < 3 or not name.startswith("conv"))


def _keeps_the_best(node: Node, rank: int) -> bool:
    name = quantized.short_name(node)
    if name in _SHIFTS:
        return all(len(nodes.first_output(each)[0] or ()) <= 1 for each in node.all_input_nodes[1:])
    if name in _POOLS:
        return rank == 2 and len(nodes.first_output(node.all_input_nodes[0])[0] or ()) == 4
    rearranges = getattr(node.target, "is_view", False) or nodes.moves_data(node)
    return rearranges or quantized.is_plumbing(node) or name in _KEEP_THE_BEST
