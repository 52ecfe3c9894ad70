"""Reads how each layer is quantised from its graph alone."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from explorer.fx import nodes, quantized
from explorer.fx.quantized import LayerNodes
from explorer.quantize import weights
from explorer.quantize.accuracy import Noise, peak_of
from explorer.quantize.fake_quant import FakeQuantGraph
from explorer.record.quantization import Grouping, Layer


@dataclass(frozen=True)
class QuantParams:
    """A dequantise node's parameters. `scale` and `zero_point` are None if they are dynamic."""

    dtype: str
    least: int | None
    most: int | None
    scale: torch.Tensor | None
    zero_point: torch.Tensor | None

    @property
    def is_default(self) -> bool:
        """Whether the scale is 1 and the zero point 0, as from an observer that saw no data."""
        if self.scale is None or self.zero_point is None:
            return False
        return bool((self.scale == 1).all() and (self.zero_point == 0).all())

    @property
    def limits(self) -> tuple[float, float] | None:
        """The lowest and highest representable values, if the tensor has one fixed scale."""
        if self.scale is None or self.zero_point is None or self.scale.numel() != 1:
            return None
        if self.least is None or self.most is None:
            return None
        scale, zero = float(self.scale), float(self.zero_point)
        return (self.least - zero) * scale, (self.most - zero) * scale


def quant_params(fake_quant: FakeQuantGraph, dequantize: Node) -> QuantParams:
    """Read a dequantise node's integer type, range, scale and zero point."""
    given = nodes.arguments_by_name(dequantize)
    least, most = given.get("quant_min"), given.get("quant_max")
    dtype = nodes.first_output(dequantize.all_input_nodes[0])[1] or ""
    if least is not None and most is not None and "int" in dtype:
        dtype = f"{'int' if least < 0 else 'uint'}{math.ceil(math.log2(most - least + 1))}"
    fixed = (
        quantized.constants_of(fake_quant.program)
        if _needs_checking(fake_quant, dequantize)
        else None
    )

    def argument(name: str) -> torch.Tensor | None:
        value: Any = given.get(name, given.get(f"{name}s"))
        if isinstance(value, Node) and fixed is not None and value not in fixed:
            return None
        value = fake_quant.constant(value)
        return torch.as_tensor(0 if value is None else value).detach()

    if quantized.is_dynamic(dequantize):
        return QuantParams(dtype, least, most, None, None)
    return QuantParams(dtype, least, most, argument("scale"), argument("zero_point"))


def _needs_checking(fake_quant: FakeQuantGraph, dequantize: Node) -> bool:
    """Whether the model's own ops compute the scale, which may then depend on the input."""
    return any(
        n not in fake_quant.stored and n not in fake_quant.lazy
        for n in dequantize.all_input_nodes[1:]
    )


def described(
    fake_quant: FakeQuantGraph, aten_ids: dict[Node, int], known: dict[Node, weights.FloatWeight]
) -> list[Layer]:
    """Each layer with its scheme, and with its weight's error where the float weight is `known`."""
    names = weights.stored_names(fake_quant.program)
    served: dict[Node, list[Node]] = {}
    for node in fake_quant.program.graph.nodes:
        if quantized.is_plumbing(node) and node in aten_ids:
            served.setdefault(quantized.host(node), []).append(node)
    taken = Counter(
        quantized.short_name(each.lead) for each in fake_quant.layers if each.rounded_weight
    )
    found = []
    for layer in fake_quant.layers:
        own = [*layer.ops, *layer.weight_path[:-1]]
        own += [node for op in own for node in served.get(op, ())]
        facts = _activations(fake_quant, layer)
        if layer.weight_path:
            source = layer.weight_path[-1]
            name = weights.weight_name(names, source, known.get(source))
            facts |= _weight(fake_quant, source, known.get(source)) | {"weight_name": name}
        reason = "" if layer.quantized else _why_in_float(layer, taken)
        ids = tuple(aten_ids[node] for node in own)
        found.append(Layer(ids, layer.quantized, reason, **facts))
    return found


def _activations(fake_quant: FakeQuantGraph, layer: LayerNodes) -> dict[str, Any]:
    inputs = [quant_params(fake_quant, each) for each in layer.rounded_inputs]
    others = [
        quant_params(fake_quant, n) for n in (layer.rounded_weight, layer.rounded_output) if n
    ]
    fixed = [each for each in (*inputs, *others) if each.scale is not None]
    return {
        "activation_dtype": inputs[0].dtype if inputs else nodes.first_output(layer.lead)[1],
        "dynamic": any(each.scale is None for each in inputs),
        "one_dynamic_scale": any(map(_has_one_dynamic_scale, layer.rounded_inputs)),
        "has_default_scales": bool(fixed) and all(each.is_default for each in fixed),
    }


def _has_one_dynamic_scale(dequantize: Node) -> bool:
    return quantized.is_dynamic(dequantize) and quantized.short_name(dequantize).endswith("tensor")


def _weight(
    fake_quant: FakeQuantGraph, source: Node, known: weights.FloatWeight | None
) -> dict[str, Any]:
    [value] = nodes.tensors(source.meta["val"])
    if quantized.role(source) != "dequantize":
        return {
            "weight_dtype": nodes.dtype_name(value.dtype),
            "weight_bytes": nodes.byte_count(value),
        }
    scheme, count = quant_params(fake_quant, source), nodes.element_count(value)
    bits = int("".join(filter(str.isdigit, scheme.dtype.partition("_")[0])) or 8)
    facts = {
        "weight_dtype": scheme.dtype,
        "weight_bytes": count * bits // 8,
        "grouping": _grouping(source, scheme, value),
    }
    if known and not scheme.is_default:
        noise = Noise()
        noise.add(known.value, fake_quant.constant(source), {0})
        facts |= {"weight_sqnr_db": noise.sqnr_db, "weight_lost_share": noise.lost_share()}
        facts["weight_peak"] = peak_of(known.value)
    return facts


def _grouping(source: Node, scheme: QuantParams, value: torch.Tensor) -> Grouping:
    scales = 1 if scheme.scale is None else scheme.scale.numel()
    if quantized.short_name(source).endswith("per_channel") or 1 < scales == value.shape[0]:
        return "channel"
    return "tensor" if scales == 1 else nodes.element_count(value) // scales


def _why_in_float(layer: LayerNodes, taken: Counter[str]) -> str:
    name = quantized.short_name(layer.lead)
    if taken[name]:
        return f"the quantiser skipped this {name}, though it quantised others"
    takes = f", only the weights of {', '.join(sorted(taken))}" if taken else ""
    return f"the quantiser handled no {name}{takes}"
