"""What a model that is given by name adds to any recipe, so that its program is one to ship."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis

from explorer.arguments import Settings
from explorer.backends.calls import Call, UserObject
from explorer.recipe import fixes
from explorer.recipe.quantizing import int4_in_groups
from explorer.recipe.recipe import Recipe


@dataclass(frozen=True)
class Defaults:
    """A model's own additions to a recipe. What the user gave wins over them.

    Attributes:
        constant_methods: The metadata that its runner reads.
        is_language_model: A named scheme then quantises as ExecuTorch's `export_llm` does.
    """

    fixes: tuple[str, ...] = ()
    constant_methods: Mapping[str, Any] = field(default_factory=dict)
    is_language_model: bool = False

    def applied(self, recipe: Recipe) -> Recipe:
        """The recipe with these defaults. Applying them again changes nothing."""
        recipe = fixes.applied(recipe, self.fixes)
        if self.constant_methods:
            both = UserObject(
                "constant_methods", {**self.constant_methods, **recipe.constant_methods}
            )
            recipe = dataclasses.replace(recipe, entry_extras=(both,))
        return _quantized_to_ship(recipe) if self.is_language_model else recipe


def _quantized_to_ship(recipe: Recipe) -> Recipe:
    scheme = recipe.quantizing
    if scheme is None or isinstance(scheme.config or scheme.quantizer, UserObject):
        return recipe
    if scheme.name == "8da4w":
        # HQQ's scales lose less than the plain ones, at no cost at run time.
        config = int4_in_groups(intx_choose_qparams_algorithm="hqq_scale_only")
        scheme = dataclasses.replace(scheme, config=config)
    elif scheme.name == "int8_dynamic" and suits_llm_ops(recipe):
        # PT2E ties the three projections together, and XNNPACK's partitions then form a cycle.
        config = Call(Int8DynamicActivationIntxWeightConfig, (torch.int8, Call(PerAxis, (0,))))
        scheme = dataclasses.replace(scheme, config=config, quantizer=None)
    if suits_llm_ops(recipe) and not scheme.embeddings:
        scheme, recipe = dataclasses.replace(scheme, embeddings=True), recipe.fusing_quantization()
    return dataclasses.replace(recipe, quantizing=scheme)


def suits_llm_ops(recipe: Recipe) -> bool:
    """Whether the recipe's backends do best with ExecuTorch's CPU kernels for language models."""
    return all(backend.suits_llm_ops for backend in recipe.backends)


def why_no_llm_ops(settings: Settings) -> str:
    """Why the run's device has no kernels for attention and its cache; empty if it may have."""
    if settings.device and not settings.runner and not settings.libraries:
        return (
            "the explorer's own runner lacks their kernels, which runner= or libraries= can bring"
        )
    return ""
