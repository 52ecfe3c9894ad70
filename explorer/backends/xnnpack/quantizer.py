"""XNNPACK's quantiser for the named schemes, and the quantised layers that it cannot run."""

from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)

from explorer.record.graph import Suggestion
from explorer.record.quantization import Layer, Objection

_GROUP = 32
_PER_CHANNEL = Suggestion(
    by_hand="Give the layer's weights a scale for each channel: `is_per_channel=True`.",
    fix="quantize:int8_dynamic",
    advice="The fix gives the layer's weights a scale for each channel.",
)
_LARGER_GROUPS = Suggestion(
    by_hand=f"Use groups of {_GROUP}, or of a multiple of that: `PerGroup({_GROUP})`.",
    fix="quantize:8da4w",
    advice=f"The fix uses groups of {_GROUP}.",
)
_WITH_ACTIVATIONS = Suggestion(
    by_hand="Quantise the layer's input too, as `Int8DynamicActivationIntxWeightConfig` does.",
    fix="quantize:int8_dynamic",
    advice="The fix quantises the layer's input too, on each call.",
)


# `run.script()` holds this word for word.
def xnnpack_quantizer(is_dynamic: bool) -> XNNPACKQuantizer:
    """XNNPACK's PT2E quantiser for symmetric int8, with a scale for each channel of a weight."""
    config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    return XNNPACKQuantizer().set_global(config)


def objection_to(layer: Layer) -> Objection | None:
    """Why XNNPACK cannot run a layer as it is quantised, with the nearest scheme that it can."""
    if layer.grouping is not None and "float" in (layer.activation_dtype or ""):
        why = "XNNPACK cannot run a layer that has only its weight quantised"
        return Objection(why, _WITH_ACTIVATIONS)
    if layer.dynamic and layer.grouping == "tensor":
        why = "XNNPACK takes dynamic quantisation only with per-channel weights, not per-tensor"
        return Objection(why, _PER_CHANNEL)
    if isinstance(layer.grouping, int) and layer.grouping % _GROUP:
        why = f"XNNPACK takes groups of a multiple of {_GROUP} weights, not of {layer.grouping}"
        return Objection(why, _LARGER_GROUPS)
    return None
