"""Measures each layer's own error, the error accumulated up to it, and what its ranges clip."""

import dataclasses
import math
from typing import Any, Literal

import torch
from torch.fx import Node

from explorer.fx import quantized
from explorer.fx.programs import user_inputs
from explorer.quantize.accuracy import Noise, channel_axes, peak_of
from explorer.quantize.fake_quant import FakeQuantGraph, GraphRun
from explorer.quantize.schemes import quant_params
from explorer.record.quantization import Layer, Peak, Span

_BINS = 48


class _Rounding:
    """Accumulates the range, clipping and error of the values at one dequantise node."""

    def __init__(
        self, fake_quant: FakeQuantGraph, node: Node, role: Literal["input", "output"]
    ) -> None:
        scheme, quantize = quant_params(fake_quant, node), quantized.quantizer_of(node)
        self._role, self._limits, self._noise = role, scheme.limits, Noise()
        # A symmetric range ends just half a step short of its peak, which is not clipping.
        self._half_step = 0.501 * float(scheme.scale) if scheme.limits else 0.0  # type: ignore[arg-type]
        self._is_model_input = bool(
            quantize and quantize.args[0] in user_inputs(fake_quant.program)
        )
        self._low, self._high = math.inf, -math.inf
        self._clipped = self._count = 0
        self._peak: Peak | None = None
        self._edges, self._counts = (0.0, 0.0), ()  # type: tuple[float, float], tuple[int, ...]

    def add(self, exact: torch.Tensor, rounded: torch.Tensor) -> None:
        finite = (exact if exact.sum().isfinite() else exact[exact.isfinite()]).float()
        if not finite.numel():
            return
        self._noise.add(exact, rounded, channel_axes(exact))
        low, high = map(float, finite.aminmax())
        if self._peak is None or max(-low, high) > max(-self._low, self._high):
            self._peak = peak_of(exact)
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._count += finite.numel()
        if self._limits and not self._limits[0] <= low <= high <= self._limits[1]:
            least, most = self._limits[0] - self._half_step, self._limits[1] + self._half_step
            self._clipped += int(((finite < least) | (finite > most)).sum())
        if not self._counts:
            self._edges = (low, high if high > low else low + 1)
            counts = torch.histc(finite.double(), _BINS, *self._edges)
            self._counts = tuple(counts.long().tolist())

    def spans(self) -> list[Span]:
        if not self._count:
            return []
        span = Span(
            role=self._role,
            low=self._low,
            high=self._high,
            limits=self._limits,
            clipped_share=self._clipped / self._count,
            sqnr_db=self._noise.sqnr_db,
            lost_share=self._noise.lost_share(),
            is_model_input=self._is_model_input,
            edges=self._edges,
            counts=self._counts,
            peak=self._peak,
        )
        return [span]


class LayerErrors:
    """Accumulates the errors of a fake-quantised graph's layers over many inputs."""

    def __init__(self, fake_quant: FakeQuantGraph) -> None:
        self._graph = fake_quant
        self._local = [Noise() for _ in fake_quant.layers]
        self._accumulated = [Noise() for _ in fake_quant.layers]
        self._inputs = [
            {node: _Rounding(fake_quant, node, "input") for node in layer.rounded_inputs}
            for layer in fake_quant.layers
        ]
        self._outputs = {
            at: _Rounding(fake_quant, layer.rounded_output, "output")
            for at, layer in enumerate(fake_quant.layers)
            if layer.rounded_output
        }
        self._exact: dict[int, torch.Tensor] = {}
        self._own_result: dict[int, Any] = {}

    def add(self, inputs: list[Any]) -> list[Any]:
        """Run one input unrounded and then rounded, and return the unrounded outputs."""
        unrounded = self._graph.run(inputs, (), self._before_in_float, self._after_in_float)
        self._graph.run(inputs, self._graph.everything, after=self._after_quantized)
        return unrounded

    def _before_in_float(self, run: GraphRun, node: Node) -> None:
        at = self._graph.layer_of.get(node)
        if at is None or node is not self._graph.layers[at].lead:
            return
        for dequantize, rounding in self._inputs[at].items():
            if (exact := run.unrounded(dequantize)) is not None:
                rounding.add(exact, run.value(dequantize))
        if self._graph.layers[at].quantized:
            self._own_result[at] = run.with_its_rounding(self._graph.layers[at])

    def _ended(self, run: GraphRun, node: Node) -> int | None:
        """The layer that this op ends, if it gave one tensor."""
        at = self._graph.layer_of.get(node)
        is_last = at is not None and node is self._graph.layers[at].ops[-1]
        return at if is_last and isinstance(run.values[node], torch.Tensor) else None

    def _after_in_float(self, run: GraphRun, node: Node) -> None:
        if (at := self._ended(run, node)) is None:
            return
        self._exact[at] = exact = run.values[node].clone()
        if at in self._own_result:
            self._local[at].add(exact, self._own_result.pop(at))
        if at in self._outputs:
            self._outputs[at].add(exact, run.rounded_result(self._graph.layers[at], exact))

    def _after_quantized(self, run: GraphRun, node: Node) -> None:
        if (at := self._ended(run, node)) is not None:
            result = run.rounded_result(self._graph.layers[at], run.values[node])
            self._accumulated[at].add(self._exact.pop(at), result)

    def filled_in(self, layers: list[Layer], *, against_float: bool) -> list[Layer]:
        """The layers with their measured ranges; and with their SQNRs too, if `against_float`."""
        found = []
        for at, layer in enumerate(layers):
            roundings = [*self._inputs[at].values(), *filter(None, [self._outputs.get(at)])]
            facts: dict[str, Any] = {"spans": tuple(s for r in roundings for s in r.spans())}
            if against_float:
                facts["local_sqnr_db"] = self._local[at].sqnr_db
                facts["accumulated_sqnr_db"] = self._accumulated[at].sqnr_db
            found.append(dataclasses.replace(layer, **facts))
        return found
