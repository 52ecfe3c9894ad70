"""How a recipe quantises: by a scheme's name, a PT2E quantiser or a torchao config."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torchao.core.config import AOBaseConfig
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup

from explorer.backends import registry
from explorer.backends.calls import Call, UserObject
from explorer.errors import WrongType, WrongValue, matching

if TYPE_CHECKING:
    from explorer.recipe.recipe import BackendChoice

_GROUP = 32


@dataclass(frozen=True)
class Quantizing:
    """A way to quantise a model: with a PT2E `quantizer`, or else with a torchao `config`.

    Attributes:
        kept_float: The modules to leave in float.
        multiple_of: A linear whose input width is not a multiple of this is left in float.
        embeddings: Embeddings are quantised too, to int8 with a scale for each row.
        check_guards: Whether the module that the quantiser is given checks its inputs.
    """

    name: str
    quantizer: Call | UserObject | None = None
    config: Call | UserObject | None = None
    kept_float: tuple[str, ...] = ()
    multiple_of: int = 1
    embeddings: bool = False
    check_guards: bool = True

    def left_in_float(self, model: torch.nn.Module) -> list[str]:
        """The modules that torchao must skip: those kept, and linears that fit no whole group."""
        unfit = (
            name
            for name, each in model.named_modules()
            if isinstance(each, torch.nn.Linear) and each.in_features % self.multiple_of
        )
        return [*self.kept_float, *unfit]


def int4_in_groups(**more: Any) -> Call:
    """The torchao config for `8da4w`: dynamic int8 activations, and int4 weights in groups."""
    int4 = torch.int4  # type: ignore[attr-defined]
    return Call(Int8DynamicActivationIntxWeightConfig, (int4, Call(PerGroup, (_GROUP,))), more)


def chosen(given: Any, choices: Sequence["BackendChoice"]) -> Quantizing | None:
    """The way to quantise that `explore`'s `quantize` asks for. Raises for a wrong value."""
    if given is None:
        return None
    if isinstance(given, str):
        return _named(given, choices)
    if isinstance(given, AOBaseConfig):
        return Quantizing(type(given).__name__, config=UserObject("config", given))
    if hasattr(given, "annotate") and not isinstance(given, type):
        return _by_pt2e(type(given).__name__, UserObject("quantizer", given), choices)
    hint = " (pass an instance, not the class)" if isinstance(given, type) else ""
    raise WrongType(
        f"quantize must be one of {', '.join(registry.schemes())}, a PT2E Quantizer or a "
        f"torchao config{hint}; not {given!r}"
    )


def _by_pt2e(
    name: str, quantizer: Call | UserObject, choices: Sequence["BackendChoice"]
) -> Quantizing:
    check_guards = all(each.backend.quantizes_with_guards for each in choices)
    return Quantizing(name, quantizer, check_guards=check_guards)


def _named(scheme: str, choices: Sequence["BackendChoice"]) -> Quantizing:
    """The scheme of this name, from the first backend that has it."""
    backends = [each.backend for each in choices]
    if scheme not in backends[0].withdrawn_schemes:
        scheme = matching("scheme for quantize:", scheme, registry.schemes())
    choice = next((each for each in choices if scheme in each.backend.schemes), None)
    if choice is None:
        own = dict.fromkeys(name for each in backends for name in each.schemes)
        instead = f"Choose from: {', '.join(own)}; or pass" if own else "Pass"
        why = backends[0].withdrawn_schemes.get(scheme)
        lead = " ".join(filter(None, (f"{backends[0].name} has no scheme {scheme!r}.", why)))
        raise WrongValue(f"{lead} {instead} a PT2E Quantizer or a torchao config as quantize.")
    if scheme == "8da4w":
        return Quantizing(scheme, config=int4_in_groups(), multiple_of=_GROUP)
    quantizer = choice.backend.quantizer(scheme)
    if choice.backend.quantizer_takes_partitioner:
        partitioner = choice.given or choice.backend.partitioner(choice.options, "forward")
        quantizer = dataclasses.replace(quantizer, args=(partitioner, *quantizer.args))
    return _by_pt2e(scheme, quantizer, choices)


def retargeted(scheme: Quantizing | None, choices: Sequence["BackendChoice"]) -> Quantizing | None:
    """The same way to quantise, with a named scheme's quantiser made for these partitioners."""
    if scheme is None or not isinstance(scheme.quantizer, Call):
        return scheme
    return dataclasses.replace(scheme, quantizer=_named(scheme.name, choices).quantizer)
