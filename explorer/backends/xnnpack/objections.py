"""The schemes that XNNPACK does not take, each with the nearest that it does."""

from explorer.record.graph import Suggestion
from explorer.record.quantization import Layer, Objection

_GROUP = 32
_PER_CHANNEL = Suggestion(
    by_hand="Give its weights a scale for each channel: `is_per_channel=True`.",
    fix="quantize:int8_dynamic",
    advice="The fix gives its weights a scale for each channel.",
)
_LARGER_GROUPS = Suggestion(
    by_hand=f"Use groups of {_GROUP}, or of a multiple of that: `PerGroup({_GROUP})`.",
    fix="quantize:8da4w",
    advice=f"The fix uses groups of {_GROUP}.",
)
_WITH_ACTIVATIONS = Suggestion(
    by_hand="Quantise its input too, as `Int8DynamicActivationIntxWeightConfig` does.",
    fix="quantize:int8_dynamic",
    advice="The fix quantises its input too, on each call.",
)


def objection(op: str, layer: Layer) -> Objection | None:
    if "embedding" in op or layer.grouping is None:
        return None
    if "float" in (layer.activation_dtype or ""):
        return Objection(
            "XNNPACK takes no layer that has only its weight quantised", _WITH_ACTIVATIONS
        )
    if layer.dynamic and layer.grouping == "tensor":
        why = "XNNPACK takes dynamic quantisation only with per-channel weights, not per-tensor"
        return Objection(why, _PER_CHANNEL)
    if isinstance(layer.grouping, int) and layer.grouping % _GROUP:
        why = f"XNNPACK takes groups of a multiple of {_GROUP} weights, not of {layer.grouping}"
        return Objection(why, _LARGER_GROUPS)
    return None
