"""How a recipe quantises: by a scheme's name, a PT2E quantiser or a torchao config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchao.core.config import AOBaseConfig
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup

from explorer.backends import registry
from explorer.backends.base import Backend
from explorer.backends.calls import Call, UserObject
from explorer.errors import WrongType, WrongValue, matching

_GROUP = 32


@dataclass(frozen=True)
class Quantizing:
    """A way to quantise a model: with a PT2E `quantizer`, or else with a torchao `config`.

    Attributes:
        kept_float: The modules to leave in float.
        multiple_of: A linear whose input width is not a multiple of this is left in float.
        embeddings: Embeddings are quantised too, to int8 with a scale for each row.
    """

    name: str
    quantizer: Call | UserObject | None = None
    config: Call | UserObject | None = None
    kept_float: tuple[str, ...] = ()
    multiple_of: int = 1
    embeddings: bool = False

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


def chosen(given: Any, backends: Sequence[Backend]) -> Quantizing | None:
    """The way to quantise that `explore`'s `quantize` asks for. Raises for a wrong value."""
    if given is None:
        return None
    if isinstance(given, str):
        return _named(given, backends)
    if isinstance(given, AOBaseConfig):
        return Quantizing(type(given).__name__, config=UserObject("config", given))
    if hasattr(given, "annotate") and not isinstance(given, type):
        return Quantizing(type(given).__name__, quantizer=UserObject("quantizer", given))
    hint = " (pass an instance, not the class)" if isinstance(given, type) else ""
    raise WrongType(
        f"quantize must be one of {', '.join(registry.schemes())}, a PT2E Quantizer or a "
        f"torchao config{hint}; not {given!r}"
    )


def _named(scheme: str, backends: Sequence[Backend]) -> Quantizing:
    """The scheme of this name, from the first backend that has it."""
    if scheme not in backends[0].withdrawn_schemes:
        scheme = matching("scheme for quantize:", scheme, registry.schemes())
    backend = next((each for each in backends if scheme in each.schemes), None)
    if backend is None:
        own = dict.fromkeys(name for each in backends for name in each.schemes)
        instead = f"Choose from: {', '.join(own)}; or pass" if own else "Pass"
        why = backends[0].withdrawn_schemes.get(scheme)
        lead = " ".join(filter(None, (f"{backends[0].name} has no scheme {scheme!r}.", why)))
        raise WrongValue(f"{lead} {instead} a PT2E Quantizer or a torchao config as quantize.")
    if scheme == "8da4w":
        return Quantizing(scheme, config=int4_in_groups(), multiple_of=_GROUP)
    return Quantizing(scheme, quantizer=backend.quantizer(scheme))
