"""Each layer's own error, the error that has built up by then, and what its scales clip."""

import dataclasses
import math
from typing import Any, Literal

import torch
from torch.fx import Node

from explorer.fx import quantized
from explorer.fx.programs import user_inputs
from explorer.quantize.accuracy import Noise, channel_axes
from explorer.quantize.fake_quant import FakeQuantGraph, Pass
from explorer.quantize.schemes import conversion
from explorer.record.quantization import Layer, Span

_BINS = 48


class _Rounding:
    """The values that have gone through one dequantise node."""

    def __init__(
        self, fake_quant: FakeQuantGraph, node: Node, role: Literal["input", "output"]
    ) -> None:
        scheme, quantize = conversion(fake_quant, node), quantized.quantizer_of(node)
        self._role, self._limits, self._noise = role, scheme.limits, Noise()
        self._half_step = float(scheme.scale) / 2 if scheme.limits else 0.0  # type: ignore[arg-type]
        self._is_model_input = bool(
            quantize and quantize.args[0] in user_inputs(fake_quant.program)
        )
        self._low, self._high = math.inf, -math.inf
        self._clipped = self._count = 0
        self._edges, self._counts = (0.0, 0.0), ()  # type: tuple[float, float], tuple[int, ...]

    def add(self, exact: torch.Tensor, rounded: torch.Tensor) -> None:
        finite = exact[exact.isfinite()].float()
        if not finite.numel():
            return
        self._noise.add(exact, rounded, channel_axes(exact))
        low, high = map(float, finite.aminmax())
        self._low, self._high = min(self._low, low), max(self._high, high)
        self._count += finite.numel()
        if self._limits:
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
        )
        return [span]


class LayerErrors:
    """Sums the errors of a fake_quant's layers over the inputs that it is given."""

    def __init__(self, fake_quant: FakeQuantGraph) -> None:
        self._twin = fake_quant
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
        """Returns the outputs with no rounding."""
        unrounded = self._twin.run(inputs, (), self._before_in_float, self._after_in_float)
        self._twin.run(inputs, self._twin.everything, after=self._after_quantized)
        return unrounded

    def _before_in_float(self, under_way: Pass, node: Node) -> None:
        at = self._twin.layer_of.get(node)
        if at is None or node is not self._twin.layers[at].lead:
            return
        for dequantize, rounding in self._inputs[at].items():
            if (exact := under_way.unrounded(dequantize)) is not None:
                rounding.add(exact, under_way.value(dequantize))
        if self._twin.layers[at].quantized:
            self._own_result[at] = under_way.with_its_rounding(self._twin.layers[at])

    def _ended(self, under_way: Pass, node: Node) -> int | None:
        """The layer that this op ends, if it gave one tensor."""
        at = self._twin.layer_of.get(node)
        is_last = at is not None and node is self._twin.layers[at].ops[-1]
        return at if is_last and isinstance(under_way.values[node], torch.Tensor) else None

    def _after_in_float(self, under_way: Pass, node: Node) -> None:
        if (at := self._ended(under_way, node)) is None:
            return
        self._exact[at] = exact = under_way.values[node].clone()
        if at in self._own_result:
            self._local[at].add(exact, self._own_result.pop(at))
        if at in self._outputs:
            self._outputs[at].add(exact, under_way.rounded_result(self._twin.layers[at], exact))

    def _after_quantized(self, under_way: Pass, node: Node) -> None:
        if (at := self._ended(under_way, node)) is not None:
            result = under_way.rounded_result(self._twin.layers[at], under_way.values[node])
            self._accumulated[at].add(self._exact.pop(at), result)

    def filled_in(self, layers: list[Layer], *, against_float: bool) -> list[Layer]:
        """Without `against_float`, the graph had no float weights, and only its ranges count."""
        found = []
        for at, layer in enumerate(layers):
            roundings = [*self._inputs[at].values(), *filter(None, [self._outputs.get(at)])]
            facts: dict[str, Any] = {"spans": tuple(s for r in roundings for s in r.spans())}
            if against_float:
                facts["local_sqnr_db"] = self._local[at].sqnr_db
                facts["accumulated_sqnr_db"] = self._accumulated[at].sqnr_db
            found.append(dataclasses.replace(layer, **facts))
        return found
