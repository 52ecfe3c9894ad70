"""Schemes that a backend may stumble on, each with the nearest that it takes."""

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


def to_weight_only(backend: str, layer: Layer) -> Objection | None:
    if layer.grouping is None or "float" not in (layer.activation_dtype or ""):
        return None
    why = f"{backend} cannot run a layer that has only its weight quantised"
    return Objection(why, _WITH_ACTIVATIONS)


def to_dynamic_per_tensor(backend: str, layer: Layer) -> Objection | None:
    if not (layer.dynamic and layer.grouping == "tensor"):
        return None
    why = f"{backend} takes dynamic quantisation only with per-channel weights, not per-tensor"
    return Objection(why, _PER_CHANNEL)


def to_small_groups(backend: str, layer: Layer) -> Objection | None:
    if not (isinstance(layer.grouping, int) and layer.grouping % _GROUP):
        return None
    why = f"{backend} takes groups of a multiple of {_GROUP} weights, not of {layer.grouping}"
    return Objection(why, _LARGER_GROUPS)
