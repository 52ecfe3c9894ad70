"""A method's outputs against the float model's, over all of its inputs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import nodes, quantized, traits
from explorer.fx.programs import cloned, user_outputs
from explorer.measure.quantized.noise import Noise, channel_axes
from explorer.record.quantization import Accuracy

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
    rearranges = getattr(node.target, "is_view", False) or traits.moves_data(node)
    return rearranges or quantized.is_plumbing(node) or name in _KEEP_THE_BEST
